import json
import os
import subprocess
import sys
from math import inf
from pathlib import Path

import pytest
from msgspec.structs import replace

from loadgen.bench.routing import rounds
from loadgen.bench.routing.affinity import Affinity, judge
from loadgen.bench.routing.goodput import live_goodput
from loadgen.bench.routing.headroom import Headroom
from loadgen.bench.routing.trial import Plan, measure
from loadgen.client import Result
from loadgen.peers import PEER_PROGRAMS, Router, choose_routers, proxy_command, running_llm_d
from picker.analysis.traces import ClosedLoop, generate, in_closed_loop
from picker.errors import InputError

NO_PROGRAMS = dict.fromkeys(PEER_PROGRAMS.values())
BRIEF = ("--workload=agents", "--pods=4", "--rate=3", "--duration=40", "--time-scale=10")

# Takes a proxy's flags and answers as a simulated pod would, with nothing cached.
FORGETFUL_PEER = """
import sys
from aiohttp import web

async def answer(request):
    await request.read()
    usage = '{"usage": {"prompt_tokens": 2050, "prompt_tokens_details": {"cached_tokens": 0}}}'
    return web.Response(text=f"data: {usage}\\n\\ndata: [DONE]\\n\\n")

app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
port = next(flag for flag in sys.argv if flag.startswith("--port="))
web.run_app(app, host="127.0.0.1", port=int(port.partition("=")[2]))
"""


def bench(*flags, **environment):
    command = [sys.executable, "-m", "loadgen", "bench", "routing", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def program(path, source):
    path.write_text(f"#!{sys.executable}\n{source}")
    path.chmod(0o755)
    return path


def test_cost_rule_beats_round_robin_as_the_simulator_predicts():
    done = bench(*BRIEF, "--routers=cost,round-robin", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    cost, baseline = report["routers"]["cost"], report["routers"]["round-robin"]
    assert report["simulated"] is True
    assert cost["affinity"]["works"]
    assert not baseline["affinity"]["works"]
    assert cost["measured"]["hit_rate"] > baseline["measured"]["hit_rate"] + 0.1
    for trial in (cost, baseline):
        assert trial["measured"]["errors"] == 0
        # Wider than on a quiet machine: a stall reorders arrivals.
        assert trial["predicted"]["hit_rate"] == pytest.approx(
            trial["measured"]["hit_rate"], abs=0.1
        )


def test_peer_without_affinity_is_left_out_and_fails_the_run(tmp_path):
    peer = program(tmp_path / "peer", FORGETFUL_PEER)
    done = bench(*BRIEF, "--routers=vllm-router", "--vllm-router", peer)
    assert done.returncode == 1
    assert "Simulated pods" in done.stdout
    assert "vllm-router was not compared" in done.stderr


def test_peer_that_cannot_start_is_quoted(tmp_path):
    peer = program(tmp_path / "peer", "raise SystemExit('no such flag')")
    done = bench(*BRIEF, "--routers=smg", "--smg", peer)
    assert done.returncode == 2
    assert done.stderr.endswith("smg did not start: no such flag\n")


@pytest.mark.parametrize(
    ("unshare", "cause"),
    [(None, "needs Linux and `unshare`"), ("raise SystemExit('not permitted')", "not permitted")],
)
def test_llm_d_is_refused_where_no_namespace_can_be_made(tmp_path, unshare, cause):
    epp = program(tmp_path / "epp", f"open({str(tmp_path / 'started')!r}, 'w')")
    if unshare:
        program(tmp_path / "unshare", unshare)
    done = bench(*BRIEF, "--routers=llm-d", "--llm-d", epp, PATH=str(tmp_path))
    assert done.returncode == 2
    assert cause in done.stderr
    assert not (tmp_path / "started").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no network namespaces")
def test_llm_d_starts_in_a_network_of_its_own(tmp_path):
    epp = program(tmp_path / "epp", "import os\nraise SystemExit(os.readlink('/proc/self/ns/net'))")
    done = bench(*BRIEF, "--routers=llm-d", "--llm-d", epp)
    assert "llm-d did not start: net:[" in done.stderr or "none can be made here" in done.stderr
    assert os.readlink("/proc/self/ns/net") not in done.stderr


def test_llm_d_never_starts_on_the_network_that_we_were_given(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADGEN_LEFT_NETWORK", "1")
    with (
        pytest.raises(InputError, match="network namespace"),
        running_llm_d(tmp_path / "epp", "llm-d", ["127.0.0.1:1"], tmp_path),
    ):
        pass


def test_peers_on_the_path_join_by_default(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    program(tmp_path / "sglang-router", "")
    program(tmp_path / "smg", "from sglang_router.cli import main")  # not the real smg
    routers = choose_routers([], NO_PROGRAMS | {"llm-d": Path("epp")})
    names = [router.name for router in routers]
    assert names == ["cost", "round-robin", "sglang", "llm-d", "llm-d-tokens"]


@pytest.mark.parametrize(
    ("name", "message"), [("smg", "give --smg PATH"), ("nginx", "unknown router 'nginx'")]
)
def test_router_that_cannot_run_is_named(name, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=message):
        choose_routers([name], NO_PROGRAMS)


def test_peer_polls_its_pods_as_often_on_a_faster_clock():
    command = proxy_command(Router("smg", Path("smg")), ["127.0.0.1:1"], 2, 3, time_scale=5)
    assert "--load-monitor-interval=2" in command


def test_sending_everything_to_one_pod_is_not_affinity():
    def visits(pods):
        return [Result(0, cached_tokens=2000, simulated_pod=pod) for pod in pods]

    assert judge(visits("abab"), visits("baba")).works
    assert not judge(visits("aaaa"), visits("aaaa")).works


def test_dropping_slow_requests_does_not_improve_the_percentiles():
    plan = Plan(generate("zipf", duration_s=10), "70b-4xh100", 400_000, time_scale=1, seed=0)
    results = [Result(9, ttft_s=0.1, duration_s=1)] * 8 + [Result(9, error="timed out")] * 2
    measured = measure(results, plan, cores_used=0.5)
    assert (measured.ttft_p50_s, measured.ttft_p90_s) == (0.1, plan.give_up_s)
    assert not measured.holds_target


def plan_of(time_scale=1, **more):
    return Plan(generate("zipf", duration_s=10), "70b-4xh100", 400_000, time_scale, 0, **more)


def test_only_cost_gets_the_targets_and_on_the_faster_clock():
    plan = plan_of(time_scale=20, admission_wait_s=300)
    flags = dict(flag.split("=") for flag in plan.picker_flags(Router("cost")))
    times_s = {flag: float(value) for flag, value in flags.items()}
    assert times_s == {"--ttft-slo": 0.1, "--tpot-slo": 0.003, "--admission-wait": 15}
    assert plan.picker_flags(Router("cost-plain")) == ["--admission-wait=0"]
    assert Router("cost-plain").policy == "cost"


def test_agents_wait_half_an_hour_before_they_give_up():
    agents = in_closed_loop(generate("agents"), ClosedLoop(4, 60))
    assert Plan(agents, "70b-4xh100", 400_000, 20, 0).client.timeout_s > 1800 / 20


@pytest.mark.parametrize(
    ("late_s", "headroom", "kept_up"),
    [
        (0.01, Headroom(0.001, 0.5), True),
        (0.5, Headroom(0.001, 0.5), False),
        (0.01, Headroom(0.05, 0.5), False),  # half a second, on the workload's clock
        (0.01, Headroom(0.001, 0.95), False),
    ],
)
def test_late_client_late_pods_or_full_cores_mark_a_run(late_s, headroom, kept_up):
    results = [Result(9, late_s, ttft_s=1, duration_s=2)]
    assert measure(results, plan_of(time_scale=10), 0.5, headroom).kept_up is kept_up


@pytest.mark.parametrize(("likely_rps", "tries"), [(3.9, 2), (4.2, 2), (3.3, 3), (6, 4)])
def test_goodput_lies_between_a_rate_that_held_and_one_that_missed(likely_rps, tries):
    tried = []

    def strain_at(rate_rps):
        tried.append(rate_rps)
        return (rate_rps / 4) ** 2.5

    assert live_goodput(strain_at, likely_rps) == pytest.approx(4)
    assert len(tried) == tries


def test_goodput_is_never_guessed_past_the_rates_tried():
    assert live_goodput(lambda _: 0.5, 4) is live_goodput(lambda _: 2, 4) is None
    assert 3.5 < live_goodput(lambda rate_rps: 0.5 if rate_rps < 4 else inf, 4) < 4


def test_routers_take_turns_and_each_figure_is_a_median(monkeypatch):
    monkeypatch.setattr(rounds, "affinity_of", lambda *_: Affinity(1, 8, 0, True))
    order, waits_s = [], iter([9, 1, 1, 0.2, 0.5, 1])

    def run(router, plan):
        order.append(router.name)
        measured = measure([Result(9, ttft_s=next(waits_s), duration_s=9)], plan, 0.5)
        return replace(measured, errors=1, errors_by_cause={"HTTP 503": 1})

    trials = rounds.compare([Router("cost"), Router("random")], plan_of(), 3, None, run)
    assert order == ["cost", "random", "random", "cost", "cost", "random"]
    measured = trials["cost"].measured
    assert (measured.ttft_p90_s, measured.errors, measured.holds_target) == (0.5, 3, True)


def test_closed_loop_finishes_as_many_turns_as_predicted():
    flags = ("--workload=agents", "--pods=2", "--concurrency=6", "--duration=50", "--time-scale=8")
    done = bench(*flags, "--routers=cost-plain", "--json")
    assert done.returncode == 0, done.stderr
    trial = json.loads(done.stdout)["routers"]["cost-plain"]
    measured = trial["measured"]
    assert (measured["errors"], measured["starved_clients"]) == (0, 0)
    # A busy machine only slows the clients down.
    assert 0.3 < measured["delivered_rps"] / trial["predicted"]["delivered_rps"] < 1.15
