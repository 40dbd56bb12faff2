"""A gRPC call on a stream: messages in and out, and then a status."""

import struct
from enum import IntEnum
from urllib.parse import quote

from picker.extproc.transports.http2.headers import encode
from picker.extproc.transports.http2.stream import PIECE_OVERHEAD_BYTES, Stream
from picker.faults import note_fault

PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.

_LARGE_MESSAGE_BYTES = 1 << 20
_OK_TRAILERS = encode(("grpc-status", "0"))


class Status(IntEnum):
    INVALID_ARGUMENT = 3
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


def log_fault(error: Exception) -> None:
    note_fault(error, "serving a gRPC call")


class Call:
    """Cuts a stream's bytes into messages. A subclass acts on each one as it is read."""

    _response_headers = encode((":status", "200"), ("content-type", "application/grpc"))

    def __init__(self, stream: Stream, max_message_bytes: int) -> None:
        self._stream = stream
        self._max_message_bytes = max_message_bytes
        self._headers_sent = False
        self._is_finished = False
        # A message can span frames. These hold the one that has begun and is not whole yet.
        self._partial_prefix = b""
        self._pieces: list[bytes] = []
        self._missing_bytes = 0

    def message_received(self, message: bytes) -> None:
        raise NotImplementedError

    def messages_ended(self) -> None:
        """The client has sent its last message."""
        self.finish()

    def send(self, message: bytes) -> None:
        if not self._headers_sent:
            self._headers_sent = True
            self._stream.send_headers(self._response_headers)
        self._stream.send(PREFIX.pack(0, len(message)) + message)

    def finish(self, trailers: bytes = _OK_TRAILERS) -> None:
        """Ends the call once what was sent has gone. Any later input is dropped."""
        if not self._is_finished:
            self._is_finished = True
            self._pieces.clear()
            self._stream.finish(
                trailers if self._headers_sent else self._response_headers + trailers
            )

    def fail(self, status: Status, message: str) -> None:
        text = quote(message[:500], safe=" ")
        self.finish(encode(("grpc-status", str(status.value)), ("grpc-message", text)))

    def fault(self, error: Exception) -> None:
        """Ends the call after an error of ours, whose message could quote a prompt."""
        log_fault(error)
        self.fail(Status.INTERNAL, "the picker failed")

    # The stream's `Receiver`.

    def stream_opened(self) -> None:
        pass

    def data_received(self, data: bytes, start: int, end: int) -> bool:
        if self._partial_prefix:
            data, self._partial_prefix = self._partial_prefix + data[start:end], b""
            start, end = 0, len(data)
        while start < end and not self._is_finished:
            if not self._missing_bytes:
                if end - start < PREFIX.size:
                    self._partial_prefix = data[start:end]
                    break
                if not self._begin_message(*PREFIX.unpack_from(data, start)):
                    break
                start += PREFIX.size
            if (stop := start + self._missing_bytes) > end:
                self._missing_bytes = stop - end
                self._pieces.append(data[start:end])
                self._stream.hold(end - start + PIECE_OVERHEAD_BYTES)
                if stop - start > _LARGE_MESSAGE_BYTES:
                    self._large_message_arriving()
                break
            message, start, self._missing_bytes = data[start:stop], stop, 0
            self.message_received(self._joined(message) if self._pieces else message)
        return False

    def input_ended(self) -> None:
        if self._missing_bytes or self._partial_prefix:
            self.fail(Status.INTERNAL, "the last message was cut short")
        elif not self._is_finished:
            self.messages_ended()

    def output_drained(self) -> None:
        pass

    def stream_closed(self) -> None:
        self._is_finished = True
        self._pieces.clear()

    def _begin_message(self, compressed: int, length: int) -> bool:
        """Whether we take a message with this prefix."""
        if compressed:
            self.fail(Status.UNIMPLEMENTED, "messages must not be compressed")
        elif length > self._max_message_bytes:
            limit = f"a message is over the limit of {self._max_message_bytes} bytes"
            self.fail(Status.RESOURCE_EXHAUSTED, limit)
        else:
            self._missing_bytes = length
        return not self._is_finished

    def _large_message_arriving(self) -> None:
        """Called for each piece of a message, while much of it is still to come."""

    def _joined(self, last_piece: bytes) -> bytes:
        """The whole message. Its earlier pieces stop counting as held."""
        pieces, self._pieces = self._pieces, []
        message = b"".join([*pieces, last_piece])
        held_bytes = len(message) - len(last_piece) + len(pieces) * PIECE_OVERHEAD_BYTES
        self._stream.hold(-held_bytes)
        return message


class UnknownCall(Call):
    def stream_opened(self) -> None:
        self.fail(Status.UNIMPLEMENTED, "no such method")


class PlainRequest(UnknownCall):
    """Not gRPC at all, so a status of 200 would pass for success."""

    _response_headers = encode((":status", "415"))
