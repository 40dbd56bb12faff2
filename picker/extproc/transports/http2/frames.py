"""HTTP/2's frames, error codes and settings (RFC 9113)."""

import struct
from collections.abc import Iterable
from enum import IntEnum

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Plain integers, since each frame is compared with them.
DATA = 0
HEADERS = 1
PRIORITY = 2
RST_STREAM = 3
SETTINGS = 4
PUSH_PROMISE = 5
PING = 6
GOAWAY = 7
WINDOW_UPDATE = 8
CONTINUATION = 9

END_STREAM = ACK = 0x01
END_HEADERS = 0x04
PADDED = 0x08
HAS_PRIORITY = 0x20

MAX_STREAM_ID = MAX_WINDOW = (1 << 31) - 1
DEFAULT_WINDOW = 65_535
FRAME_BYTES = 16_384  # The largest that every peer must take, and the largest that we do.

# The length and the type share the first word; then come the flags and the stream.
HEAD = struct.Struct(">IBI")
HEAD_BYTES = HEAD.size
SETTING = struct.Struct(">HI")


class Setting(IntEnum):
    HEADER_TABLE_SIZE = 1
    ENABLE_PUSH = 2
    MAX_CONCURRENT_STREAMS = 3
    INITIAL_WINDOW_SIZE = 4
    MAX_FRAME_SIZE = 5
    MAX_HEADER_LIST_SIZE = 6


class Code(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    INTERNAL_ERROR = 2
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class Violation(Exception):
    """The peer broke the protocol or a bound, in a way that ends the connection."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def settings(values: Iterable[tuple[Setting, int]]) -> bytes:
    return frame(SETTINGS, 0, 0, b"".join(SETTING.pack(*each) for each in values))


def read_settings(payload: bytes) -> dict[int, int]:
    if len(payload) % SETTING.size:
        raise Violation(Code.FRAME_SIZE_ERROR, "a frame of the wrong size")
    values = dict(SETTING.iter_unpack(payload))
    if values.get(Setting.INITIAL_WINDOW_SIZE, 0) > MAX_WINDOW:
        raise Violation(Code.FLOW_CONTROL_ERROR, "a window is too large")
    frame_bytes = values.get(Setting.MAX_FRAME_SIZE, FRAME_BYTES)
    if values.get(Setting.ENABLE_PUSH, 0) > 1 or not FRAME_BYTES <= frame_bytes < 1 << 24:
        raise Violation(Code.PROTOCOL_ERROR, "a setting is out of range")
    return values


def window_update(stream_id: int, increment: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream_id, increment.to_bytes(4))


def reset(stream_id: int, code: Code) -> bytes:
    return frame(RST_STREAM, 0, stream_id, code.to_bytes(4))


def goaway(last_stream_id: int, code: Code, reason: str = "") -> bytes:
    return frame(GOAWAY, 0, 0, last_stream_id.to_bytes(4) + code.to_bytes(4) + reason.encode())


def without_padding(data: bytes, start: int, end: int) -> tuple[int, int]:
    if start == end or data[start] >= end - start:
        raise Violation(Code.PROTOCOL_ERROR, "more padding than frame")
    return start + 1, end - data[start]


def require_size(payload: bytes, size: int) -> None:
    if len(payload) != size:
        raise Violation(Code.FRAME_SIZE_ERROR, "a frame of the wrong size")
