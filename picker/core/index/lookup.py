"""Every pod's cache, and the one look-up that asks them all."""

from dataclasses import dataclass, field
from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

from picker.core.facts import Tier
from picker.core.index.keys import TEXT_BLOCK_SIZE, Prompt
from picker.core.index.packing import pack
from picker.core.index.pending import Claim
from picker.core.index.pod_cache import PodCache
from picker.core.index.prefix_index import BYTES_PER_BLOCK as BYTES_PER_BLOCK
from picker.core.index.prefix_index import Roster
from picker.core.index.reach import depths
from picker.core.index.tree import CPU, MAIN, STORAGE, Span, cut


@dataclass(slots=True)
class Lookup:
    """What each pod holds of one prompt, by its cache's slot."""

    prompt: Prompt
    cached_tokens: NDArray[np.int64]  # One for each slot up to the highest in use.
    # The tokens that follow those: in CPU memory, and then with storage too.
    offloaded: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None
    keys: dict[int, bytes] = field(default_factory=dict, repr=False)  # By block size.
    paths: dict[int, list[Span]] = field(default_factory=dict, repr=False)

    def slowest_tier(self, slot: int) -> Tier | None:
        if self.offloaded is None:
            return None
        cpu, storage = self.offloaded
        return "storage" if storage.item(slot) else "cpu" if cpu.item(slot) else None

    def reusable_tokens(self, cache: PodCache) -> int:
        """Its cached tokens, less those that its sliding-window group rules out."""
        tokens = self.cached_tokens.item(cache.slot)
        if not (tokens and cache.window and self.prompt.exact):
            return tokens
        size = cache.block_size
        marked = cache.holdings.in_window(self.paths[size])
        return size * cache.window.reusable(marked, tokens // size)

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
        known = {size: self.index.find(keys[size]) for size in groups}
        paths = [(size, known[size], lanes) for size, lanes in groups.items()]
        found = Lookup(prompt, self._reach(prompt, paths, MAIN), keys=keys, paths=known)
        if prompt.exact and roster.offloading_lanes:
            paths = [(size, path, lanes & roster.offloading_lanes) for size, path, lanes in paths]
            main = found.cached_tokens
            cpu = np.maximum(self._reach(prompt, paths, CPU), main)
            storage = np.maximum(self._reach(prompt, paths, STORAGE), main)
            found.offloaded = cpu - main, storage - cpu
        return found

    def _reach(
        self, prompt: Prompt, paths: list[tuple[int, list[Span], int]], tiers: int
    ) -> NDArray[np.int64]:
        """The tokens that each slot could reuse, drawing on the tiers up to this one."""
        by_lane = np.zeros(self.index.lanes, np.int64)
        for size, path, among in paths:
            if path and among:
                blocks = np.zeros(len(by_lane), np.int64)
                # The engine always computes the last token, so the block that holds it is no hit.
                depths(cut(path, 0, (prompt.tokens - 1) // size), among, tiers, blocks)
                by_lane += size * blocks
        return by_lane[self._roster.lane_by_slot]
