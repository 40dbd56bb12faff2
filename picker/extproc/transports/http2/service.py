"""The ext-proc service and its health checks, on our own HTTP/2."""

import asyncio
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from weakref import WeakSet

from picker.extproc.exchange import Exchange
from picker.extproc.handler import RequestHandler
from picker.extproc.names import REPORT_PATH, SERVICE
from picker.extproc.tls import CertificateFiles
from picker.extproc.transports.http2.call import Call, PlainRequest, UnknownCall, log_fault
from picker.extproc.transports.http2.cipher import check_identity
from picker.extproc.transports.http2.headers import Headers
from picker.extproc.transports.http2.health import MAX_REQUEST_BYTES, CheckCall, Health, WatchCall
from picker.extproc.transports.http2.process import ProcessCall
from picker.extproc.transports.http2.report import ReportCall
from picker.extproc.transports.http2.socket import Listener
from picker.extproc.transports.http2.stream import Buffers, Stream
from picker.extproc.transports.transport import LIVENESS_NAMES, READINESS_NAMES

# The limit on open exchanges, and again on reports and on other calls. An exchange that was reset
# counts until its pick has ended.
MAX_CALLS = 100_000
# A buffered body is one message. This leaves room for the exchange to answer a large one with 413.
_MESSAGE_MARGIN_BYTES = 64 << 20
# All streams may hold this many of the largest message. Past that, the largest holder is reset.
_BUFFERED_MESSAGES = 4
_HEALTH_PORT_BUFFER_BYTES = 16 << 20
# We ignore `grpc-timeout`, and offer no compression, reflection or upgrade from HTTP/1.1.
_PROCESS_PATH = f"/{SERVICE}/Process".encode()
_REPORT_PATH = REPORT_PATH.encode()
_HEALTH_CALLS = {
    b"/grpc.health.v1.Health/Check": CheckCall,
    b"/grpc.health.v1.Health/Watch": WatchCall,
}
_POLL_S = 0.05


class BuiltinService:
    def __init__(
        self,
        new_exchange: Callable[[], Exchange],
        new_handler: Callable[[], RequestHandler],
        max_body_bytes: int,
    ) -> None:
        self._new_exchange = new_exchange
        self._new_handler = new_handler
        self._max_message_bytes = max_body_bytes + _MESSAGE_MARGIN_BYTES
        self._health = Health()
        for name in LIVENESS_NAMES:
            self._health.set(name, True)
        self._main = Listener(self.accept, Buffers(_BUFFERED_MESSAGES * self._max_message_bytes))
        self._local = Listener(self.accept, self._main.buffers)
        self._probes = Listener(self._accept_probe, Buffers(_HEALTH_PORT_BUFFER_BYTES))
        self._exchanges: set[ProcessCall] = set()
        # Only its stream refers to such a call, so it leaves its set when the stream closes.
        self._reports: WeakSet[Call] = WeakSet()
        self._other_calls: WeakSet[Call] = WeakSet()
        self._last_active_s = time.monotonic()

    @property
    def open_streams(self) -> int:
        return len(self._exchanges)

    @property
    def idle_s(self) -> float:
        return 0.0 if self._exchanges else time.monotonic() - self._last_active_s

    async def start(
        self, address: str, health_address: str, certificates: CertificateFiles | None
    ) -> None:
        await self.set_health(READINESS_NAMES, False)
        if certificates:
            certificates.require(check_identity)
        await self._main.start(address, certificates)
        await self._probes.start(health_address, None)

    async def listen_locally(self, path: Path) -> None:
        await self._local.start_locally(path)

    async def set_health(self, names: Iterable[str], serving: bool) -> None:
        for name in names:
            self._health.set(name, serving)

    async def refuse_new_streams(self, grace_s: float) -> None:
        self._main.drain()
        deadline_s = time.monotonic() + grace_s
        while self._main.busy and time.monotonic() < deadline_s:
            await asyncio.sleep(_POLL_S)
        self._main.stop()

    async def stop(self) -> None:
        for listener in (self._main, self._local, self._probes):
            listener.stop()
        deadline_s = time.monotonic() + 1
        while self._exchanges and time.monotonic() < deadline_s:  # Their picks are being cancelled.
            await asyncio.sleep(_POLL_S)

    def accept(self, stream: Stream, headers: Headers) -> Call | None:
        path = headers.get(b":path") if _is_grpc(headers) else None
        if path == _REPORT_PATH:
            return self._accept_report(stream)
        if path != _PROCESS_PATH:
            return self._accept_probe(stream, headers)
        if len(self._exchanges) >= MAX_CALLS:
            return None
        try:
            exchange, handler = self._new_exchange(), self._new_handler()
        except Exception as error:
            log_fault(error)
            return None
        call = ProcessCall(stream, self._max_message_bytes, exchange, handler, self._exchange_ended)
        self._exchanges.add(call)
        return call

    def _exchange_ended(self, call: ProcessCall) -> None:
        self._exchanges.discard(call)
        self._last_active_s = time.monotonic()

    def _accept_report(self, stream: Stream) -> Call | None:
        if len(self._reports) >= MAX_CALLS:
            return None
        self._last_active_s = time.monotonic()
        self._reports.add(call := ReportCall(stream, self._max_message_bytes))
        return call

    def _accept_probe(self, stream: Stream, headers: Headers) -> Call | None:
        if len(self._other_calls) >= MAX_CALLS:
            return None
        call: Call
        if not _is_grpc(headers):
            call = PlainRequest(stream, MAX_REQUEST_BYTES)
        elif health_call := _HEALTH_CALLS.get(headers.get(b":path", b"")):
            call = health_call(stream, self._health)
        else:
            call = UnknownCall(stream, MAX_REQUEST_BYTES)
        self._other_calls.add(call)
        return call


def _is_grpc(headers: Headers) -> bool:
    kind = headers.get(b"content-type", b"")
    return headers.get(b":method") == b"POST" and kind.startswith(b"application/grpc")
