"""What replicas say to each other, and how it is framed. No I/O.

A frame is a 4-byte length, a kind and a MessagePack map. Kinds and fields that a release does not
know are skipped, so adding one needs no new `PROTOCOL`.
"""

import struct
from collections.abc import Iterator
from typing import Annotated, TypeAlias, get_args

import msgspec
from msgspec import Meta, Struct, field

PROTOCOL = 1
# Raise it when block keys, a packed prompt or the parts of a cache change their meaning.
KEY_FORMAT = 2
MAX_FRAME_BYTES = 4 << 20
MAX_TOKENS = 1 << 31
MAX_NAME_CHARACTERS = 512

_HEADER = struct.Struct("!IB")

_Tokens: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
_Name: TypeAlias = Annotated[str, Meta(max_length=MAX_NAME_CHARACTERS)]


_RESERVATION = "flight"  # Its name on the wire, which replicas of two releases share in a rollout.


class Hello(Struct, frozen=True):
    """The first frame each way, in every protocol."""

    protocol: int
    key_format: int
    instance: _Name  # Random, for the life of a process.
    age_s: float
    replica: _Name = ""  # Random, and the same for all the workers of one `picker serve`.
    workers: Annotated[int, Meta(ge=1, le=64)] = 1


class Heartbeat(Struct, frozen=True):
    pass


class Picked(Struct, frozen=True):
    reservation: int = field(name=_RESERVATION)
    pod: _Name
    streamed: bool
    prompt_tokens: _Tokens | None  # None for a request that could not be read.
    cached_tokens: _Tokens
    keys: bytes = b""  # Empty when only its load is shared.
    adapter: _Name | None = None
    split: bool = False  # Another pod prefills it.
    # Their number, the tokens of a batch's other prompts, and whether they skip the cache.
    sequences: tuple[Annotated[int, Meta(ge=1, le=1 << 16)], _Tokens, bool] = (1, 0, False)


class FirstToken(Struct, frozen=True):
    reservation: int = field(name=_RESERVATION)


class Finished(Struct, frozen=True):
    reservation: int = field(name=_RESERVATION)
    served: bool
    cached_tokens: _Tokens | None


class ResponseStored(Struct, frozen=True):
    response_id: _Name
    pod: _Name


class CacheWanted(Struct, frozen=True):
    """A request for a pod's snapshot. Like the next two, it is answered by a part or the end."""

    pod: _Name


class ResponsesWanted(Struct, frozen=True):
    pass


class NextWanted(Struct, frozen=True):
    pass


class Part(Struct, frozen=True):
    data: bytes


class StoredPart(Struct, frozen=True):
    pod_of: dict[_Name, _Name]
    gone_models: dict[_Name, _Name] = {}  # Those that no pod lists now, with their base models.


class End(Struct, frozen=True):
    given: bool
    position: bytes | None = None  # Where in the pod's events a cache was taken.


# A kind's number is its place here, so new ones go at the end.
Message: TypeAlias = (
    Hello
    | Heartbeat
    | Picked
    | FirstToken
    | Finished
    | ResponseStored
    | CacheWanted
    | ResponsesWanted
    | NextWanted
    | Part
    | StoredPart
    | End
)

_KINDS = {kind: number for number, kind in enumerate(get_args(Message))}
_DECODERS = {number: msgspec.msgpack.Decoder(kind) for kind, number in _KINDS.items()}
_encode = msgspec.msgpack.Encoder().encode


class MalformedError(Exception):
    pass


def frame(message: Message) -> bytes:
    body = _encode(message)
    return _HEADER.pack(len(body), _KINDS[type(message)]) + body


class FrameReader:
    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> None:
        self._unread += data

    def messages(self) -> Iterator[Message]:
        """The whole messages so far. Those that are not taken stay for the next call."""
        unread = self._unread
        while len(unread) >= _HEADER.size:
            length, kind = _HEADER.unpack_from(unread)
            if length > MAX_FRAME_BYTES:
                raise MalformedError(f"a frame is over {MAX_FRAME_BYTES >> 20} MiB")
            end = _HEADER.size + length
            if len(unread) < end:
                return
            body = unread[_HEADER.size : end]
            del unread[:end]
            if decoder := _DECODERS.get(kind):
                try:
                    message = decoder.decode(body)
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    raise MalformedError(f"a frame of kind {kind} cannot be read") from None
                yield message
