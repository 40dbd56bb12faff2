"""What all pods' caches share: the tree, the memory budget, and the numbering of pods.

A pod has two numbers. Its *slot* is its place in every array of the pool, and lasts while it is a
member. Its *holder* number is its bit in the tree's masks, and is known only to the index. When a
cache is cleared, the pod takes a new holder number. So it looks empty at once, while the old
number's blocks are freed by degrees.
"""

from itertools import count
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from picker.core.index.tree import RadixTree

BYTES_PER_BLOCK = 128  # The most that a block of the budget takes; a test holds it.
_TREE_BYTES_PER_BLOCK = 56
_LEAST_TREE_BYTES = 1 << 20


class EventFeed(Protocol):
    """A source of events that lets them wait, so as to apply many at a time.

    The server has one, and the simulator has none. It owns the sockets and the clock.
    """

    def wake(self) -> None:
        """Applies the events that have waited too long for a pick to go without them.

        They change what pods hold, and can change a pod's block size, but never the pool.
        """

    def now_s(self) -> float:
        """The time, on the clock that `has_applied_until` takes."""

    def has_applied_until(self, moment_s: float) -> bool:
        """Whether the events that pods sent before this moment have all been applied."""


class PrefixIndex:
    """The tree, and what a look-up needs to know of each pod, so that it need not ask them."""

    def __init__(self, max_blocks: int, key_seed: int) -> None:
        self.key_seed = key_seed
        self.tree = RadixTree()
        self.holder_by_slot: NDArray[np.intp] = np.zeros(0, np.intp)
        self.holders_by_block_size: dict[int, int] = {}  # Masks, as are the next.
        self.offloading_holders = 0
        self.sparse_holders = self.dropping_holders = 0  # `hit_rule` explains both.
        self.distrusted_pods = 0  # Those that are routed by history, because of wrong events.
        self.pending_prompts = 0  # Those that await prefill, on all pods.
        self.feed: EventFeed | None = None  # With none, each event is applied as it happens.
        self._max_blocks = max_blocks
        self._members: dict[int, tuple[int, int | None]] = {}  # Slot -> holder and block size.

    def __len__(self) -> int:
        return len(self.tree)

    @property
    def blocks_per_pod(self) -> int:
        return self._max_blocks // max(1, len(self._members))

    @property
    def distrust_is_common(self) -> bool:
        return self.distrusted_pods >= max(2, len(self._members) / 4)

    @property
    def tree_is_full(self) -> bool:
        """Whether keys that only lead to held blocks, and are charged to no pod, take too much."""
        return self.tree.size_bytes > self._max_blocks * _TREE_BYTES_PER_BLOCK + _LEAST_TREE_BYTES

    def before_lookup(self) -> None:
        """Brings the index up to date. Call it before reading anything, as events can change it."""
        if self.feed:
            self.feed.wake()

    def lowest_free_slot(self) -> int:
        return next(slot for slot in count() if slot not in self._members)

    def register(
        self, slot: int, holder: int, block_size: int | None, *, sparse: bool, drops: bool
    ) -> None:
        """Adds or updates a pod. One with no block size caches nothing."""
        self.unregister(slot)
        self._members[slot] = holder, block_size
        if slot == len(self.holder_by_slot):
            self.holder_by_slot = np.append(self.holder_by_slot, 0)
        self.holder_by_slot[slot] = holder
        self.sparse_holders |= sparse << holder
        self.dropping_holders |= drops << holder
        if block_size:
            holders = self.holders_by_block_size.get(block_size, 0)
            self.holders_by_block_size[block_size] = holders | 1 << holder

    def unregister(self, slot: int) -> None:
        holder, block_size = self._members.pop(slot, (0, None))
        self.holder_by_slot[slot : slot + 1] = 0
        others = ~(1 << holder)
        self.offloading_holders &= others
        self.sparse_holders &= others
        self.dropping_holders &= others
        if block_size:
            self.holders_by_block_size[block_size] ^= 1 << holder
            if not self.holders_by_block_size[block_size]:
                del self.holders_by_block_size[block_size]
