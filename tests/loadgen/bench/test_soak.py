"""The soak benchmark."""

import pytest

from loadgen.bench.soak.run import memory
from tests.loadgen.bench.running import bench


def test_a_tiny_soak_replaces_pods_and_fails_no_request():
    _, result = bench("soak", "--minutes=0.05", "--churn-seconds=1")
    assert result["pods_replaced"] >= 1
    assert result["requests"] > result["failed"] == 0
    assert [len(each["heap_mib"]) for each in result["pickers"]] == [20, 20]


def test_growth_is_that_of_the_last_half_alone():
    warms_up = [min(100, 50 + n) for n in range(600)]
    leaks = [100 + n / 100 for n in range(600)]
    assert memory("picker", warms_up).growth == 0
    assert memory("picker", leaks).growth == pytest.approx(0.03, abs=0.001)
