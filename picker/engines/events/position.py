"""How far a pod's events have been applied, for a replica that is handed our index."""

from typing import Annotated

import msgspec

from picker.engines.vllm import MAX_RANKS

RECENT_BATCHES = 256

_Engine = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class StreamPosition(msgspec.Struct, frozen=True):
    next: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    digests: Annotated[list[_Count], msgspec.Meta(max_length=RECENT_BATCHES)]  # Of those before.


class Position(msgspec.Struct, frozen=True):
    identity: str | None
    process_start_time: float | None
    streams: dict[_Engine, StreamPosition]


def read_position(packed: bytes) -> Position | None:
    try:
        return msgspec.msgpack.decode(packed, type=Position)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
