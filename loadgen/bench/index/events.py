"""Made-up KV events in vLLM's encoding, for caches whose blocks lie in a given way."""

from collections import deque
from random import Random
from typing import Any, NamedTuple

import numpy as np
from msgspec import Raw
from msgspec.msgpack import encode

BLOCK_SIZE = 16
STEP_BLOCKS = 512  # An engine step of 8,192 tokens sends one batch.

_SHARED_BLOCKS = 128
_FORKS_KEPT = 20_000


class Layout(NamedTuple):
    name: str
    pods: int
    piece_blocks: int  # Stored together, in one event.
    # Whether a piece forks off anywhere in an earlier one, and blocks leave in any order, among as
    # many that we never heard of. Otherwise it follows a shared prefix, and leaves tail first.
    scattered: bool = False
    share: float = 1.0  # Of the blocks asked for.


LAYOUTS = (
    Layout("long prompts", 100, 512),
    Layout("short prompts", 100, 32),
    Layout("scattered", 10, 16, scattered=True),
    Layout("single blocks", 100, 1, share=0.1),
)


class Publisher:
    """One pod's events. A piece's hashes follow from its number, so it keeps next to nothing."""

    def __init__(self, layout: Layout, seed: int) -> None:
        self._layout = layout
        self._rng = Random(seed)
        self._tokens = np.random.default_rng(seed)
        self._pieces = self._evicted = 0
        self._forks: deque[int] = deque(maxlen=_FORKS_KEPT if layout.scattered else 1)

    def shared_prefix(self) -> bytes:
        hashes = _hashes(-_SHARED_BLOCKS, 0)
        self._forks.append(hashes[-1])
        tokens = _random_tokens(np.random.default_rng(0), _SHARED_BLOCKS)
        return _batch([_stored(hashes, None, tokens)])

    def step(self, *, evicting: bool) -> bytes:
        size = self._layout.piece_blocks
        events = self._evictions() if evicting else []
        hashes = _hashes(self._pieces * size, self._pieces * size + STEP_BLOCKS)
        tokens = _random_tokens(self._tokens, STEP_BLOCKS)
        for at in range(0, STEP_BLOCKS, size):
            piece = hashes[at : at + size]
            events.append(_stored(piece, self._rng.choice(self._forks), tokens[at : at + size]))
            if self._layout.scattered:
                self._forks.append(self._rng.choice(piece))
        self._pieces += STEP_BLOCKS // size
        return _batch(events)

    def _evictions(self) -> list[dict[str, Any]]:
        if self._layout.scattered:
            stored = self._pieces * self._layout.piece_blocks
            numbers = [self._rng.randrange(2 * stored) for _ in range(2 * STEP_BLOCKS)]
            gone = _mixed(np.array(numbers))
        else:
            gone = _hashes(self._evicted, self._evicted + STEP_BLOCKS)[::-1]
            self._evicted += STEP_BLOCKS
        return [{"type": "BlockRemoved", "block_hashes": [each], "medium": "GPU"} for each in gone]


def _hashes(first: int, end: int) -> list[int]:
    return _mixed(np.arange(first, end))


def _mixed(numbers: np.ndarray) -> list[int]:
    hashes = numbers.astype(np.uint64) * np.uint64(0xBF58476D1CE4E5B9)
    mixed: list[int] = (hashes ^ hashes >> np.uint64(31)).tolist()
    return mixed


def _random_tokens(rng: np.random.Generator, blocks: int) -> np.ndarray:
    """A row for each block, of ids as MessagePack writes them."""
    ids = np.empty((blocks, BLOCK_SIZE), [("marker", "u1"), ("id", ">u4")])
    ids["marker"], ids["id"] = 0xCE, rng.integers(1 << 16, 1 << 17, ids.shape)
    return ids


def _stored(hashes: list[int], parent: int | None, tokens: np.ndarray) -> dict[str, Any]:
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": Raw(b"\xdd" + tokens.size.to_bytes(4) + tokens.tobytes()),
        "block_size": BLOCK_SIZE,
        "medium": "GPU",
        "extra_keys": [None] * len(hashes),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def _batch(events: list[dict[str, Any]]) -> bytes:
    return encode([0.0, events, 0])
