"""A gRPC call on a stream: messages in and out for the task that serves it, and then a status."""

import asyncio
import struct
from collections import deque
from enum import IntEnum
from urllib.parse import quote

from picker.extproc.transports.http2.frames import Code
from picker.extproc.transports.http2.headers import encode
from picker.extproc.transports.http2.stream import PIECE_OVERHEAD_BYTES, Stream
from picker.faults import note_fault

PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.

_LARGE_MESSAGE_BYTES = 1 << 20
OK_TRAILERS = encode(("grpc-status", "0"))


class Status(IntEnum):
    INVALID_ARGUMENT = 3
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


class CallError(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status

    def trailers(self) -> bytes:
        message = quote(str(self)[:500], safe=" ")
        return encode(("grpc-status", str(self.status.value)), ("grpc-message", message))


def log_fault(error: Exception) -> None:
    note_fault(error, "serving a gRPC call")


class Call:
    """A subclass gives `serve`."""

    _response_headers = encode((":status", "200"), ("content-type", "application/grpc"))

    def __init__(self, stream: Stream, max_message_bytes: int) -> None:
        self._stream = stream
        self._max_message_bytes = max_message_bytes
        self._partial = bytearray()
        self._inbox: deque[bytes | CallError] = deque()
        self._discarding = False
        self._headers_sent = False
        self._waiter: asyncio.Future[None] | None = None
        self._task: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        raise NotImplementedError

    def start(self) -> asyncio.Task[None]:
        self._task = asyncio.create_task(self._run())
        return self._task

    async def read(self) -> bytes | None:
        """None once the client has sent its last."""
        stream = self._stream
        while not self._inbox:
            if not stream.receiving:
                return None
            stream.reader_busy = False
            stream.give_credit()
            await self._wait()
        message = self._inbox.popleft()
        if isinstance(message, CallError):
            raise message
        stream.hold(-len(message) - PIECE_OVERHEAD_BYTES)
        return message

    async def write(self, message: bytes) -> None:
        stream = self._stream
        if not self._headers_sent:
            self._headers_sent = True
            stream.send_headers(self._response_headers)
        stream.send(PREFIX.pack(0, len(message)) + message)
        while stream.queue:
            await self._wait()

    def data_received(self, data: bytes, start: int, end: int) -> None:
        if self._discarding:
            return None
        pending = self._partial
        pending += memoryview(data)[start:end]
        held_bytes, position = end - start, 0
        while len(pending) - position >= PREFIX.size:
            compressed, length = PREFIX.unpack_from(pending, position)
            if compressed:
                return self._reject(Status.UNIMPLEMENTED, "messages must not be compressed")
            if length > self._max_message_bytes:
                limit = f"a message is over the limit of {self._max_message_bytes} bytes"
                return self._reject(Status.RESOURCE_EXHAUSTED, limit)
            if (stop := position + PREFIX.size + length) > len(pending):
                break
            self._deliver(bytes(memoryview(pending)[position + PREFIX.size : stop]))
            held_bytes += PIECE_OVERHEAD_BYTES - PREFIX.size
            position = stop
        del pending[:position]
        if len(pending) > _LARGE_MESSAGE_BYTES:
            self._large_message_arriving()
        return self._stream.hold(held_bytes)

    def input_ended(self) -> None:
        if self._partial:
            self._reject(Status.INTERNAL, "the last message was cut short")
        self._wake()

    def output_drained(self) -> None:
        self._wake()

    def stream_closed(self) -> None:
        self._partial.clear()
        self._wake()
        if self._task:
            # The task first has one turn: to start, so that its clean-up runs, and to hear what
            # came just before the reset. Whatever it then waits for, such as a pick, is cancelled.
            self._task.get_loop().call_soon(self._task.cancel)

    def _large_message_arriving(self) -> None:
        """Called for each piece of it, until it is whole."""

    async def _run(self) -> None:
        try:
            await self.serve()
            self._finish(OK_TRAILERS)
        except CallError as error:
            self._finish(error.trailers())
        except Exception as error:
            log_fault(error)
            self._finish(CallError(Status.INTERNAL, "the picker failed").trailers())
        except asyncio.CancelledError:
            self._task = None
            self._stream.reset(Code.INTERNAL_ERROR)  # Unless a reset was the cause.
            raise

    def _finish(self, trailers: bytes) -> None:
        self._task, self._discarding = None, True
        self._partial.clear()
        self._inbox.clear()
        self._stream.finish(trailers if self._headers_sent else self._response_headers + trailers)

    def _reject(self, status: Status, message: str) -> None:
        self._discarding = True
        self._partial.clear()
        self._deliver(CallError(status, message))

    def _deliver(self, message: bytes | CallError) -> None:
        self._inbox.append(message)
        self._stream.reader_busy = True
        self._wake()

    def _wait(self) -> asyncio.Future[None]:
        if self._waiter is None or self._waiter.done():  # A read and a write can wait together.
            self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class UnknownCall(Call):
    async def serve(self) -> None:
        raise CallError(Status.UNIMPLEMENTED, "no such method")


class PlainRequest(UnknownCall):
    """Not gRPC at all, so a status of 200 would pass for success."""

    _response_headers = encode((":status", "415"))
