import json
import os
import subprocess
import sys
from itertools import islice

import msgspec
import pytest

from loadgen.bench.overhead.figures import Cost, Figures, Use
from loadgen.bench.overhead.fleet import FleetLoad, FleetReport, Window
from loadgen.bench.overhead.rounds import ShapeReport
from loadgen.bench.overhead.runs import Run, median_run
from loadgen.bench.overhead.table import tables, warnings
from loadgen.bench.overhead.targets import targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's CPU clocks")


def bench(*flags):
    command = [sys.executable, "-m", "loadgen", "bench", "overhead", *flags]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def measured(cpu_ms, *, net_ms=None, envoy_ms=None, hit_rate=0.95, errors=None, added=(None, None)):
    return Figures(
        router=Cost(cpu_ms, net_ms or cpu_ms, 0.0, 100.0),
        envoy=envoy_ms and Cost(envoy_ms, envoy_ms, 0.0, 50.0),
        requests=10,
        errors=errors or {},
        hit_rate=hit_rate,
        reads_per_answer=1.0,
        timed_requests=10,
        latency_p50_ms=1.0,
        latency_p99_ms=2.0,
        token_sources=[],
        added_p50_ms=added[0],
        added_p99_ms=added[1],
    )


def shape(title="long", **routers):
    named = {name.replace("_", "-"): each for name, each in routers.items()}
    return Run({title: ShapeReport(95_000, 5000, 0, {"direct": measured(0), **named})})


def fleet(*, kept_up=True):
    use = dict.fromkeys(("router", "envoy", "pods", "client", "total"), Use(1.0, 0.1))
    routers = {"gateway": measured(30), "llm-d": measured(100)}
    windows = {
        name: Window(30, 990, 4.95, 4950, 100, use, kept_up or name == "gateway")
        for name in routers
    }
    idle = {"gateway": 0.05, "llm-d": 1.0}
    return Run({}, FleetReport(100, 2, routers, idle, windows, 20, 990, 4.95, 2))


def test_picker_is_measured_doing_its_whole_job_under_both_envoys():
    done = bench("--shapes=short", "--routers=gateway,standalone,envoy", "--scale=0.03", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    routers = report["shapes"]["short"]["routers"]
    assert report["simulated"] is True
    assert list(routers) == ["direct", "gateway", "standalone", "envoy"]
    assert routers["envoy"]["hit_rate"] == routers["direct"]["hit_rate"]
    assert routers["envoy"]["router"]["cpu_ms"] > 0
    for name in ("gateway", "standalone"):
        each = routers[name]
        assert each["errors"] == {}
        assert each["token_sources"] == ["local"]
        assert each["hit_rate"] > 0.75
        assert each["added_p50_ms"] == each["latency_p50_ms"] - routers["direct"]["latency_p50_ms"]
        for part in (each["router"], each["envoy"]):
            assert part["cpu_ms"] > 0
            assert part["memory_mib"] > 10


def test_fleet_holds_its_streams_open_and_workers_are_driven_flat_out():
    small = ("--fleet-pods=2", "--fleet-rate=1", "--slowdown=1", "--replicas=1", "--scale=0.03")
    done = bench("--shapes=fleet,workers", "--routers=gateway", *small, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    window, picker = report["fleet"]["windows"]["gateway"], report["fleet"]["routers"]["gateway"]
    assert (picker["errors"], picker["token_sources"]) == ({}, ["local"])
    assert window["open_streams"] == pytest.approx(report["fleet"]["streams"], abs=4)
    assert window["pods_used"] == 2
    assert list(report["workers"]["routers"]) == ["1 worker", "2 workers", "envoy"]
    for name, each in report["workers"]["routers"].items():
        assert (each["errors"], each["hit_rate"] > 0.75) == ({}, True)
        idle = [part for part, use in each["use"].items() if not use["cpu_ms"]]
        assert idle == (["router"] if name == "envoy" else [])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--shapes=huge", "unknown shape 'huge'"),
        ("--routers=llm-d", "give --llm-d PATH"),
        ("--baseline=/", "not a checkout of the picker"),
    ],
)
def test_what_cannot_be_measured_is_named(flag, message):
    done = bench(flag)
    assert done.returncode == 2
    assert message in done.stderr


def test_standalone_is_held_to_sglang_and_bare_envoy_is_its_floor():
    ours = measured(4, envoy_ms=2)
    run = shape(standalone=ours, envoy=measured(1), sglang=measured(5), smg=measured(2))
    (target,) = targets([run])
    assert target.name.endswith("sglang")
    assert (target.value, target.limit, target.floor, target.met) == (1.2, 2.2, 0.2, True)


def test_without_sglang_the_cheapest_proxy_that_failed_nothing_stands_in():
    failing = measured(1, errors={"HTTP 503": 3})
    run = shape(standalone=measured(4, envoy_ms=2), smg=measured(6), vllm_router=failing)
    (target,) = targets([run])
    assert (target.name.split()[-1], target.value) == ("smg", 1)
    assert list(warnings(run)) == [
        "long: vllm-router failed requests and is in no target: 3 × HTTP 503"
    ]


def test_a_peers_idle_cpu_cannot_win_us_a_target():
    (target,) = targets([shape(gateway=measured(2), llm_d=measured(10, net_ms=2))])
    assert (target.value, target.net_value, target.met) == (0.2, 1, False)


def test_grpcio_stands_in_only_where_llm_d_was_not_run():
    ours = {"gateway": measured(4), "grpcio": measured(8)}
    (target,) = targets([shape(**ours)])
    assert (target.name, target.value) == ("long: gateway picker ÷ grpcio", 0.5)
    assert targets([shape(**ours, llm_d=measured(2, errors={"HTTP 500": 1}))]) == []


def test_another_checkout_is_compared_on_the_same_transport():
    (target,) = targets([shape(grpcio=measured(11), baseline=measured(10))])
    assert (target.value, target.met) == (1.1, False)


def test_added_latency_is_held_to_llm_ds_at_both_percentiles():
    run = shape("short", gateway=measured(1, added=(3.0, 9.0)), llm_d=measured(2, added=(4.0, 7.0)))
    _, p50, p99 = targets([run])
    assert [(each.value, each.met) for each in (p50, p99)] == [(-1, True), (2, False)]


def test_picker_that_is_cheap_by_not_reading_prompts_is_named():
    skimming = msgspec.structs.replace(measured(1), token_sources=["local", "unread"])
    assert list(warnings(shape(gateway=skimming))) == [
        "long: gateway did not tokenise every prompt itself: unread"
    ]


def test_router_that_is_cheap_by_missing_the_cache_is_named():
    run = shape(smg=measured(1, hit_rate=0.55))
    assert list(warnings(run)) == ["long: smg hit 55% where 95% can be had"]
    assert [table.row_count for table in tables(run, [], streams=1)] == [2]


def test_ratio_over_several_runs_is_the_median_of_each_runs_ratio():
    pairs = [(1, 10), (2, 5), (8, 40)]
    runs = [shape(gateway=measured(ours), llm_d=measured(theirs)) for ours, theirs in pairs]
    (target,) = targets(runs)
    assert (target.runs, target.value, target.met) == ([0.1, 0.4, 0.2], 0.2, True)
    assert median_run(runs).shapes["long"].routers["gateway"].router.cpu_ms == 2


def test_fault_in_one_run_of_three_is_not_lost_in_the_median():
    errors = [{}, {"HTTP 503": 2}, {}]
    runs = [shape(gateway=measured(1, errors=each), llm_d=measured(9)) for each in errors]
    assert median_run(runs).shapes["long"].routers["gateway"].errors == {"HTTP 503": 2}
    assert targets(runs) == []
    assert not median_run([fleet(), fleet(kept_up=False), fleet()]).fleet.windows["llm-d"].kept_up


def test_fleet_is_compared_only_where_the_machine_kept_up():
    judged = targets([fleet()])
    assert [each.value for each in judged] == [0.3, 0.05, 0.05]
    assert [len(table.columns) for table in tables(fleet(), judged, streams=1)] == [3, 6]
    behind = fleet(kept_up=False)
    assert [each.name for each in targets([behind])] == [each.name for each in judged[1:]]
    assert list(warnings(behind)) == [
        "fleet: llm-d did not keep up and is in no ratio: raise --slowdown"
    ]


@pytest.mark.parametrize("slowdown", [1, 20])
def test_published_load_is_steady_from_the_end_of_the_ramp(slowdown):
    load = FleetLoad(100, 2, 99, slowdown)
    planned = islice(load.arrivals(), 4000)
    spans = [(due_s, due_s + chunks * load.chunk_gap_s) for due_s, chunks in planned]
    assert max(end_s - due_s for due_s, end_s in spans) == pytest.approx(10 * slowdown)
    for tenths in range(200):
        now_s = load.ramp_s + slowdown * tenths / 10
        assert sum(due_s <= now_s < end_s for due_s, end_s in spans) == pytest.approx(990, abs=2)
