"""Requests under our own Envoy are not taken for cancelled because the picker has a backlog."""

import asyncio
from types import SimpleNamespace

import pytest

from picker.extproc import messages_pb2 as wire
from picker.extproc import names, reports
from picker.extproc.events import Report
from picker.server.requests import request
from tests.support.protocol import extproc as proxy
from tests.support.protocol.http2 import Handler
from tests.support.protocol.requests import Log, play, prompt, routing_for
from tests.support.routing import router_with


class Clock:
    """Stands in for the time and the loop. Its timers are never late."""

    def __init__(self):
        self.now_s, self._timers = 0.0, []

    def monotonic(self):
        return self.now_s

    def call_later(self, delay_s, callback):
        self._timers.append((self.now_s + delay_s, callback))

    def run_until(self, moment_s):
        while self._timers and self._timers[0][0] <= moment_s:
            self.now_s, callback = self._timers.pop(0)
            callback()
        self.now_s = moment_s


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(reports, "time", clock)
    monkeypatch.setattr(reports, "asyncio", SimpleNamespace(get_running_loop=lambda: clock))
    return clock


def test_a_report_is_awaited_for_as_long_as_others_come_late(clock):
    inbox, handlers = reports.ReportInbox(), {bytes([n]): Handler() for n in range(11)}
    for key, handler in handlers.items():
        inbox.expect(key, handler)
        assert inbox.await_last(key)
    for number in range(10):
        clock.run_until(0.1 * (number + 1))
        inbox.take(Report(bytes([number]), None, b"", last=True))
    clock.run_until(2)

    assert [each.completed for each in handlers.values()] == [True] * 10 + [False]


@pytest.mark.parametrize(("in_time_s", "records"), [(60, 1), (0, 0)])
async def test_a_pick_that_may_have_come_too_late_is_not_logged_as_cancelled(
    clock, monkeypatch, in_time_s, records
):
    monkeypatch.setattr(request, "_SURELY_IN_TIME_S", in_time_s)
    routing = routing_for(router_with("10.0.0.1:8000"), log := Log())
    head = wire.ProxyMessage.FromString(proxy.post(mode=wire.BUFFERED))
    head.attributes[names.FILTER_NAMESPACE][names.ROUTE_NAME] = names.FAIL_OPEN_ROUTE
    await play(routing, [head.SerializeToString(), prompt(0)])
    clock.run_until(1)
    await asyncio.sleep(0)
    routing.recorder.flush()

    assert len(log) == records
    assert routing.router.pods["10.0.0.1:8000"].in_flight == 0
