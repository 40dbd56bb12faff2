"""What a look-up needs to know of every pod, kept ready so that it need not ask each."""

import numpy as np
from numpy.typing import NDArray

from picker.core.index.tree import BlockIndex

BYTES_PER_BLOCK = 128  # The most that a block of the budget takes; a test holds it.
_TREE_BYTES_PER_BLOCK = 56
_LEAST_TREE_BYTES = 1 << 20


class Roster:
    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._entries: dict[int, tuple[int, int | None]] = {}
        self.index = BlockIndex()
        self.lane_by_slot: NDArray[np.intp] = np.zeros(0, np.intp)
        self.lanes_by_block_size: dict[int, int] = {}
        self.offloading_lanes = 0

    @property
    def blocks_per_pod(self) -> int:
        return self._max_blocks // max(1, len(self._entries))

    @property
    def tree_is_full(self) -> bool:
        """The tree keeps the keys that lead to a held block, which no pod is charged for."""
        return self.index.size_bytes > self._max_blocks * _TREE_BYTES_PER_BLOCK + _LEAST_TREE_BYTES

    def enter(self, slot: int, lane: int, block_size: int | None) -> None:
        """A pod with no block size caches nothing."""
        self._strike(slot)
        self._entries[slot] = lane, block_size
        if (missing := slot + 1 - len(self.lane_by_slot)) > 0:
            self.lane_by_slot = np.append(self.lane_by_slot, np.zeros(missing, np.intp))
        self.lane_by_slot[slot] = lane
        if block_size:
            lanes = self.lanes_by_block_size.get(block_size, 0)
            self.lanes_by_block_size[block_size] = lanes | 1 << lane

    def leave(self, slot: int) -> None:
        self._strike(slot)
        self.lane_by_slot[slot] = 0
        in_use = np.flatnonzero(self.lane_by_slot)
        self.lane_by_slot = self.lane_by_slot[: in_use[-1] + 1 if len(in_use) else 0]

    def _strike(self, slot: int) -> None:
        lane, block_size = self._entries.pop(slot, (0, None))
        self.offloading_lanes &= ~(1 << lane)
        if block_size:
            self.lanes_by_block_size[block_size] ^= 1 << lane
            if not self.lanes_by_block_size[block_size]:
                del self.lanes_by_block_size[block_size]
