"""vLLM's KV events, in every release's encoding: their framing, their payloads and their replay.

A message is three frames: a topic, an 8-byte sequence number and a msgpack payload. The payload
is a batch, `[time, events, dp_rank]`, whose events are maps, or arrays in older releases.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Annotated, Literal

from msgspec import DecodeError, Meta, Raw, Struct
from msgspec.msgpack import Decoder, decode

from picker.core import (
    MAX_GROUPS,
    MAX_KEYED_TOKENS,
    BlocksOffloaded,
    BlocksRemoved,
    CacheCleared,
    CacheIsHybrid,
    EngineHash,
    EventsLost,
    Fact,
    Tier,
    TokensStored,
    WindowStored,
)
from picker.engines.engine import MAX_RANKS, Frames

# A few bytes can decode to a large object, so the size of a frame is not bound enough.
MAX_EVENTS = 1 << 18  # In a batch; also the blocks in an event.
MAX_BLOCK_SIZE = 1 << 16
_MAX_EXTRA_KEY_BYTES = 1 << 22  # In one event.
_MAX_DAMAGED_EVENTS = 64  # In a batch. The rest of it is then not read.
_MAX_EVENTS_SURVEYED = 1 << 14  # For the main group, until one with full attention is seen.
_MAX_SEQUENCE_NUMBER = 1 << 63
_END_OF_REPLAY = b"\xff" * 8

_TIERS: dict[str | None, Tier | Literal["unknown"] | None] = {
    None: None,
    "GPU": None,  # The main cache is called so on every kind of device.
    "CPU": "cpu",
    "STORAGE": "storage",
}
_FULL_ATTENTION = ("full_attention", "mla_attention", "sink_full_attention", None)
_SLIDING_WINDOW = ("sliding_window", "sliding_window_mla")
_UNREADABLE = (
    DecodeError,
    UnicodeDecodeError,
    RecursionError,
    OverflowError,
    TypeError,
    struct.error,
)
_NO_KEYS = Raw(b"\xc0")
_ONE_PLAIN_BLOCK = Raw(b"\x91\xc0")  # The extra keys of nearly every event: [None].

_FEW_ENOUGH = Meta(max_length=MAX_EVENTS)
_Hashes = Annotated[list[int | bytes], _FEW_ENOUGH]


class _Batch(Struct, array_like=True, gc=False):
    time: float
    events: Sequence[object]
    rank: int | None = None


# Field order is the array encoding's.
class _Stored(Struct, tag="BlockStored", gc=False):
    block_hashes: _Hashes
    parent_block_hash: int | bytes | None = None
    token_ids: Annotated[tuple[int, ...], Meta(max_length=MAX_KEYED_TOKENS)] | None = None
    block_size: int | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: Raw = _NO_KEYS
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None


class _Removed(Struct, tag="BlockRemoved", gc=False):
    block_hashes: _Hashes
    medium: str | None = None
    group_idx: int | None = None


class _Cleared(Struct, tag="AllBlocksCleared", gc=False):
    pass


class _StoredArray(_Stored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(_Removed, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(_Cleared, tag="AllBlocksCleared", array_like=True):
    pass


class _MapBatch(_Batch):
    """The usual batch, of maps. It is decoded in one go, as each evicted block is an event."""

    events: Annotated[list[_Stored | _Removed | _Cleared], _FEW_ENOUGH]


class _ArrayBatch(_Batch):
    events: Annotated[list[_StoredArray | _RemovedArray | _ClearedArray], _FEW_ENOUGH]


class _RawBatch(_Batch):
    """Any other batch. Its events are decoded singly, so an unknown type spoils nothing else."""

    events: Annotated[list[Raw], _FEW_ENOUGH]


class _Envelope(Struct, array_like=True, gc=False):
    """A batch with its events left undecoded."""

    time: float
    events: Raw
    rank: int | None = None


class _BlockKeys(Struct, array_like=True, gc=False):
    """A block's extra keys, undecoded since they can nest. An adapter and a salt take two."""

    first: Raw = Raw()
    second: Raw = Raw()
    third: Raw = Raw()


class _Typed(Struct):
    type: str


class _TypedArray(_Typed, array_like=True):
    pass


_KNOWN_TYPES = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
_ARRAY_MARKERS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_TEXT_MARKERS = frozenset([*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB])

_BATCH_DECODERS = (Decoder(_MapBatch), Decoder(_ArrayBatch), Decoder(_RawBatch))
_decode_envelope = Decoder(_Envelope).decode
_decode_map = Decoder(_Stored | _Removed | _Cleared).decode
_decode_array = Decoder(_StoredArray | _RemovedArray | _ClearedArray).decode
_decode_extra_keys = Decoder(Annotated[list[_BlockKeys | None], _FEW_ENOUGH] | None).decode


def dp_rank_of(frames: Frames) -> int | None:
    """The rank that sent a message, or None if it is unreadable."""
    try:
        dp_rank = _decode_envelope(frames[-1]).rank or 0
    except _UNREADABLE:
        return None
    return dp_rank if 0 <= dp_rank < MAX_RANKS else None


class EventReader:
    """The decoder that turns one rank's messages into observations about its cache.

    A hybrid model announces each block once for each group of layers, and removals do not say what
    kind of group theirs is. The main group is the first with full attention, or failing that the
    longest sliding window.
    """

    def __init__(self, pod: str) -> None:
        self.first_batch_time: float | None = None
        self._pod = pod
        self._main_group: int | None = None
        self._has_full_group = False
        self._other_groups: set[int] = set()

    def unframe(self, frames: Frames) -> tuple[int, bytes] | None:
        if len(frames) != 3 or len(frames[1]) != 8:
            return None
        number = int.from_bytes(frames[1])
        return (number, frames[2]) if number < _MAX_SEQUENCE_NUMBER else None

    def replay_request(self, first: int) -> Frames:
        return [b"", first.to_bytes(8)]

    def unframe_replayed(self, frames: Frames) -> tuple[int | None, bytes] | None:
        # Newer releases put the topic first; the last two frames are the same in all.
        if len(frames) < 2 or len(frames[-2]) != 8:
            return None
        return None if frames[-2] == _END_OF_REPLAY else int.from_bytes(frames[-2]), frames[-1]

    def read(self, payload: bytes) -> list[Fact]:
        """A batch's events. They end with `EventsLost` if any part was unreadable."""
        if (batch := _decode_batch(payload)) is None:
            return [EventsLost(self._pod)]
        if self.first_batch_time is None:
            self.first_batch_time = batch.time
        if not self._has_full_group:
            self._find_main_group(batch)
        observations: list[Fact] = []
        # Other groups' blocks are placed by the main group's, whose event may come after theirs.
        of_others: list[Fact] = []
        hybrid: CacheIsHybrid | None = None
        start = 0  # Of the observations since the cache was last cleared.
        removed: list[EngineHash] = []  # The hashes of the last observation, if it is a removal.
        medium, group = None, None  # Where those left.
        damaged = 0
        for item in batch.events:
            try:
                event = _decode_event(item) if type(item) is Raw else item
                if isinstance(event, _Removed):
                    if removed and event.medium == medium and event.group_idx == group:
                        removed += event.block_hashes
                        continue
                    removed, medium, group = [*event.block_hashes], event.medium, event.group_idx
                    if removal := removed and self._read_removed(event, removed):
                        (of_others if removal.tier == "window" else observations).append(removal)
                elif isinstance(event, _Stored):
                    removed = []
                    if (tier := _tier(event.medium)) == "unknown":
                        continue
                    if self._is_main(event, tier):
                        if isinstance(stored := self._read_stored(event, tier), BlocksOffloaded):
                            _append_offloaded(observations, stored)
                        elif stored:
                            observations.append(stored)
                    elif not tier:
                        window = self._read_other_group(event)
                        if window and window.hashes:
                            of_others.append(window)
                        if not (hybrid and hybrid.has_unknown_group):
                            hybrid = CacheIsHybrid(self._pod, has_unknown_group=window is None)
                elif isinstance(event, _Cleared):
                    if observations[-1:] != [cleared := CacheCleared(self._pod)]:
                        observations.append(cleared)
                    of_others, hybrid, start, removed = [], None, len(observations), []
            except _UNREADABLE:
                damaged += 1
                if damaged == _MAX_DAMAGED_EVENTS:
                    break
        if hybrid:
            observations.insert(start, hybrid)  # It tells a tail from a change of block size.
        observations += of_others
        if damaged:
            observations.append(EventsLost(self._pod))
        return observations

    def _find_main_group(self, batch: _Batch) -> None:
        windows: dict[int | None, int] = {}
        for item in islice(batch.events, _MAX_EVENTS_SURVEYED):
            with suppress(*_UNREADABLE):
                event = _decode_event(item) if type(item) is Raw else item
                if not isinstance(event, _Stored) or _tier(event.medium):
                    continue
                if event.kv_cache_spec_kind in _FULL_ATTENTION:
                    self._follow(event.group_idx, is_full=True)
                    return
                if event.kv_cache_spec_kind in _SLIDING_WINDOW:
                    windows[event.group_idx] = _window_tokens(event) or 0
        if windows and self._main_group is None:
            self._follow(max(windows, key=windows.__getitem__), is_full=False)

    def _follow(self, group: int | None, *, is_full: bool) -> None:
        self._main_group, self._has_full_group = group, is_full

    def _is_main(self, event: _Stored, tier: Tier | None) -> bool:
        group, kind = event.group_idx, event.kv_cache_spec_kind
        if kind not in _FULL_ATTENTION:
            is_followed = not self._has_full_group and group == self._main_group
            return is_followed and not tier and kind in _SLIDING_WINDOW
        if not (self._has_full_group or tier):
            self._follow(group, is_full=True)
        if self._main_group is None:
            return group not in self._other_groups
        return group is None or group == self._main_group

    def _read_removed(self, event: _Removed, hashes: list[EngineHash]) -> BlocksRemoved | None:
        tier, group = _tier(event.medium), event.group_idx
        if tier == "unknown":
            return None
        if group is None or group == self._main_group:
            return BlocksRemoved(self._pod, hashes, tier)
        if self._main_group is not None or group in self._other_groups:
            return None if tier else BlocksRemoved(self._pod, hashes, "window", group)
        # Nothing has been stored since we began, but an index taken from a peer knows the groups.
        return BlocksRemoved(self._pod, hashes, tier, None if tier else group)

    def _read_other_group(self, event: _Stored) -> WindowStored | None:
        """None for a group that we cannot follow."""
        group, size, tokens = event.group_idx, event.block_size or 0, _window_tokens(event)
        if group is None or not 0 <= group < MAX_GROUPS:
            return None
        self._other_groups.add(group)
        if not (tokens and 0 < size <= MAX_BLOCK_SIZE):
            return None
        return WindowStored(self._pod, event.block_hashes, size, tokens, group)

    def _read_stored(self, event: _Stored, tier: Tier | None) -> Fact | None:
        hashes, token_ids, size = event.block_hashes, event.token_ids or (), event.block_size or 0
        if not hashes:
            return None
        window = None if self._has_full_group else _window_tokens(event)
        blocks = len(token_ids) // size if window and size > 0 else len(hashes)
        is_whole = token_ids and len(token_ids) == blocks * size and blocks >= len(hashes)
        if not is_whole or size > MAX_BLOCK_SIZE:
            # Which tokens belong to which block cannot be told.
            return BlocksOffloaded(self._pod, [*hashes], tier) if tier else None
        if event.lora_id and not event.lora_name:
            return None  # An adapter known only by a number must not pass for the base model.
        salt, text_blocks = _read_extra_keys(event)
        if text_blocks < len(hashes):
            blocks -= len(hashes) - text_blocks
            hashes, token_ids = hashes[:text_blocks], token_ids[: blocks * size]
        if not hashes:
            return None
        tokens = _token_format(len(token_ids)).pack(*token_ids)
        parent, adapter = event.parent_block_hash, event.lora_name
        return TokensStored(self._pod, hashes, parent, tokens, size, adapter, salt, tier, window)


@lru_cache(maxsize=16)
def _token_format(tokens: int) -> struct.Struct:
    return struct.Struct(f"{tokens}I")


def _tier(medium: str | None) -> Tier | Literal["unknown"] | None:
    """Connectors differ in letter case."""
    return _TIERS.get(medium and medium.upper(), "unknown")


def _window_tokens(event: _Stored) -> int | None:
    """How many tokens before a hit's end this group needs, if it is of a kind that we know."""
    if event.kv_cache_spec_kind == "mamba":
        return 1
    tokens = event.kv_cache_spec_sliding_window or 0
    is_window = event.kv_cache_spec_kind in _SLIDING_WINDOW and 0 < tokens <= MAX_KEYED_TOKENS
    return tokens if is_window else None


def _decode_batch(payload: bytes) -> _Batch | None:
    for decoder in _BATCH_DECODERS:
        try:  # `suppress` would cost as much as decoding a small batch.
            return decoder.decode(payload)
        except _UNREADABLE:
            continue
    return None


def _decode_event(raw: Raw) -> object:
    """None for a type that we do not know."""
    is_array = memoryview(raw)[0] in _ARRAY_MARKERS
    if decode(raw, type=_TypedArray if is_array else _Typed).type not in _KNOWN_TYPES:
        return None
    return (_decode_array if is_array else _decode_map)(raw)


def _append_offloaded(observations: list[Fact], stored: BlocksOffloaded) -> None:
    """Offloads come as one event a block, and are far cheaper to file together."""
    last = observations[-1] if observations else None
    if (
        isinstance(last, BlocksOffloaded)
        and isinstance(last.hashes, list)
        and last.tier == stored.tier
    ):
        last.hashes.extend(stored.hashes)
    else:
        observations.append(stored)


def _read_extra_keys(event: _Stored) -> tuple[str | None, int]:
    """The salt, and how many leading blocks their tokens fully describe.

    All images share the same placeholder tokens, so keys made from those would match any image.
    """
    if event.extra_keys == _ONE_PLAIN_BLOCK:
        return None, len(event.block_hashes)
    if len(event.extra_keys) > _MAX_EXTRA_KEY_BYTES:
        raise DecodeError("too many extra keys")
    salt = None
    extra_keys = _decode_extra_keys(event.extra_keys) or ()
    for index, keys in enumerate(extra_keys[: len(event.block_hashes)] if any(extra_keys) else ()):
        if keys is None:
            continue
        key, more = (keys.second, keys.third) if event.lora_name else (keys.first, keys.second)
        if not key:
            continue
        starts_prompt = index == 0 and event.parent_block_hash is None
        if not starts_prompt or more or memoryview(key)[0] not in _TEXT_MARKERS:
            return salt, index
        salt = decode(key, type=str)
    return salt, len(event.block_hashes)
