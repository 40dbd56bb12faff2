"""The ext-proc call, and its shortcut for the chunks of a streamed response."""

import asyncio
import functools
import logging
from collections import deque
from collections.abc import Callable

from google.protobuf.message import DecodeError

from picker.extproc import messages_pb2 as wire
from picker.extproc import replies
from picker.extproc.events import ProtocolError
from picker.extproc.exchange import Exchange
from picker.extproc.handler import Driver, RequestHandler
from picker.extproc.transports.http2.call import PREFIX, Call, Status, log_fault
from picker.extproc.transports.http2.stream import PIECE_OVERHEAD_BYTES, Stream

_log = logging.getLogger(__name__)

# gRPC's prefix, then a tag and a length of up to two bytes for the chunk and again for its body.
_HEAD_BYTES = PREFIX.size + 6
_RESPONSE_BODY_TAG = wire.ProxyMessage.RESPONSE_BODY_FIELD_NUMBER << 3 | 2
_BODY_TAG = wire.Chunk.BODY_FIELD_NUMBER << 3 | 2


class ProcessCall(Call):
    """One ext-proc stream on the built-in transport.

    A message is answered as soon as it is read, and only the pick runs as a task. While the pick
    runs, or replies wait in the outbox for room on the stream, later messages wait in the inbox.
    The proxy's flow-control window is not renewed meanwhile, which bounds the inbox.

    A response's chunks have a shortcut: they go to the handler and are echoed with no parsing.
    """

    def __init__(
        self,
        stream: Stream,
        max_message_bytes: int,
        exchange: Exchange,
        handler: RequestHandler,
        on_end: Callable[["ProcessCall"], None],
    ) -> None:
        super().__init__(stream, max_message_bytes)
        self._exchange = exchange
        self._handler = handler
        self._on_end = on_end
        self._driver: Driver | None = Driver(exchange, handler, self.send)  # None after the end.
        self._inbox: deque[bytes] = deque()
        self._outbox: deque[bytes] = deque()
        self._pick: asyncio.Task[None] | None = None
        self._is_advancing = False
        self._is_waiting = False  # For the pick, or for room to reply.
        self._shortcut = False
        self._echoes = False
        # What follows the chunk in its message: metadata, which seldom changes within a response.
        self._known_tail: bytes | None = None

    def message_received(self, message: bytes) -> None:
        if self._is_waiting:
            self._inbox.append(message)
            self._stream.reader_busy = True
            self._stream.hold(len(message) + PIECE_OVERHEAD_BYTES)
        else:
            self._advance(message)

    def messages_ended(self) -> None:
        self._advance()

    def output_drained(self) -> None:
        if self._is_waiting:
            self._advance()

    def fail(self, status: Status, message: str) -> None:
        self._inbox.clear()
        self._outbox.clear()
        super().fail(status, message)
        self._end_after_pick()

    def stream_closed(self) -> None:
        super().stream_closed()
        self._end_after_pick()

    def _end_after_pick(self) -> None:
        """Ends a finished call at once or, if a pick is running, when that has been cancelled."""
        self._cancel_pick_soon()
        self._advance()

    def _cancel_pick_soon(self) -> None:
        """The task gets one turn first: cancelled before it starts, it would skip its clean-up."""
        if self._pick:
            self._pick.get_loop().call_soon(self._pick.cancel)

    def _advance(self, message: bytes | None = None) -> None:
        """Acts on this message and on those that waited, until it has to wait again."""
        driver, stream, outbox = self._driver, self._stream, self._outbox
        if driver is None or self._is_advancing:  # Sending can call us back.
            return
        self._is_advancing, self._is_waiting, self._shortcut = True, True, False
        try:
            while True:
                if message is not None and not self._exchange.over:
                    outbox += driver.receive(message)
                    if driver.needs_pick:
                        self._start_pick(driver)
                while outbox and not stream.queue:
                    self.send(outbox.popleft())
                if outbox or self._pick:
                    return
                if not self._inbox:
                    break
                message = self._inbox.popleft()
                stream.hold(-len(message) - PIECE_OVERHEAD_BYTES)
        except ProtocolError as error:
            _log.debug("ext-proc stream failed: %s", error)
            self.fail(Status.INVALID_ARGUMENT, str(error))
        except Exception as error:
            self.fault(error)
        finally:
            self._is_advancing = False
        # We never end a forwarded stream first: the proxy would drop the chunks on their way to us.
        if self._is_finished or self._exchange.over or not stream.receiving:
            self._end(driver)
        else:
            self._await_messages()

    def _await_messages(self) -> None:
        self._is_waiting = False
        self._echoes = self._exchange.echoes_response and self._headers_sent
        self._shortcut = self._echoes or self._exchange.watches_response
        if self._stream.reader_busy:
            self._stream.reader_busy = False
            self._stream.give_credit()

    def _start_pick(self, driver: Driver) -> None:
        self._pick = asyncio.create_task(self._run_pick(driver))
        if self._is_finished:  # The request came just before a reset.
            self._cancel_pick_soon()

    async def _run_pick(self, driver: Driver) -> None:
        try:
            self._outbox += await driver.pick()
        except Exception as error:
            self.fault(error)
        except asyncio.CancelledError:
            # If a reset was the cause, the call has finished and this sends nothing.
            self.fail(Status.INTERNAL, "the pick was cancelled")
            raise
        finally:
            self._pick = None
            self._advance()

    def _end(self, driver: Driver) -> None:
        self._driver = None  # It refers back to us, and a cycle would wait for the collector.
        try:
            driver.close()
        except Exception as error:
            log_fault(error)
        self.finish()
        self._on_end(self)

    def data_received(self, data: bytes, start: int, end: int) -> bool:
        while self._shortcut and not (self._missing_bytes or self._partial_prefix):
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
                self.fault(error)
                break
            if self._echoes:
                self._stream.send(reply_head + body)
            if stop == end:
                return True
            start = stop
        return super().data_received(data, start, end)

    def _large_message_arriving(self) -> None:
        # The proxy's timeout is already running, and several such bodies at once can outlast it.
        if self._driver and self._headers_sent:
            self._driver.ask_for_time()

    def _accept_tail(self, tail: bytes) -> bool:
        """Whether what follows a chunk in its message leaves the shortcut's answer right."""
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
    reply_head = replies.echo_head("response_body", length)
    return *body, size, PREFIX.pack(0, len(reply_head) + length) + reply_head


def _field(head: bytes, position: int, tag: int) -> tuple[int, int] | None:
    """Where its content starts and ends, if it has this tag and is under 16 KiB."""
    found, low, high = head[position : position + 3]
    if found != tag:
        return None
    if low < 0x80:
        return position + 2, position + 2 + low
    return (position + 3, position + 3 + (low & 0x7F | high << 7)) if high < 0x80 else None
