import json
import os
import subprocess
import sys

import pytest

from loadgen.bench.overhead.figures import Cost, Figures
from loadgen.bench.overhead.fleet import FleetReport
from loadgen.bench.overhead.rounds import ShapeReport
from loadgen.bench.overhead.table import fleet_table, shape_table, targets_table, warnings
from loadgen.bench.overhead.targets import targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's CPU clocks")


def bench(*flags):
    command = [sys.executable, "-m", "loadgen", "bench", "overhead", *flags]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def measured(cpu_ms, *, net_ms=None, envoy_ms=None, hit_rate=0.95, errors=None):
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
    )


def long_shape(**routers):
    named = {name.replace("_", "-"): each for name, each in routers.items()}
    return {"long": ShapeReport(95_000, 5000, 0, {"direct": measured(0), **named})}


def test_picker_is_measured_doing_its_whole_job_under_both_envoys():
    done = bench("--shapes=short", "--routers=gateway,standalone", "--scale=0.05", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    routers = report["shapes"]["short"]["routers"]
    assert report["simulated"] is True
    assert list(routers) == ["direct", "gateway", "standalone"]
    for name in ("gateway", "standalone"):
        each = routers[name]
        assert each["errors"] == {}
        assert each["token_sources"] == ["local"]
        assert each["hit_rate"] > 0.75
        assert each["added_p50_ms"] == each["latency_p50_ms"] - routers["direct"]["latency_p50_ms"]
        for part in (each["router"], each["envoy"]):
            assert part["cpu_ms"] > 0
            assert part["memory_mib"] > 10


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


def test_standalone_is_held_to_the_cheapest_proxy_that_failed_nothing():
    shapes = long_shape(
        standalone=measured(4, envoy_ms=2),
        sglang=measured(5),
        smg=measured(6),
        vllm_router=measured(1, errors={"HTTP 503": 3}),
    )
    (target,) = targets(shapes, None)
    assert target.name.endswith("sglang")
    assert (target.value, target.met) == (1.2, True)
    assert list(warnings(shapes, None)) == [
        "long: vllm-router failed requests and is in no target: 3 × HTTP 503"
    ]


def test_a_peers_idle_cpu_cannot_win_us_a_target():
    (target,) = targets(long_shape(gateway=measured(4), llm_d=measured(8, net_ms=2)), None)
    assert (target.value, target.net_value, target.met) == (0.5, 2, False)


def test_grpcio_stands_in_only_where_llm_d_was_not_run():
    ours = {"gateway": measured(4), "grpcio": measured(8)}
    (target,) = targets(long_shape(**ours), None)
    assert (target.name, target.value) == ("long: gateway picker ÷ grpcio", 0.5)
    assert targets(long_shape(**ours, llm_d=measured(2, errors={"HTTP 500": 1})), None) == []


def test_another_checkout_is_compared_on_the_same_transport():
    (target,) = targets(long_shape(grpcio=measured(11), baseline=measured(10)), None)
    assert (target.value, target.met) == (1.1, False)


def test_router_that_is_cheap_by_missing_the_cache_is_named():
    shapes = long_shape(smg=measured(1, hit_rate=0.55))
    assert list(warnings(shapes, None)) == ["long: smg hit 55% where 95% can be had"]
    assert shape_table("long", shapes["long"], streams=1).row_count == 2


def test_published_load_counts_every_replica():
    idle = {"gateway": 0.05, "llm-d": 1.0}
    fleet = FleetReport(100, 2, {"gateway": measured(30, net_ms=20)}, idle)
    judged = cores, idle_cores, idle_share = targets({}, fleet)
    assert cores.sum == "99/s × 20.00 ms + 2 × 0.050 idle = 2.08 cores"
    assert (idle_cores.value, idle_share.value) == (0.05, 0.05)
    assert (fleet_table(fleet).row_count, targets_table(judged).row_count) == (1, 3)
