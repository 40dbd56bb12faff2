"""Every pod's cache, and the one look-up that asks them all."""

from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from picker.core._cache import Claim, PodCache
from picker.core._index import BlockIndex, Match
from picker.core._prompt import Prompt

BYTES_PER_BLOCK = 300  # Measured on CPython with room to spare; a test holds it.

Tier: TypeAlias = Literal["cpu", "storage"]


class Offloaded(NamedTuple):
    """Tokens that follow those in the main cache, and the slowest tier that they come from."""

    tokens: int
    tier: Tier


@dataclass(slots=True)
class Lookup:
    """What each pod holds of one prompt, by its cache's slot."""

    prompt: Prompt
    cached_tokens: NDArray[np.int64]  # One for each slot up to the highest in use.
    offloaded: dict[int, Offloaded] = field(default_factory=dict)
    matches: dict[int, Match] = field(default_factory=dict)

    def claim(self, cache: PodCache) -> Claim:
        return cache.claim(self.prompt, self.matches[cache.block_size_for(self.prompt)])


class Caches:
    def __init__(self, max_blocks: int, key_seed: int) -> None:
        self._max_blocks = max_blocks
        self._key_seed = key_seed
        self._by_slot: dict[int, PodCache] = {}
        self.index = BlockIndex()

    def add(self) -> PodCache:
        """The cache takes the lowest free slot."""
        slot = next(slot for slot in count() if slot not in self._by_slot)
        cache = self._by_slot[slot] = PodCache(self.index, slot, self._key_seed)
        self._share_out()
        return cache

    def remove(self, cache: PodCache) -> None:
        cache.abandon()
        del self._by_slot[cache.slot]
        self._share_out()

    def lookup(self, prompt: Prompt) -> Lookup:
        found = Lookup(prompt, np.zeros(max(self._by_slot, default=-1) + 1, np.int64))
        for slot, cache in self._by_slot.items():
            size = cache.block_size_for(prompt)
            if size not in found.matches:
                found.matches[size] = self.index.match(prompt.keys(size))
            tokens = cache.cached_tokens(found.matches[size], prompt.tokens, size)
            found.cached_tokens[slot] = tokens
        return found

    def _share_out(self) -> None:
        for cache in self._by_slot.values():
            cache.limit_to(self._max_blocks // len(self._by_slot))
