"""The ext-proc call, and its shortcut for the chunks of a streamed response."""

import functools
import logging

from google.protobuf.message import DecodeError

from picker.extproc import messages_pb2 as wire
from picker.extproc import replies
from picker.extproc.events import ProtocolError
from picker.extproc.exchange import Exchange
from picker.extproc.handler import RequestHandler, run_exchange
from picker.extproc.transports.http2.call import PREFIX, Call, CallError, Status, log_fault
from picker.extproc.transports.http2.stream import Stream

_log = logging.getLogger(__name__)

# gRPC's prefix, then a tag and a length of up to two bytes for the chunk and again for its body.
_HEAD_BYTES = PREFIX.size + 6
_RESPONSE_BODY_TAG = wire.ProxyMessage.RESPONSE_BODY_FIELD_NUMBER << 3 | 2
_BODY_TAG = wire.Chunk.BODY_FIELD_NUMBER << 3 | 2


class ProcessCall(Call):
    """One ext-proc stream on the built-in transport.

    While its task waits and the exchange allows it, a response chunk goes straight to the handler,
    and is echoed where it is read.
    """

    def __init__(
        self, stream: Stream, max_message_bytes: int, exchange: Exchange, handler: RequestHandler
    ) -> None:
        super().__init__(stream, max_message_bytes)
        self._exchange = exchange
        self._handler = handler
        self._shortcut = False
        self._echoes = False
        # What follows the chunk in its message: metadata, which seldom changes within a response.
        self._known_tail: bytes | None = None

    async def serve(self) -> None:
        try:
            await run_exchange(self._exchange, self._handler, self._next_message, self.write)
        except ProtocolError as error:
            _log.debug("ext-proc stream failed: %s", error)
            raise CallError(Status.INVALID_ARGUMENT, str(error)) from None

    async def _next_message(self) -> bytes | None:
        self._echoes = self._exchange.echoes_response and self._headers_sent
        self._shortcut = self._echoes or self._exchange.watches_response
        try:
            return await self.read()
        finally:
            self._shortcut = False

    def data_received(self, data: bytes, start: int, end: int) -> None:
        while self._shortcut and not (self._inbox or self._partial):
            layout = _chunk_layout(data[start : start + _HEAD_BYTES])
            if layout is None:
                break
            body_start, body_end, size, reply_head = layout
            if (stop := start + size) > end:
                break
            tail = data[start + body_end : stop]
            if tail != self._known_tail and not self._accept_tail(tail):
                break
            body = data[start + body_start : start + body_end]
            try:
                self._handler.response_data(body)
            except Exception as error:
                log_fault(error)
                return self._reject(Status.INTERNAL, "the picker failed")
            if self._echoes:
                self._stream.send(reply_head + body)
            if stop == end:
                return None
            start = stop
        return super().data_received(data, start, end)

    def _large_message_arriving(self) -> None:
        # The proxy's timeout is already running, and several such bodies at once can outlast it.
        is_timed = self._headers_sent and self._exchange.is_timed
        if is_timed and (seconds := self._handler.time_needed_s()):
            request = self._exchange.ask_for_time(seconds)
            self._stream.send(PREFIX.pack(0, len(request)) + request)

    def _accept_tail(self, tail: bytes) -> bool:
        try:
            rest = wire.ProxyMessage.FromString(tail)
        except DecodeError:
            return False
        if rest.WhichOneof("phase") or rest.observability_mode == self._echoes:
            return False
        self._known_tail = tail
        return True


@functools.lru_cache(maxsize=4096)
def _chunk_layout(head: bytes) -> tuple[int, int, int, bytes] | None:
    """Where the body starts and ends, where the message ends, and what precedes the body's echo.

    None unless the message starts with a response chunk that holds a body and nothing else.
    """
    if len(head) < _HEAD_BYTES or head[0]:
        return None
    chunk = _field(head, PREFIX.size, _RESPONSE_BODY_TAG)
    body = chunk and _field(head, chunk[0], _BODY_TAG)
    size = PREFIX.size + PREFIX.unpack_from(head)[1]
    if not chunk or not body or not body[0] < body[1] == chunk[1] <= size:
        return None
    length = body[1] - body[0]
    (reply,) = replies.echo("response_body", bytes(length), ends=False)
    return *body, size, PREFIX.pack(0, len(reply)) + reply[:-length]


def _field(head: bytes, position: int, tag: int) -> tuple[int, int] | None:
    """Where its content starts and ends, if it has this tag and is under 16 KiB."""
    found, low, high = head[position : position + 3]
    if found != tag:
        return None
    if low < 0x80:
        return position + 2, position + 2 + low
    return (position + 3, position + 3 + (low & 0x7F | high << 7)) if high < 0x80 else None
