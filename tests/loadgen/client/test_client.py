import asyncio
import json
import subprocess
import sys

import pytest

from loadgen.client.sender import ClientSettings, play, play_workload
from loadgen.client.summary import summarise
from loadgen.stack import free_ports, running_pods
from picker.analysis.traces.traffic import ClosedLoop, PodPlan, Request, Segment, Workload

TURN_1 = Request(0.0, (Segment(1, 100), Segment(2, 30)), 40, reply_id=3)
TURN_2 = Request(5.0, (*TURN_1.segments, Segment(3, 40), Segment(4, 25)), 5)


def loadgen(*arguments):
    command = [sys.executable, "-m", "loadgen", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("streamed", [True, False])
async def test_text_has_the_planned_length_and_quotes_the_pods_reply(start_pod, streamed):
    pod = await start_pod(time_scale=1000)
    client = ClientSettings(time_scale=10, streamed=streamed)
    results = await play(pod.url, [TURN_1, TURN_2], client)
    counts = [(r.prompt_tokens, r.cached_tokens, r.output_tokens) for r in results]
    assert counts == [(130, 0, 40), (195, 160, 5)]
    summary = summarise(results, scored_from_s=1)
    assert (summary.errors, summary.hit_rate, summary.simulated) == (0, 160 / 195, True)
    assert (summary.ttft_p50_s is not None) == streamed
    assert (results[0].chunks >= 3) == streamed  # text, usage and the end marker


async def test_chat_turn_hits_the_reply_before_it(start_pod):
    pod = await start_pod(time_scale=1000)
    first, second = await play(pod.url, [TURN_1, TURN_2], ClientSettings(time_scale=10, api="chat"))
    assert second.cached_tokens > first.prompt_tokens + 20


async def test_requests_leave_on_time_though_none_is_answered_and_failures_are_named(start_pod):
    pod = await start_pod(time_scale=1e-4)
    requests = [TURN_1, TURN_2, Request(0.0, (Segment(9, 140_000),), 1)]
    playing = asyncio.create_task(play(pod.url, requests, ClientSettings(time_scale=100)))
    async with asyncio.timeout(20):
        while len(pod.runner.live) < 2:
            await asyncio.sleep(0.01)
    await asyncio.sleep(0.3)
    await pod.stop()
    summary = summarise(await playing)
    assert (summary.errors, summary.hit_rate) == (3, None)
    assert summary.errors_by_cause["ClientPayloadError"] == 2


async def test_closed_loop_waits_for_each_answer_and_starts_anew_with_new_text(start_pod):
    pod = await start_pod(time_scale=1000)
    turns = [turn._replace(conversation=0, think_s=1) for turn in (TURN_1, TURN_2)]
    workload = Workload("chat", turns, (PodPlan(),), closed_loop=ClosedLoop(1, 20))
    results = await play_workload(pod.url, workload, ClientSettings(time_scale=10))
    assert [result.cached_tokens for result in results[:4]] == [0, 160, 0, 160]
    assert results[1].arrival_s >= results[0].arrival_s + results[0].duration_s + 0.99
    assert results[-1].arrival_s < 20


def test_run_plays_a_trace_and_reports_the_hit_rate_beside_its_ceilings(tmp_path):
    lines = [
        {"timestamp": 3000 * i, "input_length": 1024, "output_length": 3, "hash_ids": [0, i + 1]}
        for i in range(9)
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    with running_pods(tmp_path, 1, ["--time-scale=50"]) as pods:
        flags = [f"--trace={tmp_path / 'trace'}", "--limit=4", "--time-scale=50"]
        report = json.loads(loadgen("run", pods.endpoints[0], *flags, "--json").stdout)
        table = loadgen("run", pods.endpoints[0], *flags, "--seed=1").stdout
    assert (report["requests"], report["errors"], report["scored"]) == (4, 0, 3)
    assert report["hit_rate"] == report["ceiling"]["pooled"] == 0.5
    assert "simulated" in table
    assert table.count("50.0%") == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", f"127.0.0.1:{free_ports(1)[0]}"], "cannot reach"),
        (["run", "ftp://127.0.0.1"], "not an HTTP address"),
        (["demo", "--trace=absent"], "cannot read absent"),
        (["run", "127.0.0.1:1", "--concurrency=2", "--rate=2"], "--rate or --concurrency"),
        (["bench", "routing", "--concurrency=2", "--goodput"], "searches for a rate"),
        (["demo", "--rate=nan"], "finite"),
        (["pod", "--port=0", "--events-to=nonsense"], "KV-event sockets"),
    ],
)
def test_wrong_input_is_one_line_and_status_2(arguments, cause):
    done = loadgen(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
