"""Which pods hold which blocks: one map from a key to a bit mask, for the whole pool.

Each pod has three neighbouring bits, one for each source of knowledge. Keys of different block
sizes never coincide, so they share the map.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

ANNOUNCED = 1  # The pod's KV events say so.
REMEMBERED = 2  # We routed it there and no event spoke of it.
CLAIMED = 4  # It is in a prompt that the pod has yet to prefill.
ANY_SOURCE = ANNOUNCED | REMEMBERED | CLAIMED
BITS_PER_POD = 3


class Match:
    """The masks along one prompt, with equal neighbours merged into runs."""

    __slots__ = ("_runs",)

    def __init__(self, runs: list[tuple[int, int]]) -> None:
        self._runs = runs

    def depth(self, bits: int) -> int:
        """How many leading blocks have one of these bits."""
        depth = 0
        for mask, end in self._runs:
            if not mask & bits:
                break
            depth = end
        return depth


class BlockIndex:
    def __init__(self) -> None:
        self._masks: dict[int, int] = {}
        self._deferred: dict[int, list[Callable[[], None]]] = {}

    def __len__(self) -> int:
        return len(self._masks)

    def match(self, keys: Sequence[int]) -> Match:
        if self._deferred:
            for key in self._deferred.keys() & keys:
                for marking in self._deferred.pop(key):
                    marking()
        runs = []
        end = 0
        for mask, run in groupby(map(self._masks.get, keys)):
            if mask is None:
                break
            end += len(list(run))
            runs.append((mask, end))
        return Match(runs)

    def defer(self, key: int, marking: Callable[[], None]) -> None:
        """Puts off a marking until a prompt with this key is matched."""
        self._deferred.setdefault(key, []).append(marking)

    def cancel(self, key: int, marking: Callable[[], None]) -> bool:
        """False if the marking has been done."""
        waiting = self._deferred.get(key, [])
        if marking not in waiting:
            return False
        waiting.remove(marking)
        if not waiting:
            del self._deferred[key]
        return True

    def lacking(self, keys: Iterable[int], bit: int) -> list[int]:
        get = self._masks.get
        return [key for key in keys if not get(key, 0) & bit]

    def mark(self, keys: Iterable[int], bit: int) -> list[int]:
        """Sets the bit, and returns the keys that had it already."""
        masks = self._masks
        repeats = []
        for key in keys:
            mask = masks.get(key)
            if mask is None:
                masks[key] = bit
            elif mask & bit:
                repeats.append(key)
            else:
                masks[key] = mask | bit
        return repeats

    def unmark(self, keys: Iterable[int], bit: int) -> int:
        """Clears the bit, and returns how many keys had it."""
        masks = self._masks
        cleared = 0
        for key in keys:
            mask = masks.get(key, 0)
            if mask == bit:
                del masks[key]
                cleared += 1
            elif mask & bit:
                masks[key] = mask ^ bit
                cleared += 1
        return cleared
