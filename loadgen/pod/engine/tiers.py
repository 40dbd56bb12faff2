"""Caches beside the main one: a copy in CPU memory, and a hybrid model's sliding-window group."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from loadgen.pod.engine.generation import Generation
from loadgen.pod.settings import PodSettings
from picker.analysis.sim import Job, Stored


class Offloaded(NamedTuple):
    keys: list[int]


class WindowStored(NamedTuple):
    job: Job[Generation]
    first_block: int  # both in the main cache's blocks
    end_block: int
    keys: list[int]  # only those kept, so fewer than the range spans


class Evicted(NamedTuple):
    keys: list[int]
    medium: str
    group: int


TierEvent = Offloaded | WindowStored | Evicted


class _Lru(OrderedDict[int, None]):
    def use(self, keys: list[int]) -> list[int]:
        """Make these the most recent, in order, and return those that are new."""
        new = [key for key in keys if key not in self]
        for key in keys:
            self[key] = None
            self.move_to_end(key)
        return new

    def trim(self, size: int) -> list[int]:
        return [self.popitem(last=False)[0] for _ in range(len(self) - size)]


class CpuTier:
    """Prompt blocks are copied here as they are computed, and outlive their eviction."""

    def __init__(self, settings: PodSettings) -> None:
        self._block_size = settings.block_size
        self._capacity = settings.offload_tokens // settings.block_size
        self.blocks = _Lru()

    def count_leading(self, keys: list[int]) -> int:
        return sum(1 for _ in takewhile(self.blocks.__contains__, keys))

    def store(self, event: Stored[Generation]) -> Iterator[TierEvent]:
        job, first, keys = event
        end = min(first + len(keys), job.prompt_tokens // self._block_size, self._capacity)
        if end <= first:
            return
        new = self.blocks.use(job.keys[:end][::-1])[::-1]  # tails leave first
        if gone := self.blocks.trim(self._capacity):
            yield Evicted(gone, "CPU", 0)
        if new:
            yield Offloaded(new)


class WindowGroup:
    """Keeps one window where a prompt ends, and one where it parts from an earlier prompt."""

    def __init__(self, settings: PodSettings) -> None:
        self._main_size = settings.block_size
        size = settings.window_block_size or settings.block_size
        self._span = size // settings.block_size  # a larger block has its last part's hash
        self._window_blocks = max(1, -(-(settings.sliding_window - 1) // size))
        self._capacity = (settings.cache_tokens or settings.profile.cache_tokens) // size
        self.blocks = _Lru()

    def usable(self, keys: list[int], matched: int) -> int:
        """How many of the main cache's matched blocks can be reused: a hit needs every group."""
        for end in range(matched // self._span, 0, -1):
            window = [self._key(keys, block) for block in self._window_before(end)]
            if all(key in self.blocks for key in window):
                self.blocks.use(window)
                return end * self._span
        return 0

    def store(self, event: Stored[Generation]) -> Iterator[TierEvent]:
        job, span = event.job, self._span
        first, end = event.first_block // span, (event.first_block + len(event.keys)) // span
        stops = (job.tag.shared_blocks, (job.prompt_tokens - 1) // self._main_size)
        kept = sorted({block for stop in stops for block in self._window_before(stop // span)})
        new = self.blocks.use([self._key(job.keys, b) for b in kept if first <= b < end])
        if new:
            yield WindowStored(job, first * span, end * span, new)
        yield from self.evict(len(self.blocks) - self._capacity)

    def evict(self, count: int) -> Iterator[TierEvent]:
        if gone := self.blocks.trim(max(0, len(self.blocks) - count)):
            yield Evicted(gone, "GPU", 1)

    def _window_before(self, end: int) -> range:
        return range(max(0, end - self._window_blocks), end)

    def _key(self, keys: list[int], block: int) -> int:
        return keys[(block + 1) * self._span - 1]
