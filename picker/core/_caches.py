"""Every pod's cache, and the one look-up that asks them all."""

from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from picker.core._cache import TIERS, Claim, PodCache
from picker.core._index import Span, depths
from picker.core._keys import pack
from picker.core._observations import Tier as Tier
from picker.core._prompt import TEXT_BLOCK_SIZE, Prompt
from picker.core._roster import BYTES_PER_BLOCK as BYTES_PER_BLOCK
from picker.core._roster import Roster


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
    keys: dict[int, bytes] = field(default_factory=dict, repr=False)  # By block size.

    def claim(self, cache: PodCache) -> Claim:
        size = cache.block_size_for(self.prompt)
        return cache.claim(self.prompt, self.keys.get(size) or pack(self.prompt.keys(size)))


class Caches:
    def __init__(self, max_blocks: int, key_seed: int) -> None:
        self._key_seed = key_seed
        self._roster = Roster(max_blocks)
        self._free_slots: list[int] = []
        self._slots = 0
        self.index = self._roster.index

    def add(self) -> PodCache:
        """The cache takes the lowest free slot."""
        if not self._free_slots:
            self._free_slots.append(self._slots)
            self._slots += 1
        return PodCache(self._roster, heappop(self._free_slots), self._key_seed)

    def remove(self, cache: PodCache) -> None:
        cache.abandon()
        heappush(self._free_slots, cache.slot)

    def lookup(self, prompt: Prompt) -> Lookup:
        roster = self._roster
        self.index.tidy()
        groups = roster.lanes_by_block_size
        if not prompt.exact:
            groups = {TEXT_BLOCK_SIZE: sum(groups.values())}
        keys = {size: pack(prompt.keys(size)) for size in groups}
        paths = [(size, self.index.find(keys[size]), lanes) for size, lanes in groups.items()]
        found = Lookup(prompt, self._reach(prompt, paths, 0), keys=keys)
        if prompt.exact and roster.offloading_lanes:
            paths = [(size, path, lanes & roster.offloading_lanes) for size, path, lanes in paths]
            reached = found.cached_tokens
            for tiers, tier in enumerate(TIERS, 1):
                further = self._reach(prompt, paths, tiers)
                slots = np.flatnonzero(further > reached)
                gains = (further - found.cached_tokens)[slots].tolist()
                kinds = {tokens: Offloaded(tokens, tier) for tokens in set(gains)}
                found.offloaded.update(
                    zip(slots.tolist(), map(kinds.__getitem__, gains), strict=True)
                )
                reached = further
        return found

    def _reach(
        self, prompt: Prompt, paths: list[tuple[int, list[Span], int]], tiers: int
    ) -> NDArray[np.int64]:
        """The tokens that each slot could reuse, drawing on so many tiers."""
        width = self.index.lanes
        by_lane = np.zeros(width, np.int64)
        for size, path, among in paths:
            # The engine always computes the last token, so the block that holds it is no hit.
            most = max(0, prompt.tokens - 1) // size
            for depth, lanes in depths(path, among, tiers).items():
                if lanes & (lanes - 1):
                    mask = np.frombuffer(lanes.to_bytes(width // 8 + 1, "little"), np.uint8)
                    chosen = np.unpackbits(mask, count=width, bitorder="little").view(np.bool_)
                    by_lane[chosen] = size * min(depth, most)
                else:
                    by_lane[lanes.bit_length() - 1] = size * min(depth, most)
        return by_lane[self._roster.lane_by_slot]
