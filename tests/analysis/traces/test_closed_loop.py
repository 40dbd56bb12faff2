import json

import pytest
from click.testing import CliRunner

from picker.analysis.sim import delivery
from picker.analysis.traces import (
    Clients,
    ClosedLoop,
    PodPlan,
    Request,
    Segment,
    Workload,
    block_keys,
    generate,
    in_closed_loop,
)
from picker.analysis.traces.conversations import with_conversations
from picker.cli.analysis.simulator import simulate, sweep
from picker.errors import InputError


def run(command, flags):
    result = CliRunner().invoke(command, flags, catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in flags else result.stdout


def looped(requests, loop):
    return in_closed_loop(Workload("test", requests, (PodPlan(),)), loop)


def test_client_thinks_for_at_most_ten_seconds_and_stops_at_the_end():
    turns = [Request(0, (Segment(1, 9),), 1, conversation=0, think_s=s) for s in (5, 2, 99, 3)]
    loop = ClosedLoop(1, 100)
    clients = Clients(looped(turns, loop), loop)
    assert clients.next_turn(0, 0).arrival_s < 10
    assert [clients.next_turn(0, now_s).arrival_s for now_s in (20, 30)] == [22, 40]
    assert clients.next_turn(0, 98) is None


def test_each_play_keeps_only_what_conversations_share():
    # The first conversation's own text goes on in the segment that starts with the system prompt.
    prompts = [(Segment(1, 100),), (Segment(1, 30), Segment(2, 70))]
    loop = ClosedLoop(1, 100)
    clients = Clients(looped([Request(0, prompt, 1) for prompt in prompts], loop), loop)
    plays = [block_keys(clients.next_turn(0, 0), 10) for _ in range(8)]
    assert len({key for keys in plays for key in keys}) == 3 + 8 * 7


def test_client_plays_the_same_turns_however_the_others_fare():
    loop = ClosedLoop(2, 100)
    workload = in_closed_loop(generate("agents"), loop)
    alone, beside = Clients(workload, loop), Clients(workload, loop)
    for _ in range(60):
        beside.next_turn(1, 0)
        assert alone.next_turn(0, 0) == beside.next_turn(0, 0)


def test_conversations_are_found_from_prefixes_and_a_system_prompt_joins_none():
    named = generate("agents", duration_s=100).requests
    found = with_conversations([r._replace(conversation=None) for r in named], 250)
    pairs = {(a.conversation, b.conversation) for a, b in zip(named, found, strict=True)}
    assert len(pairs) <= 1.25 * len({request.conversation for request in named})
    assert len(pairs) <= 1.25 * len({request.conversation for request in found})
    alike = with_conversations(generate("hot-prefix", duration_s=9).requests, 250)
    assert len({request.conversation for request in alike}) == len(alike)


def test_delivery_counts_the_scored_time_only():
    workload = looped([Request(0, (Segment(1, 9),), 1)], ClosedLoop(3, 100)).warmed_for(0.2)
    early, straddles, inside, late, starved = (
        (0, 9, 10),
        (5, 20, 30),
        (40, 1, 2),
        (90, 1, 20),
        (15, 200, 210),
    )
    assert delivery(workload, [early, straddles, inside, late, starved]) == (2 / 80, 200, 1)


def test_turns_a_second_are_clients_over_the_time_that_a_turn_takes():
    flags = "--workload agents --concurrency 6 --duration 300 --pods 2 --policy cost --json"
    result = run(simulate, flags)
    cost = result["policies"]["cost"]
    assert (result["concurrency"], result["rate_rps"], cost["starved_clients"]) == (6, None, 0)
    assert cost["delivered_rps"] == pytest.approx(6 / (cost["e2e_p50_s"] + 1), rel=0.1)
    assert cost["ttft_max_s"] >= cost["ttft_p99_s"]
    assert cost["hit_rate"] > 0.85


def test_sweep_shows_turns_a_second(tmp_path):
    flags = "pods --values 1,4 --workload agents --concurrency 30 --duration 60 --policy cost"
    few, many = run(sweep, f"{flags} --chart {tmp_path / 'chart.svg'} --json")["steps"]
    assert many["delivered_rps"] > few["delivered_rps"]
    assert "Turns a second" in (tmp_path / "chart.svg").read_text()
    assert "starved" in run(sweep, flags)


def test_trace_with_no_ids_says_how_its_conversations_were_found(tmp_path):
    rows = [
        {"timestamp": n, "input_length": 512 * n, "output_length": 9, "hash_ids": list(range(n))}
        for n in (2, 4, 6)
    ]
    (tmp_path / "trace").write_text(json.dumps(rows))
    text = run(simulate, f"--trace {tmp_path / 'trace'} --concurrency 2 --duration 20")
    assert "1 were found among its 3 requests" in text


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        (simulate, "--rate 3", "--rate or --concurrency"),
        (simulate, "--goodput", "--goodput searches for a rate"),
        (simulate, "--fewest-pods", "use `sweep pods`"),
        (sweep, "workloads", "takes no --concurrency"),
    ],
)
def test_flags_that_need_a_rate_are_refused(command, flags, cause):
    with pytest.raises(InputError, match=cause):
        run(command, f"{flags} --workload agents --concurrency 2")
