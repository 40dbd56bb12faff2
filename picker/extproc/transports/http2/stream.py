"""One stream's flow control in both directions, and the output that all streams share. No I/O."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from picker.extproc.transports.http2 import frames
from picker.extproc.transports.http2.frames import FRAME_BYTES, Code

# A long prompt fits, so it arrives without waiting for a round trip.
RECEIVE_WINDOW = 1 << 20
# A large body leaves in writes of this size, so that it holds up neither the loop nor its siblings.
WRITE_BYTES = 1 << 20
# What keeping a piece costs beyond its bytes, so that tiny pieces cannot dodge the bound.
PIECE_OVERHEAD_BYTES = 256

_EMPTY_TABLE = b"\x20"
_pack_head = frames.HEAD.pack


class Receiver(Protocol):
    def stream_opened(self) -> None: ...

    def data_received(self, data: bytes, start: int, end: int) -> bool:
        """Returns whether that was only chunks of a response, of which more will soon come."""

    def input_ended(self) -> None: ...

    def output_drained(self) -> None: ...

    def stream_closed(self) -> None:
        """Called once, however the stream ends."""


class Buffers:
    """Bounds the bytes held by all streams of all connections."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held: dict[Stream, int] = {}
        self.total_bytes = 0

    def add(self, stream: "Stream", size: int) -> None:
        if stream.closed:
            return
        self._held[stream] = self._held.get(stream, 0) + size
        self.total_bytes += size
        while self.total_bytes > self._max_bytes:
            # The stream that asks may be an innocent one.
            max(self._held, key=self._held.__getitem__).reset(Code.ENHANCE_YOUR_CALM)

    def release(self, stream: "Stream") -> None:
        self.total_bytes -= self._held.pop(stream, 0)


class Output:
    """What a connection has to write. `wake` asks its owner to `take` that soon."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.pieces: list[bytes | memoryview] = []
        self.window = frames.DEFAULT_WINDOW
        self.room = WRITE_BYTES
        self.waiting: dict[Stream, None] = {}  # For the window or the room, in turn.
        self.table_size_changed = False

    def add(self, frame: bytes) -> None:
        if not self.pieces:
            self.wake()
        self.pieces.append(frame)

    def add_headers(self, stream_id: int, block: bytes, flags: int) -> None:
        if self.table_size_changed:
            # The peer waits to hear how much of its table we use, which is none.
            block, self.table_size_changed = _EMPTY_TABLE + block, False
        self.add(frames.frame(frames.HEADERS, frames.END_HEADERS | flags, stream_id, block))

    def take(self) -> bytes:
        data = b"".join(self.pieces)
        self.pieces.clear()
        return data

    def make_room(self) -> None:
        """The socket can take more."""
        self.room = WRITE_BYTES
        self.serve_waiting()

    def serve_waiting(self) -> None:
        while self.waiting and self.window > 0 and self.room > 0:
            stream = next(iter(self.waiting))
            del self.waiting[stream]
            stream.send_queued()


class Stream:
    receiver: Receiver

    def __init__(
        self,
        stream_id: int,
        window: int,
        output: Output,
        buffers: Buffers,
        on_close: Callable[["Stream"], None],
    ) -> None:
        self.id = stream_id
        self.window = window
        self.queue: deque[memoryview] = deque()
        self.uncredited_bytes = 0
        self.receiving = True  # Until the receiver has had the last of the input.
        self.peer_has_ended = False  # Its END_STREAM has come, perhaps on data still being read.
        self.reader_busy = False
        self.closed = False
        self._output = output
        self._buffers = buffers
        self._on_close = on_close
        self._trailers: bytes | None = None

    def send_headers(self, block: bytes) -> None:
        if not self.closed:
            self._output.add_headers(self.id, block, 0)

    def send(self, data: bytes) -> None:
        output, size = self._output, len(data)
        if self.closed:
            return
        fits = size <= self.window and size <= output.window and size <= output.room
        if self.queue or not fits:
            self.queue.append(memoryview(data))
            self.hold(size + PIECE_OVERHEAD_BYTES)
            self.send_queued()
            return
        self.window -= size
        output.window -= size
        output.room -= size
        if not output.pieces:
            output.wake()
        if size <= FRAME_BYTES:
            output.pieces += (_pack_head(size << 8, 0, self.id), data)
            return
        for start in range(0, size, FRAME_BYTES):
            piece = memoryview(data)[start : start + FRAME_BYTES]
            output.pieces += (_pack_head(len(piece) << 8, 0, self.id), piece)

    def finish(self, trailers: bytes) -> None:
        """Ends the stream once what is queued has gone."""
        self._trailers = trailers
        self.send_queued()

    def send_queued(self) -> None:
        output, queue = self._output, self.queue
        while queue:
            size = min(len(queue[0]), self.window, output.window, output.room, FRAME_BYTES)
            if size <= 0:
                if self.window > 0:
                    output.waiting[self] = None
                return
            self.window -= size
            output.window -= size
            output.room -= size
            piece = queue.popleft()
            output.add(_pack_head(size << 8, 0, self.id))
            output.pieces.append(piece[:size])
            if size < len(piece):
                queue.appendleft(piece[size:])
            else:
                self.hold(-len(memoryview(piece.obj)) - PIECE_OVERHEAD_BYTES)
        if self.closed:
            return
        if self._trailers is None:
            self.give_credit()
            self.receiver.output_drained()
            return
        output.add_headers(self.id, self._trailers, frames.END_STREAM)
        if not self.peer_has_ended:
            self.reset(Code.NO_ERROR)
        self.close()

    def widen(self, increment: int) -> None:
        self.window += increment
        if self.queue:
            self.send_queued()

    def give_credit(self) -> None:
        """Withheld while we cannot pass on what we have. That is the back-pressure."""
        due = self.uncredited_bytes >= RECEIVE_WINDOW // 2 and self.receiving
        if due and not (self.reader_busy or self.queue):
            self._output.add(frames.window_update(self.id, self.uncredited_bytes))
            self.uncredited_bytes = 0

    def hold(self, size: int) -> None:
        """Counts bytes kept for this stream, or gives them back. It can close the stream."""
        self._buffers.add(self, size)

    def reset(self, code: Code) -> None:
        if not self.closed:
            self._output.add(frames.reset(self.id, code))
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed, self.receiving = True, False
        self.queue.clear()
        self._output.waiting.pop(self, None)
        self._buffers.release(self)
        self._on_close(self)
        self.receiver.stream_closed()
        del self.receiver  # Otherwise the pair is a cycle, and waits for the collector.
