"""vLLM's KV-event payloads, in every release's encoding, as observations."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, Raw, Struct
from msgspec.msgpack import Decoder

from picker.core._observations import (
    BlocksRemoved,
    CacheCleared,
    EventsLost,
    Handle,
    Observation,
    TokensStored,
)

# The main cache is called GPU on every kind of device.
_MAIN_MEDIA = ("GPU", None)
_FULL_ATTENTION = ("full_attention", "mla_attention", "sink_full_attention", None)
_UNREADABLE = (DecodeError, UnicodeDecodeError, RecursionError, OverflowError, TypeError)


class Batch(Struct, array_like=True, gc=False):
    time: float
    events: Sequence[object]
    rank: int | None = None


# Field order is the array encoding's.
class _Stored(Struct, tag="BlockStored", gc=False):
    block_hashes: list[int | bytes]
    parent_block_hash: int | bytes | None = None
    token_ids: list[int] | None = None
    block_size: int | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class _Removed(Struct, tag="BlockRemoved", gc=False):
    block_hashes: list[int | bytes]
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


class _MapBatch(Batch):
    """The usual case. Evictions come as one event a block, too many to decode one by one."""

    events: list[_Stored | _Removed | _Cleared]


class _RawBatch(Batch):
    """Any other: events are decoded one by one, so that an unknown type spoils nothing else."""

    events: list[Raw]


_KNOWN_TYPES = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
_ARRAY_MARKERS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])

_BATCH_DECODERS = (Decoder(_MapBatch), Decoder(_RawBatch))
_decode_map = Decoder(_Stored | _Removed | _Cleared).decode
_decode_array = Decoder(_StoredArray | _RemovedArray | _ClearedArray).decode
_decode_untyped = Decoder().decode


def read_batch(payload: bytes) -> Batch | None:
    for decoder in _BATCH_DECODERS:
        with suppress(*_UNREADABLE):
            return decoder.decode(payload)
    return None


def _decode_event(raw: Raw) -> object:
    """None for a type that we do not know."""
    try:
        return (_decode_array if memoryview(raw)[0] in _ARRAY_MARKERS else _decode_map)(raw)
    except DecodeError:
        match _decode_untyped(raw):
            case {"type": str(name)} | [str(name), *_] if name not in _KNOWN_TYPES:
                return None
        raise


class EventReader:
    """Turns one engine's batches into observations about its main cache."""

    def __init__(self, pod: str) -> None:
        self._pod = pod
        # A hybrid model announces each block once per group, and removals do not say what kind
        # of group theirs is. So we follow one: the first that stores whole prefixes.
        self._group: int | None = None

    def read(self, batch: Batch | None) -> list[Observation]:
        """Ends with `EventsLost` if any part was unreadable."""
        if batch is None:
            return [EventsLost(self._pod)]
        observations: list[Observation] = []
        removed: list[Handle] = []  # The handles of the last observation, if it is a removal.
        damaged = False
        for item in batch.events:
            try:
                event = _decode_event(item) if isinstance(item, Raw) else item
                if isinstance(event, _Removed):
                    if event.block_hashes and self._is_followed(event):
                        if not removed:
                            observations.append(BlocksRemoved(self._pod, removed))
                        removed += event.block_hashes
                elif isinstance(event, _Stored):
                    if stored := self._read_stored(event):
                        observations.append(stored)
                        removed = []
                elif isinstance(event, _Cleared):
                    observations.append(CacheCleared(self._pod))
                    removed = []
            except _UNREADABLE:
                damaged = True
        if damaged:
            observations.append(EventsLost(self._pod))
        return observations

    def _is_followed(self, event: _Stored | _Removed) -> bool:
        in_group = self._group is None or event.group_idx in (None, self._group)
        return in_group and event.medium in _MAIN_MEDIA

    def _read_stored(self, event: _Stored) -> TokensStored | None:
        if event.kv_cache_spec_kind not in _FULL_ATTENTION or not self._is_followed(event):
            return None
        handles, token_ids, block_size = event.block_hashes, event.token_ids, event.block_size
        if not token_ids or not block_size or len(token_ids) != len(handles) * block_size:
            return None  # Which tokens belong to which block cannot be told.
        if self._group is None:
            self._group = event.group_idx
        if event.lora_id and not event.lora_name:
            return None  # An adapter known only by a number must not pass for the base model.
        salt, text_blocks = _read_extra_keys(event)
        if text_blocks < len(handles):
            handles, token_ids = handles[:text_blocks], token_ids[: text_blocks * block_size]
        if not handles:
            return None
        tokens = array("I", token_ids).tobytes()
        parent = event.parent_block_hash
        return TokensStored(self._pod, handles, parent, tokens, block_size, event.lora_name, salt)


def _read_extra_keys(event: _Stored) -> tuple[str | None, int]:
    """The salt, and how many leading blocks their tokens fully describe.

    All images share the same placeholder tokens, so keys made from those would match any image.
    """
    salt = None
    adapter_keys = 1 if event.lora_name else 0
    for index, keys in enumerate(event.extra_keys or ()):
        if keys is None or len(keys) <= adapter_keys:
            continue
        starts_prompt = index == 0 and event.parent_block_hash is None
        if not (starts_prompt and len(keys) == adapter_keys + 1 and isinstance(keys[-1], str)):
            return salt, index
        salt = keys[-1]
    return salt, len(event.block_hashes)
