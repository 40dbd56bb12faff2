"""Finds which stretch of packed handles holds a given one, with no dict entry for each.

Stretches lie on shelves. A shelf keeps a sorted list of its handles, made when it is needed, and is
small enough to sort without a noticeable pause.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from picker.core.index.packing import KEY_BYTES, pack, unpack

_MAX_STRETCHES = 1024
_FULL_BLOCKS = 16_384  # It takes no new stretch from here, and its stretches may grow to twice it.
_SPREAD = 0x9E3779B97F4A7C15  # Moves a handle's low bits up, away from its stretch's place.
_HIGH_BITS = (1 << 64) - _MAX_STRETCHES
_SCANS_PER_SORT = 2
_UNSORTED_SHELVES = 4  # With more shelves than this, each is sorted as it fills.


class Packed(Protocol):
    number: int
    shelf: int
    handles: bytes


_Stretch = TypeVar("_Stretch", bound=Packed)


def _spread(handles: bytes) -> NDArray[np.uint64]:
    return np.frombuffer(handles, np.uint64) * np.uint64(_SPREAD) & np.uint64(_HIGH_BITS)


class _Shelf(Generic[_Stretch]):
    def __init__(self) -> None:
        self.stretches: dict[int, _Stretch] = {}
        self.unsorted: dict[int, _Stretch] = {}  # Those that gained handles since the last sort.
        self.blocks = 0
        self._sorted: Sequence[int] = ()  # A handle's high bits, and a place in `_numbers`.
        self._numbers: Sequence[int] = ()
        self._scanned = 0

    @property
    def fullness(self) -> float:
        return max(len(self.stretches) / _MAX_STRETCHES, self.blocks / _FULL_BLOCKS)

    def candidates(self, handle: bytes, wanted: int) -> list[_Stretch]:
        found = []
        if self.unsorted:
            self._count_scan()
            found = [each for each in self.unsorted.values() if handle in each.handles]
        entries = self._sorted
        at = bisect_left(entries, wanted)
        while at < len(entries) and entries[at] & _HIGH_BITS == wanted:
            if stretch := self.stretches.get(self._numbers[entries[at] - wanted]):
                found.append(stretch)
            at += 1
        return found

    def matches(self, wanted: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Which of these spread handles may be here. They must be in order."""
        self._count_scan()
        entries = np.asarray(self._sorted, np.uint64)
        found = np.zeros(len(wanted), np.bool_)
        if len(entries):
            nearest = entries.take(entries.searchsorted(wanted), mode="clip")
            found = nearest & np.uint64(_HIGH_BITS) == wanted
        if self.unsorted:
            loose = _spread(b"".join([each.handles for each in self.unsorted.values()]))
            places = wanted.searchsorted(loose)
            found[places[wanted.take(places, mode="clip") == loose]] = True
        return found

    def sort(self) -> None:
        packed = [each.handles for each in self.stretches.values()]
        entries = _spread(b"".join(packed))
        lengths = [len(each) // KEY_BYTES for each in packed]
        entries |= np.arange(len(packed), dtype=np.uint64).repeat(lengths)
        entries.sort()
        self._sorted, self._numbers = unpack(entries.tobytes()), unpack(pack(list(self.stretches)))
        self.unsorted = {}
        self._scanned = 0

    def _count_scan(self) -> None:
        self._scanned += len(self.unsorted)
        if self._scanned > _SCANS_PER_SORT * len(self.stretches):
            self.sort()


class Shelves(Generic[_Stretch]):
    def __init__(self) -> None:
        self._shelves: list[_Shelf[_Stretch]] = []
        self._filling = 0

    def with_room(self) -> int:
        shelves = self._shelves
        if shelves and shelves[self._filling].fullness < 1:
            return self._filling
        if len(shelves) > _UNSORTED_SHELVES:
            shelves[self._filling].sort()
        # At least half of what it is next sorted for will be new.
        roomy = (number for number, shelf in enumerate(shelves) if shelf.fullness <= 0.5)
        self._filling = next(roomy, len(shelves))
        if self._filling == len(shelves):
            shelves.append(_Shelf())
        return self._filling

    def fits(self, stretch: _Stretch) -> bool:
        """Whether it may grow."""
        return self._shelves[stretch.shelf].blocks < 2 * _FULL_BLOCKS

    def grew(self, stretch: _Stretch, blocks: int) -> None:
        shelf = self._shelves[stretch.shelf]
        shelf.stretches[stretch.number] = shelf.unsorted[stretch.number] = stretch
        shelf.blocks += blocks

    def shrank(self, stretch: _Stretch, blocks: int) -> None:
        shelf = self._shelves[stretch.shelf]
        shelf.blocks -= blocks
        if not shelf.blocks:
            self._shelves[stretch.shelf] = _Shelf()
        elif not stretch.handles:
            del shelf.stretches[stretch.number]
            shelf.unsorted.pop(stretch.number, None)

    def candidates(self, handle: bytes, shelves: Sequence[int] | None) -> Iterator[_Stretch]:
        """Stretches that may hold the handle, on these shelves or on any."""
        wanted = unpack(handle)[0] * _SPREAD & _HIGH_BITS
        if shelves is None:  # Newest first, roughly.
            shelves = range(self._filling, self._filling - len(self._shelves), -1)
        for number in shelves:
            yield from self._shelves[number].candidates(handle, wanted)

    def survey(self, handles: bytes) -> dict[bytes, list[int]]:
        """The shelves that each of these handles may be on."""
        wanted, places = np.unique(_spread(handles), return_index=True)
        homes: dict[bytes, list[int]] = {}
        for number, shelf in enumerate(self._shelves):
            for at in (places[shelf.matches(wanted)] * KEY_BYTES).tolist():
                homes.setdefault(handles[at : at + KEY_BYTES], []).append(number)
        return homes
