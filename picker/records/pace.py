"""How often the fleet is snapshotted, so that a large pool does not push decisions out of the log.

A snapshot lists every pod, so a larger pool gets fewer. Their counters are running totals, and
lose nothing by that. What could be lost is a change in the pool, so one brings the next snapshot
forward, and the one after it then comes that much later.
"""

import math
from collections.abc import Set
from typing import Final

SNAPSHOT_TICK_S: Final = 15.0
_PODS_PER_TICK: Final = 64


def longest_snapshot_gap_s(pods: int) -> float:
    return (2 * _ticks_for(pods) - 1) * SNAPSHOT_TICK_S


def _ticks_for(pods: int) -> int:
    return max(1, math.ceil(pods / _PODS_PER_TICK))


class SnapshotPace:
    """Says at each tick whether this worker writes a snapshot."""

    def __init__(self, worker: int = 0, workers: int = 1) -> None:
        self._worker, self._workers = worker, workers
        self._ticks_owed = 0  # Until the snapshots written so far are paid for.
        self._written: Set[object] = frozenset()

    def tick(self, pods: Set[object]) -> bool:
        """`pods` has a value for each pod, which differs after any change worth a snapshot."""
        if self._worker and len(pods) * self._workers > _PODS_PER_TICK:
            return False  # Workers see the same pods, so the first speaks for all.
        self._ticks_owed = max(0, self._ticks_owed - 1)
        cost = _ticks_for(len(pods))
        may_owe = 0 if pods == self._written else max(cost, _ticks_for(len(self._written))) - 1
        if self._ticks_owed > may_owe:
            return False
        self._ticks_owed += cost
        self._written = pods
        return True
