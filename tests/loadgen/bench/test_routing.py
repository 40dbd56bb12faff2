import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from loadgen.bench.routing.affinity import judge
from loadgen.bench.routing.trial import Plan, measure
from loadgen.client import Result
from loadgen.peers import PEER_PROGRAMS, Router, choose_routers, proxy_command, running_llm_d
from picker.analysis.traces.workloads import generate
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
