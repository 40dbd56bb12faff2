"""The engine-hash table: which block of the tree each of the engine's own hashes stands for.

Events name a block's parent, and the blocks that leave, by the engine's hash alone. A dict entry
for each would take several times the memory of the rest of the index, so hashes are kept packed, in
segments. An engine extends a prompt at its end and evicts it from its end, so nearly every hash
asked for is the last of a segment. Only those are in a dict. The others are found by searching
buckets of segments, each small enough to sort without a noticeable pause.

A segment is the packed hashes of consecutive blocks of one node. A hash is live until it is
dropped. A bucket is a group of segments that share one sorted list.

    node       [ a   b   c   d   e ]
    segment      h1  h2  --  h4         live: a b d (h3 was dropped)
    ends         h4 -> the segment      one dict look-up
    a bucket     h1, h2 -> the segment  a binary search

Where each token is a block, these hashes are most of the index. So a `NarrowHashTable` keeps only
four bytes of each, in its segments and in its sorted lists.

Invariants:

- A segment lies within one node, and holds one reference to that node.
- A segment's last hash is live, and is its key in `ends`. With no live hash, a segment is deleted.
- A segment is in one bucket. A bucket's sorted list may be stale, so each match is checked.
"""

import struct
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from picker.core.facts import EngineHash
from picker.core.index.bitmaps import bitmap
from picker.core.index.keys import KEY_BYTES, pack, pack_one, unpack
from picker.core.index.tree import Node, RadixTree

# Scattered blocks take more room, so segments are charged as at least this long on average.
BLOCKS_PER_SEGMENT = 16

# After this many searches for one event's hashes, the rest are searched for together.
_SINGLE_SEARCHES = 4
_MAX_FORKS = 64

_MAX_SEGMENTS = 1024  # In one bucket.
_FULL_BLOCKS = 16_384  # A bucket takes no new segment from here, but may grow to twice this.
_SPREAD = 0x9E3779B97F4A7C15  # Moves a hash's low bits up, away from its segment's place.
_WORDS: dict[int, Any] = {4: np.uint32, KEY_BYTES: np.uint64}
_SCANS_PER_SORT = 2
_UNSORTED_BUCKETS = 4  # With more buckets than this, each is sorted as it fills.

_Words: TypeAlias = NDArray[Any]  # Of one of those two types.


def pack_hashes(hashes: Sequence[EngineHash]) -> bytes:
    """The hashes at eight bytes each. Any that is longer is hashed again to fit."""
    try:
        return pack_one(hashes[0]) if len(hashes) == 1 else struct.pack(f"{len(hashes)}Q", *hashes)
    except struct.error:
        return pack([xxh3_64_intdigest(h) if isinstance(h, bytes) else h % 2**64 for h in hashes])


class Segment(Struct, gc=False, eq=False):
    """The hashes of consecutive blocks of one node, from its block `start`."""

    number: int
    bucket: int
    node: Node
    start: int
    hashes: bytes  # Its last one is live.
    live: int  # A bitmap of the node's blocks: those whose hash has not been dropped.
    width: int  # The bytes kept of each hash.

    def part(self, start: int, blocks: int) -> bytes:
        """These blocks' hashes, at eight bytes each."""
        at = (start - self.start) * self.width
        part = self.hashes[at : at + blocks * self.width]
        return part if self.width == KEY_BYTES else pack(memoryview(part).cast("I").tolist())

    def block_of(self, engine_hash: bytes) -> int | None:
        at = self.hashes.find(engine_hash)
        while at >= 0:
            block = self.start + at // self.width
            if not at % self.width and self.live >> block & 1:
                return block
            at = self.hashes.find(engine_hash, at + 1)
        return None


class EngineHashTable:
    """Maps the engine's hashes to blocks of the tree, for one tier of one pod."""

    width = KEY_BYTES
    density = 1  # How many of its blocks take the memory of one block of the budget.

    def __init__(self, tree: RadixTree) -> None:
        self._tree = tree
        self.ends: dict[bytes, Segment] = {}
        self._forks: dict[bytes, int] = {}  # Found lately, as prompts often diverge at one block.
        self._buckets = _Buckets(self.width)
        self._last_number = self._last_sealed = 0
        self.segments: dict[int, Segment] = {}  # Oldest first.
        self.blocks = 0

    @property
    def weight(self) -> int:
        """How much of a budget of blocks this takes."""
        return max(self.blocks // self.density, len(self.segments) * BLOCKS_PER_SEGMENT)

    def add(self, node: Node, start: int, hashes: bytes, after: Segment | None = None) -> None:
        """Files the hashes of a node's blocks from `start`, extending `after` if they follow it."""
        width = self.width
        blocks = len(hashes) // width
        self.blocks += blocks
        if after and self._can_extend(after, node, start):
            segment = after
            self.ends.pop(segment.hashes[-width:], None)
            segment.hashes += hashes
            segment.live |= (1 << blocks) - 1 << start
        else:
            number = self._last_number = self._last_number + 1
            bucket = self._buckets.with_room()
            segment = Segment(number, bucket, node, start, hashes, bitmap(start, blocks), width)
            self.segments[number] = segment
            node.refs += 1
        self.ends[hashes[-width:]] = segment
        self._buckets.grew(segment, blocks)

    def seal(self) -> list[Segment]:
        """Returns the segments so far, and stops them growing, so that a snapshot can read them."""
        self._last_sealed = self._last_number
        return list(self.segments.values())

    def find(
        self, engine_hash: bytes, buckets: Sequence[int] | None = None
    ) -> tuple[Segment, int] | None:
        """The hash's segment, and its block in that segment's node."""
        if segment := self.ends.get(engine_hash):
            return segment, segment.live.bit_length() - 1
        segment = self.segments.get(self._forks.get(engine_hash, 0))
        if segment and (block := segment.block_of(engine_hash)) is not None:
            return segment, block
        for segment in self._buckets.candidates(engine_hash, buckets):
            if (block := segment.block_of(engine_hash)) is not None:
                if len(self._forks) >= _MAX_FORKS:
                    self._forks.clear()
                self._forks[engine_hash] = segment.number
                return segment, block
        return None

    def locate(self, hashes: bytes) -> Iterable[tuple[Segment, int]]:
        """Where the known ones lie, last first, as bitmaps. The caller may drop each in turn."""
        if len(hashes) == self.width and (segment := self.ends.get(hashes)):
            return ((segment, 1 << segment.live.bit_length() - 1),)
        return self._locate(hashes)

    def _locate(self, hashes: bytes) -> Iterator[tuple[Segment, int]]:
        end, searches, width = len(hashes), 0, self.width
        homes: dict[bytes, list[int]] | None = None
        while end:
            engine_hash = hashes[end - width : end]
            if homes is None and engine_hash not in self.ends:
                searches += 1
                if searches > _SINGLE_SEARCHES:
                    homes = self._buckets.survey(hashes[:end])
            found = self.find(engine_hash, None if homes is None else homes.get(engine_hash, ()))
            if found is None:
                end -= width
                continue
            segment, last = found
            # The live blocks that lead up to it, as far as their hashes agree.
            blocks = min(last + 1 - (~segment.live & bitmap(0, last)).bit_length(), end // width)
            size, stop = blocks * width, (last + 1 - segment.start) * width
            ours, theirs = segment.hashes[stop - size : stop], hashes[end - size : end]
            if ours != theirs:
                differences = int.from_bytes(ours, "little") ^ int.from_bytes(theirs, "little")
                blocks -= ((differences.bit_length() + 7) // 8 + width - 1) // width
            end -= blocks * width
            yield segment, bitmap(last + 1 - blocks, blocks)

    def drop(self, segment: Segment, bits: int) -> None:
        width = self.width
        self.blocks -= bits.bit_count()
        self.ends.pop(segment.hashes[-width:], None)
        segment.live ^= bits
        before = len(segment.hashes) // width
        kept = max(0, segment.live.bit_length() - segment.start)
        segment.hashes = segment.hashes[: kept * width]
        self._buckets.shrank(segment, before - kept)
        if kept:
            self.ends[segment.hashes[-width:]] = segment
        else:
            del self.segments[segment.number]
            self._tree.release(segment.node)

    def oldest(self, segments: int) -> list[Segment]:
        return list(islice(self.segments.values(), segments))

    def _can_extend(self, segment: Segment, node: Node, start: int) -> bool:
        follows = segment.node is node and segment.live.bit_length() == start > 0
        return follows and segment.number > self._last_sealed and self._buckets.fits(segment)


class NarrowHashTable(EngineHashTable):
    """The table for blocks of one token. Its callers give and get eight bytes a hash all the same.

    With a million tokens on a pod, about one search in 4,000 finds another block of the same four
    bytes. That misplaces one event, and so costs at most the hits on its blocks.
    """

    width = 4
    density = 4

    def add(self, node: Node, start: int, hashes: bytes, after: Segment | None = None) -> None:
        super().add(node, start, _narrow(hashes), after)

    def find(
        self, engine_hash: bytes, buckets: Sequence[int] | None = None
    ) -> tuple[Segment, int] | None:
        is_narrow = len(engine_hash) == self.width
        return super().find(engine_hash if is_narrow else _narrow(engine_hash), buckets)

    def locate(self, hashes: bytes) -> Iterable[tuple[Segment, int]]:
        return super().locate(_narrow(hashes))


def _narrow(hashes: bytes) -> bytes:
    return np.frombuffer(hashes, np.uint64).astype(np.uint32).tobytes()


def _high_bits(width: int) -> int:
    return (1 << 8 * width) - _MAX_SEGMENTS


def _spread(hashes: bytes, width: int) -> _Words:
    word = _WORDS[width]
    spread: _Words = np.frombuffer(hashes, word) * word(_SPREAD % (1 << 8 * width))
    spread &= word(_high_bits(width))
    return spread


class _Bucket:
    """Some segments, with a sorted list of their hashes that is remade when scans cost more."""

    def __init__(self, width: int) -> None:
        self._width, self._high_bits = width, _high_bits(width)
        self.segments: dict[int, Segment] = {}
        self.unsorted: dict[int, Segment] = {}  # Those that gained hashes since the last sort.
        self.blocks = 0
        self._sorted: Sequence[int] = ()  # A hash's high bits, and a place in `_numbers`.
        self._numbers: Sequence[int] = ()
        self._scanned = 0

    @property
    def fullness(self) -> float:
        return max(len(self.segments) / _MAX_SEGMENTS, self.blocks / _FULL_BLOCKS)

    def candidates(self, engine_hash: bytes, wanted: int) -> list[Segment]:
        found = []
        if self.unsorted:
            self._count_scan()
            found = [each for each in self.unsorted.values() if engine_hash in each.hashes]
        entries = self._sorted
        at = bisect_left(entries, wanted)
        while at < len(entries) and entries[at] & self._high_bits == wanted:
            if segment := self.segments.get(self._numbers[entries[at] - wanted]):
                found.append(segment)
            at += 1
        return found

    def matches(self, wanted: _Words) -> NDArray[np.bool_]:
        """Which of these spread hashes may be here. They must be in order."""
        self._count_scan()
        entries = np.asarray(self._sorted, wanted.dtype)
        found = np.zeros(len(wanted), np.bool_)
        if len(entries):
            nearest = entries.take(entries.searchsorted(wanted), mode="clip")
            found = nearest & wanted.dtype.type(self._high_bits) == wanted
        if self.unsorted:
            loose = _spread(b"".join([each.hashes for each in self.unsorted.values()]), self._width)
            places = wanted.searchsorted(loose)
            found[places[wanted.take(places, mode="clip") == loose]] = True
        return found

    def sort(self) -> None:
        packed = [each.hashes for each in self.segments.values()]
        entries = _spread(b"".join(packed), self._width)
        lengths = [len(each) // self._width for each in packed]
        entries |= np.arange(len(packed), dtype=entries.dtype).repeat(lengths)
        entries.sort()
        self._sorted = memoryview(entries.tobytes()).cast("Q" if self._width == KEY_BYTES else "I")
        self._numbers = unpack(pack(list(self.segments)))
        self.unsorted = {}
        self._scanned = 0

    def _count_scan(self) -> None:
        self._scanned += len(self.unsorted)
        if self._scanned > _SCANS_PER_SORT * len(self.segments):
            self.sort()


class _Buckets:
    """Finds the segment that has a hash in its middle, with no dict entry for each hash."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._buckets: list[_Bucket] = []
        self._filling = 0

    def with_room(self) -> int:
        buckets = self._buckets
        if buckets and buckets[self._filling].fullness < 1:
            return self._filling
        if len(buckets) > _UNSORTED_BUCKETS:
            buckets[self._filling].sort()
        # At least half of what it is next sorted for will be new.
        roomy = (number for number, bucket in enumerate(buckets) if bucket.fullness <= 0.5)
        self._filling = next(roomy, len(buckets))
        if self._filling == len(buckets):
            buckets.append(_Bucket(self._width))
        return self._filling

    def fits(self, segment: Segment) -> bool:
        """Whether it may grow."""
        return self._buckets[segment.bucket].blocks < 2 * _FULL_BLOCKS

    def grew(self, segment: Segment, blocks: int) -> None:
        bucket = self._buckets[segment.bucket]
        bucket.segments[segment.number] = bucket.unsorted[segment.number] = segment
        bucket.blocks += blocks

    def shrank(self, segment: Segment, blocks: int) -> None:
        bucket = self._buckets[segment.bucket]
        bucket.blocks -= blocks
        if not bucket.blocks:
            self._buckets[segment.bucket] = _Bucket(self._width)
        elif not segment.hashes:
            del bucket.segments[segment.number]
            bucket.unsorted.pop(segment.number, None)

    def candidates(self, engine_hash: bytes, buckets: Sequence[int] | None) -> Iterator[Segment]:
        """Segments that may hold the hash, on these buckets or on any."""
        wanted = int.from_bytes(engine_hash, sys.byteorder) * _SPREAD & _high_bits(self._width)
        if buckets is None:  # Newest first, roughly.
            buckets = range(self._filling, self._filling - len(self._buckets), -1)
        for number in buckets:
            yield from self._buckets[number].candidates(engine_hash, wanted)

    def survey(self, hashes: bytes) -> dict[bytes, list[int]]:
        """The buckets that each of these hashes may be on."""
        wanted, places = np.unique(_spread(hashes, self._width), return_index=True)
        homes: dict[bytes, list[int]] = {}
        for number, bucket in enumerate(self._buckets):
            for at in (places[bucket.matches(wanted)] * self._width).tolist():
                homes.setdefault(hashes[at : at + self._width], []).append(number)
        return homes
