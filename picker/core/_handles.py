"""Where the engine's handles lie in the index, for one tier of one pod.

Handles are kept packed, in stretches. An engine extends a prompt at its end and evicts it from
its end, so nearly every handle asked for is the last of a stretch, and only those are in a dict.
The others are found through a sorted list that is made when it is needed.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from picker.core._index import BlockIndex, Run, bitmap
from picker.core._keys import KEY_BYTES, pack, unpack
from picker.core._observations import Handle

# Scattered blocks take more room, so stretches are charged as at least this long on average.
BLOCKS_PER_STRETCH = 16

_SHELF_STRETCHES = 1024  # Bounds what is sorted at once.
_SPREAD = 0x9E3779B97F4A7C15  # Moves a handle's low bits up, away from its stretch's place.
_HIGH_BITS = (1 << 64) - _SHELF_STRETCHES
_SCANS_PER_SORT = 2


def pack_handles(handles: Sequence[Handle]) -> bytes:
    """Any that does not fit in eight bytes is hashed."""
    try:
        return struct.pack(f"{len(handles)}Q", *handles)
    except struct.error:
        return pack([xxh3_64_intdigest(h) if isinstance(h, bytes) else h % 2**64 for h in handles])


class Stretch(Struct, gc=False, eq=False):
    number: int
    shelf: int
    run: Run
    start: int
    handles: bytes  # Its last one is live.
    live: int  # A bitmap of the run.

    def part(self, start: int, blocks: int) -> bytes:
        at = (start - self.start) * KEY_BYTES
        return self.handles[at : at + blocks * KEY_BYTES]

    def block_of(self, handle: bytes) -> int | None:
        at = self.handles.find(handle)
        while at >= 0:
            block = self.start + at // KEY_BYTES
            if not at % KEY_BYTES and self.live >> block & 1:
                return block
            at = self.handles.find(handle, at + 1)
        return None


class _Shelf:
    def __init__(self) -> None:
        self.stretches: dict[int, Stretch] = {}
        self.unsorted: dict[int, Stretch] = {}  # Those that gained handles since the last sort.
        self._sorted: Sequence[int] = ()  # A handle's high bits, and a place in `_numbers`.
        self._numbers: Sequence[int] = ()
        self._scanned = 0

    def candidates(self, handle: bytes) -> Iterator[Stretch]:
        self._scanned += len(self.unsorted)
        if self._scanned > _SCANS_PER_SORT * len(self.stretches):
            self._sort()
        wanted = unpack(handle)[0] * _SPREAD & _HIGH_BITS
        entries = self._sorted
        at = bisect_left(entries, wanted)
        while at < len(entries) and entries[at] & _HIGH_BITS == wanted:
            if stretch := self.stretches.get(self._numbers[entries[at] - wanted]):
                yield stretch
            at += 1
        yield from [each for each in self.unsorted.values() if handle in each.handles]

    def _sort(self) -> None:
        packed = [each.handles for each in self.stretches.values()]
        entries = np.frombuffer(b"".join(packed), np.uint64) * np.uint64(_SPREAD)
        entries &= np.uint64(_HIGH_BITS)
        lengths = [len(each) // KEY_BYTES for each in packed]
        entries |= np.arange(len(packed), dtype=np.uint64).repeat(lengths)
        entries.sort()
        self._sorted = unpack(entries.tobytes())
        self._numbers = unpack(pack(list(self.stretches)))
        self.unsorted = {}
        self._scanned = 0


class Handles:
    def __init__(self, index: BlockIndex) -> None:
        self._index = index
        self._ends: dict[bytes, Stretch] = {}
        self._shelves: list[_Shelf] = []
        self._numbers = count()
        self.stretches: dict[int, Stretch] = {}  # Oldest first.
        self.blocks = 0

    @property
    def weight(self) -> int:
        """How much of a budget of blocks this takes."""
        return max(self.blocks, len(self.stretches) * BLOCKS_PER_STRETCH)

    def add(self, run: Run, start: int, handles: bytes, after: Stretch | None = None) -> None:
        """`after` is the stretch that these may continue."""
        blocks = len(handles) // KEY_BYTES
        self.blocks += blocks
        if after and after.run is run and after.live and after.live.bit_length() == start:
            stretch = after
            self._ends.pop(stretch.handles[-KEY_BYTES:], None)
            stretch.handles += handles
            stretch.live |= bitmap(start, blocks)
        else:
            number, shelf = next(self._numbers), self._shelf_with_room()
            stretch = Stretch(number, shelf, run, start, handles, bitmap(start, blocks))
            self.stretches[number] = self._shelves[shelf].stretches[number] = stretch
            run.users += 1
        self._ends[handles[-KEY_BYTES:]] = stretch
        self._shelves[stretch.shelf].unsorted[stretch.number] = stretch

    def find(self, handle: bytes) -> tuple[Stretch, int] | None:
        """The handle's stretch, and its block in that stretch's run."""
        if stretch := self._ends.get(handle):
            return stretch, stretch.live.bit_length() - 1
        for shelf in self._shelves:
            for stretch in shelf.candidates(handle):
                if (block := stretch.block_of(handle)) is not None:
                    return stretch, block
        return None

    def locate(self, handles: bytes) -> Iterator[tuple[Stretch, int]]:
        """The known ones among these handles, last first, as bitmaps. They may be dropped."""
        end = len(handles)
        while end:
            found = self.find(handles[end - KEY_BYTES : end])
            if found is None:
                end -= KEY_BYTES
                continue
            stretch, last = found
            # The live blocks that lead up to it, as far as their handles agree.
            blocks = min(
                last + 1 - (~stretch.live & bitmap(0, last)).bit_length(), end // KEY_BYTES
            )
            size, stop = blocks * KEY_BYTES, (last + 1 - stretch.start) * KEY_BYTES
            ours, theirs = stretch.handles[stop - size : stop], handles[end - size : end]
            if ours != theirs:
                differences = int.from_bytes(ours, "little") ^ int.from_bytes(theirs, "little")
                blocks -= (differences.bit_length() + 63) // 64
            end -= blocks * KEY_BYTES
            yield stretch, bitmap(last + 1 - blocks, blocks)

    def drop(self, stretch: Stretch, bits: int) -> None:
        self.blocks -= bits.bit_count()
        self._ends.pop(stretch.handles[-KEY_BYTES:], None)
        stretch.live ^= bits
        if stretch.live:
            kept = stretch.live.bit_length() - stretch.start
            stretch.handles = stretch.handles[: kept * KEY_BYTES]
            self._ends[stretch.handles[-KEY_BYTES:]] = stretch
            return
        shelf = self._shelves[stretch.shelf]
        del self.stretches[stretch.number], shelf.stretches[stretch.number]
        shelf.unsorted.pop(stretch.number, None)
        if not shelf.stretches:
            self._shelves[stretch.shelf] = _Shelf()
        self._index.release(stretch.run)

    def oldest(self, stretches: int) -> list[Stretch]:
        return list(islice(self.stretches.values(), stretches))

    def _shelf_with_room(self) -> int:
        for number, shelf in enumerate(self._shelves):
            if len(shelf.stretches) < _SHELF_STRETCHES:
                return number
        self._shelves.append(_Shelf())
        return len(self._shelves) - 1
