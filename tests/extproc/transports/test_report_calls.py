"""Our own Envoy's reports reach their requests on both transports."""

import grpc
import pytest

from picker import faults
from picker.extproc import REPORT_PATH, reports
from picker.extproc import messages_pb2 as wire
from picker.extproc.transports.http2 import service
from picker.extproc.transports.http2.frames import Code
from tests.support.protocol.http2 import PRIVATE, Handler, Link, listening, request_headers


def report(excerpt, key=b"key", last=False):
    return wire.Report(key=key, excerpt=excerpt, last=last).SerializeToString()


@pytest.fixture
def handler(monkeypatch):
    monkeypatch.setattr(reports, "INBOX", reports.ReportInbox())
    reports.INBOX.expect(b"key", handler := Handler())
    return handler


@pytest.fixture(params=["builtin", "grpcio"])
async def send(request):
    """Sends one report, and gives the call's status."""
    async with (
        listening(request.param) as server,
        grpc.aio.insecure_channel(server.address) as channel,
    ):
        yield lambda message: channel.unary_stream(REPORT_PATH)(message).code()
        assert server.handlers == []  # A report is no request.


async def test_reports_of_any_size_reach_their_request_and_the_last_ends_it(send, handler):
    large = bytes(3 << 20)
    for message in (report(b"head"), report(b"other", b"unknown"), report(large, last=True)):
        assert handler.completed is None
        assert await send(message) == grpc.StatusCode.OK

    assert (handler.chunks, handler.completed) == ([b"head", large], True)


async def test_a_broken_report_fails_only_its_own_call(send, handler):
    assert await send(b"\xff") == grpc.StatusCode.INVALID_ARGUMENT
    assert await send(report(b"usage", last=True)) == grpc.StatusCode.OK
    assert handler.completed


async def test_a_fault_over_a_report_is_logged_without_its_text(send, handler, caplog, monkeypatch):
    monkeypatch.setattr(faults, "_logged", set())

    assert await send(report(b"fault")) == grpc.StatusCode.INTERNAL
    assert "ZeroDivisionError" in caplog.text
    assert PRIVATE not in caplog.text


async def test_open_reports_are_bounded_and_give_their_room_back(handler, monkeypatch):
    monkeypatch.setattr(service, "MAX_CALLS", 2)
    link, headers = Link(), request_headers(REPORT_PATH)
    ended, reset, refused = (link.open(report(b"a"), headers=headers) for _ in range(3))
    await link.settle()
    link.client.end_stream(ended)
    link.client.reset_stream(reset)
    await link.settle()
    assert link.buffers.total_bytes == 0
    for _ in range(2):
        link.open(report(b"b"), headers=headers)
    await link.settle()

    assert link.resets == {refused: Code.REFUSED_STREAM}
    assert handler.chunks == [b"a", b"a", b"b", b"b"]
