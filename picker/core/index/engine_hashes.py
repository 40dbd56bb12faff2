"""Where the engine's handles lie in the index, for one tier of one pod.

Handles are kept packed, in stretches. An engine extends a prompt at its end and evicts it from
its end, so nearly every handle asked for is the last of a stretch, and only those are in a dict.
The others are found through their shelf.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from picker.core.facts import Handle
from picker.core.index.packing import KEY_BYTES, pack, pack_one
from picker.core.index.shelves import Shelves
from picker.core.index.tree import BlockIndex, Run, bitmap

# Scattered blocks take more room, so stretches are charged as at least this long on average.
BLOCKS_PER_STRETCH = 16

# After this many searches for one event's handles, the rest are searched for together.
_SINGLE_SEARCHES = 4
_MAX_FORKS = 64


def pack_handles(handles: Sequence[Handle]) -> bytes:
    """Any that does not fit in eight bytes is hashed."""
    try:
        return (
            pack_one(handles[0]) if len(handles) == 1 else struct.pack(f"{len(handles)}Q", *handles)
        )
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


class Handles:
    def __init__(self, index: BlockIndex) -> None:
        self._index = index
        self.ends: dict[bytes, Stretch] = {}
        self._forks: dict[bytes, int] = {}  # Found lately, as prompts often part at one place.
        self._shelves: Shelves[Stretch] = Shelves()
        self._last_number = self._last_sealed = 0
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
        if after and self._can_extend(after, run, start):
            stretch = after
            self.ends.pop(stretch.handles[-KEY_BYTES:], None)
            stretch.handles += handles
            stretch.live |= (1 << blocks) - 1 << start
        else:
            number = self._last_number = self._last_number + 1
            shelf = self._shelves.with_room()
            stretch = Stretch(number, shelf, run, start, handles, bitmap(start, blocks))
            self.stretches[number] = stretch
            run.users += 1
        self.ends[handles[-KEY_BYTES:]] = stretch
        self._shelves.grew(stretch, blocks)

    def seal(self) -> list[Stretch]:
        """The stretches so far, which will only lose handles from now on."""
        self._last_sealed = self._last_number
        return list(self.stretches.values())

    def find(
        self, handle: bytes, shelves: Sequence[int] | None = None
    ) -> tuple[Stretch, int] | None:
        """The handle's stretch, and its block in that stretch's run."""
        if stretch := self.ends.get(handle):
            return stretch, stretch.live.bit_length() - 1
        stretch = self.stretches.get(self._forks.get(handle, 0))
        if stretch and (block := stretch.block_of(handle)) is not None:
            return stretch, block
        for stretch in self._shelves.candidates(handle, shelves):
            if (block := stretch.block_of(handle)) is not None:
                if len(self._forks) >= _MAX_FORKS:
                    self._forks.clear()
                self._forks[handle] = stretch.number
                return stretch, block
        return None

    def locate(self, handles: bytes) -> Iterable[tuple[Stretch, int]]:
        """The known ones among these handles, last first, as bitmaps. They may be dropped."""
        if len(handles) == KEY_BYTES and (stretch := self.ends.get(handles)):
            return ((stretch, 1 << stretch.live.bit_length() - 1),)
        return self._locate(handles)

    def _locate(self, handles: bytes) -> Iterator[tuple[Stretch, int]]:
        end, searches = len(handles), 0
        homes: dict[bytes, list[int]] | None = None
        while end:
            handle = handles[end - KEY_BYTES : end]
            if homes is None and handle not in self.ends:
                searches += 1
                if searches > _SINGLE_SEARCHES:
                    homes = self._shelves.survey(handles[:end])
            found = self.find(handle, None if homes is None else homes.get(handle, ()))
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
        self.ends.pop(stretch.handles[-KEY_BYTES:], None)
        stretch.live ^= bits
        before = len(stretch.handles) // KEY_BYTES
        kept = max(0, stretch.live.bit_length() - stretch.start)
        stretch.handles = stretch.handles[: kept * KEY_BYTES]
        self._shelves.shrank(stretch, before - kept)
        if kept:
            self.ends[stretch.handles[-KEY_BYTES:]] = stretch
        else:
            del self.stretches[stretch.number]
            self._index.release(stretch.run)

    def oldest(self, stretches: int) -> list[Stretch]:
        return list(islice(self.stretches.values(), stretches))

    def _can_extend(self, stretch: Stretch, run: Run, start: int) -> bool:
        follows = stretch.run is run and stretch.live.bit_length() == start > 0
        return follows and stretch.number > self._last_sealed and self._shelves.fits(stretch)
