"""The soak benchmark."""

import pytest

from loadgen.bench.soak.memory import memory
from tests.loadgen.bench.running import bench


def test_a_tiny_soak_replaces_pods_and_fails_no_request():
    _, result = bench("soak", "--minutes=0.05", "--churn-seconds=1")
    assert result["pods_replaced"] >= 1
    assert result["requests"] > result["failed"] == 0
    processes = [each for kind in ("pickers", "supervisors", "envoys") for each in result[kind]]
    assert [len(each["heap_mib"]) for each in processes] == [20] * 6
    assert result["ok"] == all(each["flat"] for each in processes)


def test_memory_that_only_warms_up_is_flat():
    warms_up = memory("picker", [min(100, 50 + n) for n in range(600)], 1800, 18_000)
    assert (warms_up.growth, warms_up.mib_per_hour, warms_up.flat) == (0, 0, True)


def test_a_leak_of_one_percent_in_the_last_half_is_not_flat():
    leaks = memory("picker", [100 + n / 300 for n in range(600)], 1800, 2048)
    assert leaks.growth == pytest.approx(0.01, abs=0.001)
    assert (leaks.mib_per_hour, leaks.bytes_per_request, leaks.flat) == (4, 1024, False)
