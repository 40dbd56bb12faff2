"""SGLang's KV events. Their framing and replay are vLLM's, and their payloads differ.

A block is a page of SGLang's radix cache. Its hash is a signed integer, and its salt is a field of
the event. Under EAGLE each entry of `token_ids` is a pair: a token, and the one after it.

Three things make a prediction inexact:

- Under EAGLE a page also depends on the token after it, which we ignore. So where two prompts
  diverge at the end of a page, we predict that page too.
- Events name no cache group, and an image sets the whole prompt apart. So for hybrid models and
  media, the predicted hit is an upper bound.
- An answer's tokens are announced only as it ends. A turn that is sent before that event is read
  can hit more than predicted.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Annotated

from msgspec import DecodeError, Meta, Raw, Struct
from msgspec.msgpack import Decoder

from picker.core import (
    MAX_KEYED_TOKENS,
    BlocksRemoved,
    CacheCleared,
    EventsLost,
    Fact,
    Tier,
    TokensStored,
)
from picker.engines import vllm
from picker.engines.sglang.server_info import adapter_name

MAX_EVENTS = 1 << 18  # In a batch.
_MAX_PAGE_SIZE = 1 << 16
_MAX_DAMAGED_EVENTS = 64  # In a batch. The rest of it is then not read.
_TIERS: dict[str, Tier | None] = {
    "GPU": None,  # The main cache is called so on every kind of device.
    "CPU_PINNED": "cpu",
    "DISK": "storage",
    "EXTERNAL": "storage",
}
_UNREADABLE = (DecodeError, UnicodeDecodeError, RecursionError, TypeError, struct.error)

# With pages of one token, there are as many hashes as tokens.
_FEW_ENOUGH = Meta(max_length=MAX_KEYED_TOKENS)


class _Batch(Struct, array_like=True, gc=False):
    time: float
    events: Annotated[list[Raw], Meta(max_length=MAX_EVENTS)]


class _Header(Struct, gc=False):
    """What decides whether an event is read at all."""

    type: str
    medium: str | None = None
    ownership: str | None = None  # A storage backend that publishes by rules of its own.


class _Removed(Struct, gc=False):
    block_hashes: Annotated[list[int], _FEW_ENOUGH]


class _Stored(_Removed):
    token_ids: Annotated[list[int | tuple[int, int]], _FEW_ENOUGH]
    block_size: Annotated[int, Meta(gt=0, le=_MAX_PAGE_SIZE)]
    parent_block_hash: int | None = None
    cache_salt: str | None = None
    lora_name: str | None = None


_decode_batch = Decoder(_Batch).decode
_decode_header = Decoder(_Header).decode
_decode_removed = Decoder(_Removed).decode
_decode_stored = Decoder(_Stored).decode


class EventReader(vllm.EventReader):
    """The decoder that turns one rank's messages into observations about its cache."""

    def __init__(self, pod: str, base_model: Callable[[], str]) -> None:
        super().__init__(pod)
        self._name = pod
        self._base_model = base_model

    def read(self, payload: bytes) -> list[Fact]:
        """A batch's events. They end with `EventsLost` if any part was unreadable."""
        try:
            batch = _decode_batch(payload)
        except _UNREADABLE:
            return [EventsLost(self._name)]
        if self.first_batch_time is None:
            self.first_batch_time = batch.time
        observations: list[Fact] = []
        damaged = 0
        for event in batch.events:
            try:
                if observation := self._observation(event):
                    observations.append(observation)
            except _UNREADABLE:
                if (damaged := damaged + 1) == _MAX_DAMAGED_EVENTS:
                    break
        return [*observations, EventsLost(self._name)] if damaged else observations

    def _observation(self, raw: Raw) -> Fact | None:
        header = _decode_header(raw)
        medium = (header.medium or "GPU").upper()
        if header.ownership is not None or medium not in _TIERS:
            return None
        if header.type == "BlockStored":
            return self._tokens_stored(_decode_stored(raw), _TIERS[medium])
        if header.type == "BlockRemoved":
            # It lists each evicted run from its head, and the index is quickest from the tail.
            hashes = _unsigned(_decode_removed(raw).block_hashes[::-1])
            return BlocksRemoved(self._name, hashes, _TIERS[medium]) if hashes else None
        return CacheCleared(self._name) if header.type == "AllBlocksCleared" else None

    def _tokens_stored(self, event: _Stored, tier: Tier | None) -> TokensStored | None:
        ids: Sequence[object] = event.token_ids
        if len(ids) != len(event.block_hashes) * event.block_size:
            raise DecodeError("its tokens do not fill its pages")
        if not ids:
            return None
        if isinstance(ids[0], tuple):
            ids = [pair[0] if isinstance(pair, tuple) else None for pair in ids]
        parent = event.parent_block_hash
        return TokensStored(
            self._name,
            _unsigned(event.block_hashes),
            None if parent is None else parent % 2**64,
            struct.pack(f"{len(ids)}I", *ids),
            event.block_size,
            adapter_name(self._base_model(), event.lora_name) if event.lora_name else None,
            event.cache_salt,
            tier,
        )


def _unsigned(hashes: list[int]) -> list[int]:
    return memoryview(struct.pack(f"{len(hashes)}q", *hashes)).cast("Q").tolist()
