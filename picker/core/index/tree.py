"""The radix tree of block keys: one for the whole pool, which says who holds which blocks.

A node is up to 256 consecutive blocks, so a set of its blocks is a bitmap. Each pod's blocks have a
holder number, so a set of pods is a bit mask. A node maps bitmaps to masks, and pods that hold the
same blocks cost a look-up no more than one does. Here pods 1 and 2 hold the prompt `a b c d`, and
pod 3 holds `a b x y`:

    root -- [a b c d]   holders: a b c d -> {1, 2},  a b -> {3}
                `-- [x y]   fork: 2,  holders: x y -> {3}

Invariants:

- A node is never split, and its keys only grow. A child forks off after any of its parent's blocks.
  So the pair of a node and a block number stays valid for as long as the node lives.
- A key stands for its whole prefix, so a child is filed under its parent and its first key alone.
- A holder is in at most one of a node's masks, and no mask or bitmap in `holders` is empty.
- A node lives while `refs` is above zero. Each child counts, so a path has no gaps.
- Nodes are too many for the garbage collector to walk, so they are hidden from it and must form no
  cycle. That is why a node names its parent and does not point to it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, islice
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from picker.core.index.bitmaps import CPU, MAIN, NODE_BLOCKS, STORAGE, match_length
from picker.core.index.keys import KEY_BYTES

FEW_BITMAPS = 4

_NODE_OVERHEAD_BYTES = 520
_SHARDS = 61  # One large dict would stop the loop whenever it grew.
_DEFERRED_STEPS = 256


class Node(Struct, gc=False, eq=False):
    """Consecutive blocks of one prompt, and which pods hold which of them."""

    number: int  # Never reused.
    edge: int  # What it is filed under: its parent's number and its own first key.
    parent: int  # The parent's edge.
    fork: int  # How many of the parent's blocks come before it.
    keys: bytes  # Only ever grows.
    holders: dict[int, int]  # A bitmap of its blocks -> the mask of those that hold just these.
    refs: int = 0  # Its children, and whatever else refers to it.
    # Kept by look-ups where `holders` is long: each holder's match length, a row for each tier.
    match_lengths: NDArray[np.uint16] | None = None

    def set_blocks(self, holder: int, old: int, new: int) -> None:
        """Records that a holder now has the bitmap `new` of this node's blocks, and not `old`."""
        holders, mask = self.holders, 1 << holder
        if old:
            if others := holders[old] ^ mask:
                holders[old] = others
            else:
                del holders[old]
        if new:
            holders[new] = holders.get(new, 0) | mask
        if self.match_lengths is not None:
            if len(holders) < FEW_BITMAPS or holder >= self.match_lengths.shape[1]:
                self.match_lengths = None
            else:
                for tiers in (MAIN, CPU, STORAGE):
                    self.match_lengths[tiers, holder] = match_length(new, tiers)


Position: TypeAlias = tuple[Node, int]  # The point after so many of a node's blocks.
Span: TypeAlias = tuple[Node, int, int]  # A node, its first block in question, and how many.


def slice_spans(spans: Sequence[Span], first: int, end: int) -> list[Span]:
    """The blocks from `first` up to `end`, counting along the spans."""
    part = []
    for span in spans if first < end else ():
        node, start, blocks = span
        if first <= 0 and blocks <= end:
            part.append(span)
        elif first < blocks and end > 0:
            skipped = max(0, first)
            part.append((node, start + skipped, min(blocks, end) - skipped))
        first -= blocks
        end -= blocks
    return part


def _shared_blocks(ours: bytes, keys: bytes, at: int) -> int:
    if keys.startswith(ours, at):
        return len(ours) // KEY_BYTES
    theirs = keys[at : at + len(ours)]
    if ours.startswith(theirs):
        return len(theirs) // KEY_BYTES
    differences = int.from_bytes(ours, "little") ^ int.from_bytes(theirs, "little")
    return ((differences & -differences).bit_length() - 1) // 64


class RadixTree:
    """The nodes, the holder numbers in use, and upkeep that is spread over many calls."""

    def __init__(self) -> None:
        self._root = Node(1, 0, 0, 0, b"", {}, refs=1)
        self._shards: list[dict[int, Node]] = [{} for _ in range(_SHARDS)]
        self._shards[0][0] = self._root
        self._numbers = count(2)
        self._free_holders: list[int] = []
        self._deferred: deque[Iterator[None]] = deque()
        self._blocks = 0
        self._nodes = 0
        self.start: Position = (self._root, NODE_BLOCKS)
        self.holder_count = 1  # Holder 0 holds nothing, and stands for a slot with no pod.

    def __len__(self) -> int:
        """Blocks with a key here, which includes those that share a node with a held one."""
        return self._blocks

    @property
    def size_bytes(self) -> int:
        return self._blocks * KEY_BYTES + self._nodes * _NODE_OVERHEAD_BYTES

    @property
    def has_deferred_work(self) -> bool:
        return bool(self._deferred)

    def parent_of(self, node: Node) -> Node:
        return self._shards[node.parent % _SHARDS][node.parent]

    def find(self, keys: bytes) -> list[Span]:
        """The path to the end of the longest prefix of these keys that is in the tree."""
        path = []
        node, at = self._root, 0
        while at < len(keys):
            edge = node.number << 64 | int.from_bytes(keys[at : at + KEY_BYTES])
            child = self._shards[edge % _SHARDS].get(edge)
            if child is None:
                break
            node = child
            blocks = _shared_blocks(node.keys, keys, at)
            path.append((node, 0, blocks))
            at += blocks * KEY_BYTES
        return path

    def insert(self, position: Position, keys: bytes) -> list[Span]:
        """Adds keys after a position, and returns their spans. The last node needs a reference."""
        spans = []
        node, start = position
        at = 0
        while True:
            ours = node.keys[start * KEY_BYTES :]
            blocks = _shared_blocks(ours, keys, at) if ours else 0
            at += blocks * KEY_BYTES
            if blocks * KEY_BYTES == len(ours) and (room := NODE_BLOCKS - start - blocks):
                added = keys[at : at + room * KEY_BYTES]
                node.keys += added
                at += len(added)
                blocks += len(added) // KEY_BYTES
                self._blocks += len(added) // KEY_BYTES
            if blocks:
                spans.append((node, start, blocks))
            if at == len(keys):
                return spans
            node, start = self._child(node, start + blocks, keys[at : at + KEY_BYTES]), 0

    def append(self, node: Node, key: bytes) -> None:
        """Adds one key to a node, which must have room."""
        node.keys += key
        self._blocks += 1

    def release(self, node: Node) -> None:
        """Drops one reference. A node is deleted with its last."""
        node.refs -= 1
        while not node.refs:
            del self._shards[node.edge % _SHARDS][node.edge]
            self._blocks -= len(node.keys) // KEY_BYTES
            self._nodes -= 1
            node = self.parent_of(node)
            node.refs -= 1

    def add_holder(self) -> int:
        if self._free_holders:
            return heappop(self._free_holders)
        self.holder_count += 1
        return self.holder_count - 1

    def remove_holder(self, holder: int) -> None:
        heappush(self._free_holders, holder)

    def defer(self, work: Iterator[None]) -> None:
        """Starts work that may be too long for one call. `do_deferred_work` continues it."""
        self._deferred.append(work)
        self.do_deferred_work()

    def do_deferred_work(self) -> None:
        steps = _DEFERRED_STEPS
        while self._deferred and steps:
            steps -= len(list(islice(self._deferred[0], steps)))
            if steps:
                self._deferred.popleft()

    def _child(self, parent: Node, fork: int, key: bytes) -> Node:
        edge = parent.number << 64 | int.from_bytes(key)
        shard = self._shards[edge % _SHARDS]
        node = shard.get(edge)
        if node is None:
            node = shard[edge] = Node(next(self._numbers), edge, parent.edge, fork, b"", {})
            parent.refs += 1
            self._nodes += 1
        return node
