"""Every pod's load in arrays, so that a large pool is scored with no loop over its pods."""

from typing import Any

import numpy as np

from picker.core.scoring.averages import MovingAverages, blended
from picker.core.scoring.load import LoadRow, PodLoad
from picker.core.scoring.pod import PodGroup


class LoadTable:
    """A copy of each pod's `LoadRow`, by slot. Rows that have changed are copied when read."""

    def __init__(self, averages: MovingAverages) -> None:
        self._averages = averages
        self._table = np.zeros((len(LoadRow._fields), 0))
        self.stale: dict[int, PodLoad] = {}

    def read(self, group: PodGroup, now_s: float) -> tuple[Any, Any]:
        """What `PodLoad.read` gives, with an array for the group in place of each number."""
        rows, s_per_token = self._take(group.slots)
        due = np.flatnonzero(rows.since_s + s_per_token * rows.unseen_tokens <= now_s).tolist()
        for place in due:
            group.pods[place].load.read(now_s)  # This ends its prefills that are due.
        return self._take(group.slots) if due else (rows, s_per_token)

    def _take(self, slots: np.ndarray) -> tuple[Any, Any]:
        for slot, load in self.stale.items():
            if (missing := slot + 1 - self._table.shape[1]) > 0:
                self._table = np.pad(self._table, ((0, 0), (0, missing + slot)))
            self._table[:, slot] = load.row()
        self.stale.clear()
        own: Any = self._averages
        s_per_token = blended(own.prefill_s[slots], own.prefill_tokens[slots], own.fleet)
        return LoadRow(*self._table.take(slots, axis=1)), s_per_token
