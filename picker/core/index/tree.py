"""Which pods hold which blocks: one tree of runs of keys, for the whole pool.

A run is up to 256 consecutive blocks, so a set of its blocks is a bitmap. Each pod has a lane, and
a set of pods is a bit mask. A run maps bitmaps to masks, which makes pods that hold the same
blocks cost a look-up no more than one does.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, islice
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from picker.core.index.packing import KEY_BYTES

RUN_BLOCKS = 256
# A bitmap has one field of RUN_BLOCKS bits for each place where a pod can hold a block.
MAIN, CPU, STORAGE, WINDOW = range(4)
MAIN_BITS = (1 << RUN_BLOCKS) - 1
FEW_BITMAPS = 4

_RUN_OVERHEAD_BYTES = 520
_SHARDS = 61  # One large dict would stop the loop whenever it grew.
_CHORE_STEPS = 256


# What there are many of is hidden from the collector, so it must never form a cycle.
class Run(Struct, gc=False, eq=False):
    number: int
    name: int  # Its parent's number and its first key.
    parent: int  # The parent's name.
    fork: int  # How many of the parent's blocks come before it.
    keys: bytes  # Only ever grows.
    holders: dict[int, int]
    users: int = 0  # Its children, and whatever else refers to it.
    # Where pods hold a run in many ways, a look-up reads each lane's reach here, a row a tier.
    reaches: NDArray[np.uint16] | None = None

    def move(self, lane: int, old: int, new: int) -> None:
        """Records that a lane holds other blocks of this run than it did."""
        holders, mask = self.holders, 1 << lane
        if old:
            if others := holders[old] ^ mask:
                holders[old] = others
            else:
                del holders[old]
        if new:
            holders[new] = holders.get(new, 0) | mask
        if self.reaches is not None:
            if len(holders) < FEW_BITMAPS or lane >= self.reaches.shape[1]:
                self.reaches = None
            else:
                self.reaches[:, lane] = reach(new, MAIN), reach(new, CPU), reach(new, STORAGE)


Place: TypeAlias = tuple[Run, int]  # The point after so many of a run's blocks.
Span: TypeAlias = tuple[Run, int, int]  # A run, its first block in question, and how many.


def bitmap(start: int, blocks: int) -> int:
    return ((1 << blocks) - 1) << start


def leading(bits: int) -> int:
    """How many blocks come before the first one that is missing."""
    return (bits ^ (bits + 1)).bit_length() - 1


def reach(bits: int, tiers: int) -> int:
    """How many of a run's leading blocks are held in the tiers up to this one."""
    if tiers:
        bits |= bits >> RUN_BLOCKS | (bits >> 2 * RUN_BLOCKS if tiers > CPU else 0)
    return leading(bits & MAIN_BITS)


def cut(spans: Sequence[Span], first: int, end: int) -> list[Span]:
    """The blocks from `first` up to `end`, counting along the spans."""
    part = []
    for run, start, blocks in spans if first < end else ():
        if first < blocks and end > 0:
            skipped = max(0, first)
            part.append((run, start + skipped, min(blocks, end) - skipped))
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


class BlockIndex:
    def __init__(self) -> None:
        self._root = Run(1, 0, 0, 0, b"", {}, users=1)
        self._shards: list[dict[int, Run]] = [{} for _ in range(_SHARDS)]
        self._shards[0][0] = self._root
        self._numbers = count(2)
        self._free_lanes: list[int] = []
        self._chores: deque[Iterator[None]] = deque()
        self._blocks = 0
        self._runs = 0
        self.start: Place = (self._root, RUN_BLOCKS)
        self.lanes = 1  # Lane 0 holds nothing, and stands for a slot with no pod.

    def __len__(self) -> int:
        """Blocks with a key here, which includes those that share a run with a held one."""
        return self._blocks

    @property
    def size_bytes(self) -> int:
        return self._blocks * KEY_BYTES + self._runs * _RUN_OVERHEAD_BYTES

    @property
    def has_chores(self) -> bool:
        return bool(self._chores)

    def parent_of(self, run: Run) -> Run:
        return self._shards[run.parent % _SHARDS][run.parent]

    def find(self, keys: bytes) -> list[Span]:
        """The path of the longest known prefix."""
        path = []
        run, at = self._root, 0
        while at < len(keys):
            name = run.number << 64 | int.from_bytes(keys[at : at + KEY_BYTES])
            child = self._shards[name % _SHARDS].get(name)
            if child is None:
                break
            run = child
            blocks = _shared_blocks(run.keys, keys, at)
            path.append((run, 0, blocks))
            at += blocks * KEY_BYTES
        return path

    def grow(self, place: Place, keys: bytes) -> list[Span]:
        """Where these keys lie, adding those that are new. The caller must use the last run."""
        spans = []
        run, start = place
        at = 0
        while True:
            ours = run.keys[start * KEY_BYTES :]
            blocks = _shared_blocks(ours, keys, at) if ours else 0
            at += blocks * KEY_BYTES
            if blocks * KEY_BYTES == len(ours) and (room := RUN_BLOCKS - start - blocks):
                added = keys[at : at + room * KEY_BYTES]
                run.keys += added
                at += len(added)
                blocks += len(added) // KEY_BYTES
                self._blocks += len(added) // KEY_BYTES
            if blocks:
                spans.append((run, start, blocks))
            if at == len(keys):
                return spans
            run, start = self._child(run, start + blocks, keys[at : at + KEY_BYTES]), 0

    def append(self, run: Run, key: bytes) -> None:
        """The run must have room."""
        run.keys += key
        self._blocks += 1

    def release(self, run: Run) -> None:
        """Takes away one user. A run goes with its last."""
        run.users -= 1
        while not run.users:
            del self._shards[run.name % _SHARDS][run.name]
            self._blocks -= len(run.keys) // KEY_BYTES
            self._runs -= 1
            run = self.parent_of(run)
            run.users -= 1

    def take_lane(self) -> int:
        if self._free_lanes:
            return heappop(self._free_lanes)
        self.lanes += 1
        return self.lanes - 1

    def free_lane(self, lane: int) -> None:
        heappush(self._free_lanes, lane)

    def begin(self, chore: Iterator[None]) -> None:
        """Starts work that may be too long for one call. `tidy` goes on with it."""
        self._chores.append(chore)
        self.tidy()

    def tidy(self) -> None:
        steps = _CHORE_STEPS
        while self._chores and steps:
            steps -= len(list(islice(self._chores[0], steps)))
            if steps:
                self._chores.popleft()

    def _child(self, parent: Run, fork: int, key: bytes) -> Run:
        name = parent.number << 64 | int.from_bytes(key)
        shard = self._shards[name % _SHARDS]
        run = shard.get(name)
        if run is None:
            run = shard[name] = Run(next(self._numbers), name, parent.name, fork, b"", {})
            parent.users += 1
            self._runs += 1
        return run
