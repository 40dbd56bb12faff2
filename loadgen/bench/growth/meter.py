"""The CPU that pickers spend on given work, apart from what they do all the time."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from statistics import median
from typing import NamedTuple

from loadgen.stack import cpu_s

# For what follows an answer: its KV events, its record and the line in the log.
SETTLE_S = 0.3


class _Turn(NamedTuple):
    cpu_s: float
    wall_s: float
    pieces: int


class Meter:
    """Pickers take turns to work. While one does, the others show their background CPU."""

    def __init__(self, pids: Sequence[int]) -> None:
        self._pids = pids
        self._turns: dict[tuple[int, str], list[_Turn]] = defaultdict(list)
        self._resting: dict[int, list[_Turn]] = defaultdict(list)

    @asynccontextmanager
    async def turn(self, pid: int, work: str, count: int) -> AsyncIterator[None]:
        """In the block, this picker is given `count` pieces of the work."""
        started_s, before = time.monotonic(), {each: cpu_s([each]) for each in self._pids}
        yield
        await asyncio.sleep(SETTLE_S)
        for each, before_s in before.items():
            turn = _Turn(cpu_s([each]) - before_s, time.monotonic() - started_s, count)
            (self._turns[pid, work] if each == pid else self._resting[each]).append(turn)

    def background_ms_per_s(self) -> list[float]:
        return [1000 * self._background(pid) for pid in self._pids]

    def each_ms(self, work: str) -> list[float]:
        """For each picker, the median over its turns of what one piece of the work cost."""
        costs_ms = []
        for pid in self._pids:
            background, turns = self._background(pid), self._turns[pid, work]
            costs_ms.append(
                1000 * median((t.cpu_s - background * t.wall_s) / t.pieces for t in turns)
            )
        return costs_ms

    def _background(self, pid: int) -> float:
        resting = self._resting[pid]
        return sum(turn.cpu_s for turn in resting) / sum(turn.wall_s for turn in resting)
