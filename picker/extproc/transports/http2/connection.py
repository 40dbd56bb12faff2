"""The server's side of an HTTP/2 connection, as a state machine without I/O."""

from collections.abc import Callable

from picker.extproc.transports.http2 import frames
from picker.extproc.transports.http2.floods import IdleFrames
from picker.extproc.transports.http2.frames import FRAME_BYTES, HEAD_BYTES, Code, Setting, Violation
from picker.extproc.transports.http2.headers import MAX_HEADER_BYTES, HeaderReader, Headers
from picker.extproc.transports.http2.stream import RECEIVE_WINDOW, Buffers, Output, Receiver, Stream

MAX_STREAMS = 16_384  # A proxy that needs more opens another connection.
# Decoding is slow, so a longer header block counts as one idle frame for each 32 bytes more.
_FREE_HEADER_BYTES = 2048

# Renewed on arrival, so that a stalled stream cannot starve the others. `Buffers` is the bound.
_CONNECTION_WINDOW = 1 << 30
_CREDIT_DUE = RECEIVE_WINDOW // 2
_DRAIN_PING = b"draining"
_OUR_SETTINGS = (
    (Setting.MAX_CONCURRENT_STREAMS, MAX_STREAMS),
    (Setting.INITIAL_WINDOW_SIZE, RECEIVE_WINDOW),
    (Setting.MAX_HEADER_LIST_SIZE, MAX_HEADER_BYTES),
)
_unpack_head = frames.HEAD.unpack_from

# Gives no receiver to refuse the stream, which the peer may then try again.
Accept = Callable[[Stream, Headers], Receiver | None]


class Connection:
    def __init__(self, accept: Accept, buffers: Buffers, wake: Callable[[], None]) -> None:
        self.output = Output(wake)
        self.established = False
        self.chunk_frames = 0  # In the last read, if it held nothing but chunks of responses.
        self._accept = accept
        self._buffers = buffers
        self._streams: dict[int, Stream] = {}
        self._unused: set[int] = set()  # Streams that have brought no data yet.
        self._last_stream_id = 0
        self._unread = b""
        self._saw_preface = False
        self._headers = HeaderReader()
        self._open_block: tuple[int, int] | None = None  # The stream and flags of its first frame.
        self._initial_window = frames.DEFAULT_WINDOW
        self._uncredited_bytes = 0
        self._draining = False
        self._final_stream_id: int | None = None
        self._idle_frames = IdleFrames()

    @property
    def finished(self) -> bool:
        """It has no stream, and will take none."""
        return self._final_stream_id is not None and not self._streams

    def receive(self, data: bytes, now_s: float) -> None:
        """After a `Violation` the connection is finished, and its output ends with the reason."""
        self._idle_frames.now_s = now_s
        if self._unread:
            data = self._unread + data
        try:
            if not self._saw_preface:
                data = self._skip_preface(data)
            self._unread = data[self._read_frames(data) :] if self._saw_preface else data
        except Violation as violation:
            self.close(violation.code, str(violation))
            raise
        if self._uncredited_bytes >= _CONNECTION_WINDOW // 2:
            self.output.add(frames.window_update(0, self._uncredited_bytes))
            self._uncredited_bytes = 0

    def drain(self) -> None:
        """Streams already on their way are still taken: the ping's answer marks the last one."""
        if not self._saw_preface:
            self._final_stream_id = 0
            self.output.wake()
        elif not self._draining and self._final_stream_id is None:
            self._draining = True
            self.output.add(frames.goaway(frames.MAX_STREAM_ID, Code.NO_ERROR))
            self.output.add(frames.frame(frames.PING, 0, 0, _DRAIN_PING))

    def close(self, code: Code = Code.NO_ERROR, reason: str = "") -> None:
        self._go_away(code, reason)
        for stream in list(self._streams.values()):
            stream.close()

    def _go_away(self, code: Code, reason: str = "") -> None:
        if self._final_stream_id is None:
            self._final_stream_id = self._last_stream_id
        if self._saw_preface:
            self.output.add(frames.goaway(self._final_stream_id, code, reason))

    def _skip_preface(self, data: bytes) -> bytes:
        if not frames.PREFACE.startswith(data[: len(frames.PREFACE)]):
            spoke = "TLS, and this port does not" if data[0] == 0x16 else "no HTTP/2"
            raise Violation(Code.PROTOCOL_ERROR, f"it speaks {spoke}")
        if len(data) < len(frames.PREFACE):
            return data
        self._saw_preface = True
        self.output.add(frames.settings(_OUR_SETTINGS))
        self.output.add(frames.window_update(0, _CONNECTION_WINDOW - frames.DEFAULT_WINDOW))
        return data[len(frames.PREFACE) :]

    def _read_frames(self, data: bytes) -> int:
        """Returns where the first incomplete frame starts."""
        streams, position, size = self._streams, 0, len(data)
        chunk_frames, only_chunks = 0, True
        while (start := position + HEAD_BYTES) <= size:
            word, flags, stream_id = _unpack_head(data, position)
            length = word >> 8
            if length > FRAME_BYTES:
                raise Violation(Code.FRAME_SIZE_ERROR, "a frame is too long")
            if start + length > size:
                break
            position = start + length
            stream = streams.get(stream_id)
            if word & 0xFF or flags or not length or stream is None or self._open_block:
                only_chunks = False
                self._read_frame(word & 0xFF, flags, stream_id, data, start, position)
            elif stream.receiving and 0 < stream.uncredited_bytes < _CREDIT_DUE - length:
                # Nearly every frame is plain data in mid-stream: `_on_data` with nothing to decide.
                stream.uncredited_bytes += length
                self._uncredited_bytes += length
                chunk_frames += 1
                only_chunks &= stream.receiver.data_received(data, start, position)
            else:
                only_chunks = False
                self._on_data(0, stream_id, data, start, position)
        self.chunk_frames = chunk_frames if only_chunks else 0
        return position

    def _read_frame(
        self, kind: int, flags: int, stream_id: int, data: bytes, start: int, end: int
    ) -> None:
        stream_id &= frames.MAX_STREAM_ID
        if not self.established and (kind != frames.SETTINGS or flags & frames.ACK):
            raise Violation(Code.PROTOCOL_ERROR, "the first frame must be SETTINGS")
        continued = self._open_block[0] if self._open_block else None
        if continued != (stream_id if kind == frames.CONTINUATION else None):
            raise Violation(Code.PROTOCOL_ERROR, "a header block is out of order")
        if stream_id and kind in (frames.SETTINGS, frames.PING, frames.GOAWAY):
            raise Violation(Code.PROTOCOL_ERROR, "a connection's frame names a stream")
        match kind:
            case frames.DATA:
                self._on_data(flags, stream_id, data, start, end)
            case frames.HEADERS:
                self._on_headers(flags, stream_id, data, start, end)
            case frames.CONTINUATION:
                self._on_fragment(flags, data[start:end])
            case frames.RST_STREAM:
                self._on_reset(stream_id, data[start:end])
            case frames.WINDOW_UPDATE:
                self._on_window_update(stream_id, data[start:end])
            case frames.SETTINGS:
                self._on_settings(flags, data[start:end])
            case frames.PING:
                self._on_ping(flags, data[start:end])
            case frames.PUSH_PROMISE:
                raise Violation(Code.PROTOCOL_ERROR, "a client cannot push")
            case _:
                # Priorities, extensions, and a GOAWAY, which is about streams that we never open.
                self._idle_frames.count()

    def _on_data(self, flags: int, stream_id: int, data: bytes, start: int, end: int) -> None:
        stream, length = self._stream(stream_id), end - start
        self._uncredited_bytes += length
        if flags & frames.PADDED:
            start, end = frames.without_padding(data, start, end)
        if start == end and not flags & frames.END_STREAM:
            self._idle_frames.count()
        if stream is None:
            return
        stream.uncredited_bytes += length
        if not stream.receiving:
            self._reset_broken(stream, Code.STREAM_CLOSED)
        elif stream.uncredited_bytes > RECEIVE_WINDOW:
            self._reset_broken(stream, Code.FLOW_CONTROL_ERROR)
        else:
            # Noted first, so that a call which ends on this data does not also reset its stream.
            stream.peer_has_ended = bool(flags & frames.END_STREAM)
            if start < end:
                self._unused.discard(stream_id)
                stream.receiver.data_received(data, start, end)
            if stream.peer_has_ended:
                self._end_input(stream)
            stream.give_credit()

    def _on_headers(self, flags: int, stream_id: int, data: bytes, start: int, end: int) -> None:
        if flags & frames.PADDED:
            start, end = frames.without_padding(data, start, end)
        if flags & frames.HAS_PRIORITY:
            start += 5
        if start > end or stream_id % 2 == 0:
            raise Violation(Code.PROTOCOL_ERROR, "a malformed HEADERS frame")
        self._open_block = (stream_id, flags)
        self._on_fragment(flags, data[start:end])

    def _on_fragment(self, flags: int, fragment: bytes) -> None:
        assert self._open_block
        block_bytes = self._headers.add(fragment)
        if not flags & frames.END_HEADERS:
            return
        self._idle_frames.count(max(0, block_bytes - _FREE_HEADER_BYTES) // 32)
        (stream_id, first_flags), self._open_block = self._open_block, None
        # Decoded even for a stream that is gone, since later blocks build on this one.
        headers, ends = self._headers.finish(), first_flags & frames.END_STREAM
        if stream_id > self._last_stream_id:
            stream = self._open(stream_id, headers, bool(ends))
        elif (stream := self._streams.get(stream_id)) and not (ends and stream.receiving):
            self._reset_broken(stream, Code.PROTOCOL_ERROR)
        if stream is None:
            self._idle_frames.count()
        elif ends:
            self._end_input(stream)

    def _open(self, stream_id: int, headers: Headers, ends: bool) -> Stream | None:
        self._last_stream_id = stream_id
        stream = Stream(stream_id, self._initial_window, self.output, self._buffers, self._forget)
        has_room = self._final_stream_id is None and len(self._streams) < MAX_STREAMS
        receiver = self._accept(stream, headers) if has_room else None
        if receiver is None:
            self.output.add(frames.reset(stream_id, Code.REFUSED_STREAM))
            return None
        stream.receiver, stream.peer_has_ended = receiver, ends
        self._streams[stream_id] = stream
        self._unused.add(stream_id)
        receiver.stream_opened()
        return stream

    def _forget(self, stream: Stream) -> None:
        del self._streams[stream.id]
        self._unused.discard(stream.id)

    @staticmethod
    def _end_input(stream: Stream) -> None:
        if stream.receiving:
            stream.receiving, stream.peer_has_ended = False, True
            stream.receiver.input_ended()

    def _on_reset(self, stream_id: int, payload: bytes) -> None:
        frames.require_size(payload, 4)
        # A proxy resets a stream whenever a client leaves, so those that did work are not counted.
        if stream_id in self._unused:
            self._idle_frames.count()
        if stream := self._stream(stream_id):
            stream.close()

    def _on_window_update(self, stream_id: int, payload: bytes) -> None:
        frames.require_size(payload, 4)
        increment = int.from_bytes(payload) & frames.MAX_WINDOW
        if stream_id == 0:
            self.output.window += increment
            if not increment:
                raise Violation(Code.PROTOCOL_ERROR, "a window grew by nothing")
            if self.output.window > frames.MAX_WINDOW:
                raise Violation(Code.FLOW_CONTROL_ERROR, "a window is too large")
            self.output.serve_waiting()
        elif stream := self._stream(stream_id):
            if not increment:
                self._reset_broken(stream, Code.PROTOCOL_ERROR)
            elif stream.window + increment > frames.MAX_WINDOW:
                self._reset_broken(stream, Code.FLOW_CONTROL_ERROR)
            else:
                stream.widen(increment)

    def _on_settings(self, flags: int, payload: bytes) -> None:
        self._idle_frames.count()
        if flags & frames.ACK:
            frames.require_size(payload, 0)
            return
        values = frames.read_settings(payload)
        self.established = True
        self.output.table_size_changed |= Setting.HEADER_TABLE_SIZE in values
        self.output.add(frames.frame(frames.SETTINGS, frames.ACK, 0))
        window = values.get(Setting.INITIAL_WINDOW_SIZE, self._initial_window)
        change, self._initial_window = window - self._initial_window, window
        if change:
            self._idle_frames.count(len(self._streams) // 16)  # It costs a pass over them.
            if any(each.window + change > frames.MAX_WINDOW for each in self._streams.values()):
                raise Violation(Code.FLOW_CONTROL_ERROR, "a window is too large")
            for stream in list(self._streams.values()):
                stream.widen(change)

    def _on_ping(self, flags: int, payload: bytes) -> None:
        frames.require_size(payload, 8)
        self._idle_frames.count()
        if not flags & frames.ACK:
            self.output.add(frames.frame(frames.PING, frames.ACK, 0, payload))
        elif self._draining and payload == _DRAIN_PING:
            self._go_away(Code.NO_ERROR)

    def _stream(self, stream_id: int) -> Stream | None:
        """None for one that has closed: the peer may not have heard yet."""
        if stream_id % 2 == 0 or stream_id > self._last_stream_id:
            raise Violation(Code.PROTOCOL_ERROR, "a frame names a stream that was never opened")
        return self._streams.get(stream_id)

    def _reset_broken(self, stream: Stream, code: Code) -> None:
        """Counted, or making us reset streams would be a way around the limit on resets."""
        stream.reset(code)
        self._idle_frames.count()
