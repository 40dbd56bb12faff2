"""ZMTP 3.0, the protocol of ZeroMQ, as far as a subscriber and a replay client need it. No I/O.

Each side sends a greeting and a READY command, and then messages. A message is a run of frames,
each of which is a byte of flags, a size and a body. See https://rfc.zeromq.org/spec/23/.

libzmq reads on a thread of its own, which wakes for every message. With a plain socket, messages
wait in the kernel at no cost, and one system call reads them all.
"""

from typing import Literal, TypeAlias

from picker.engines.engine import Frames

MAX_FRAME_BYTES = 16 << 20  # A larger one ends the connection, and its batch is missed.
_MAX_LEADING_FRAME_BYTES = 64 << 10  # Only a message's last frame is a batch.
MAX_FRAMES = 8  # In a message. No engine sends over four.
SUBSCRIBE_TO_ALL = [b"\x01"]

_MORE, _LONG, _COMMAND = 1, 2, 4
# A signature, the version, and the security mechanism, which is none.
_GREETING = (b"\xff" + bytes(8) + b"\x7f" + b"\x03\x00" + b"NULL").ljust(64, b"\0")
_READY, _PING, _PONG = b"\x05READY", b"\x04PING", b"\x04PONG"
_PING_CONTEXT = slice(7, 23)  # After the name and a time to live. A pong repeats it.

SocketType: TypeAlias = Literal[b"SUB", b"DEALER"]


def opening(kind: SocketType) -> bytes:
    """Our half of the handshake."""
    return _GREETING + _frame(_COMMAND, _READY + b"\x0bSocket-Type" + len(kind).to_bytes(4) + kind)


def encode(frames: Frames) -> bytes:
    return b"".join(_frame(_MORE, each) for each in frames[:-1]) + _frame(0, frames[-1])


def _frame(flags: int, body: bytes) -> bytes:
    """A short frame, whose size is one byte. All that we send is under 256 bytes."""
    return bytes([flags, len(body)]) + body


class Decoder:
    """Turns a peer's bytes into messages, however they are cut."""

    def __init__(self) -> None:
        self.is_ready = False  # The peer's half of the handshake has come.
        self.is_broken = False  # The peer broke the protocol or a bound. Feed it nothing more.
        self.reply = b""  # What the peer is owed. The caller sends it, and empties this.
        self.missing_bytes = len(_GREETING)  # The least that could complete `_part`.
        self._was_greeted = False
        self._part = bytearray()  # The start of a frame, or of the greeting.
        self._frames: Frames = []  # The start of a message.

    @property
    def is_mid_message(self) -> bool:
        return bool(self._part or self._frames)

    def feed(self, data: bytes) -> list[Frames]:
        """The messages that these bytes complete."""
        if len(data) < self.missing_bytes:
            self._part += data
            self.missing_bytes -= len(data)
            return []
        if self._part:
            data = b"".join((self._part, data))
        if not self._was_greeted:
            self._was_greeted, self.is_broken = True, not _is_greeting(data)
            data = b"" if self.is_broken else data[len(_GREETING) :]
        messages, frames, at, length = [], self._frames, 0, len(data)
        while (end := at + 2) <= length:
            flags, start, size = data[at], end, data[at + 1]
            if flags & _LONG:
                start = at + 9
                size = int.from_bytes(data[at + 1 : start])  # Too low until all 8 bytes have come.
                if size > (_MAX_LEADING_FRAME_BYTES if flags & _MORE else MAX_FRAME_BYTES):
                    self.is_broken = True
                    break
            if len(frames) == MAX_FRAMES:
                self.is_broken = True
                break
            if (end := start + size) > length:
                break
            at = end
            if flags & _COMMAND:
                self._obey(data[start:end])
                continue
            frames.append(data[start:end])
            if not flags & _MORE:
                messages.append(frames)
                frames = []
        self._part[:], self._frames, self.missing_bytes = data[at:], frames, end - length
        return messages

    def _obey(self, command: bytes) -> None:
        if not self.is_ready:
            self.is_ready = command.startswith(_READY)
            self.is_broken |= not self.is_ready
        elif command.startswith(_PING):
            self.reply = _frame(_COMMAND, _PONG + command[_PING_CONTEXT])


def _is_greeting(data: bytes) -> bool:
    """Whether it opens ZMTP 3 or later, unencrypted. A later version falls back to ours."""
    has_signature = data[0] == _GREETING[0] and data[9] == _GREETING[9]
    return has_signature and data[10] >= _GREETING[10] and data[12:32] == _GREETING[12:32]
