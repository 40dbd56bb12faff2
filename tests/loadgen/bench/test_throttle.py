"""The throttle benchmark."""

from loadgen.bench.throttle.measure import Timing, waits
from tests.loadgen.bench.running import bench


def test_a_backlog_grows_only_if_later_requests_wait_longer():
    assert waits([Timing(n / 10, 0, False) for n in range(30)], 0.05).backlog_grows
    assert not waits([Timing(3, 0, False)] * 30, 0.05).backlog_grows


def test_a_tiny_throttle_run_answers_every_request():
    _, result = bench("throttle", "--requests=6")
    assert [result[each]["failed"] for each in ("our_envoy", "gateway")] == [0, 0]
