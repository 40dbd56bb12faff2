"""Every pod's load in arrays, so that a large pool is priced with no loop over its pods."""

from typing import Any

import numpy as np

from picker.core.index.trust import credit
from picker.core.scoring.cost import PodInputs
from picker.core.scoring.fading import Fading
from picker.core.scoring.groups import Group
from picker.core.scoring.load import LoadRow, Work
from picker.core.scoring.pod import Pod
from picker.core.scoring.speed import FleetSpeed, blended

_COLUMNS = len(LoadRow._fields) + 3


class Board:
    def __init__(self, speed: FleetSpeed, fading: Fading) -> None:
        self._speed = speed
        self._fading = fading
        self._table = np.zeros((_COLUMNS, 0))
        self._owners: dict[int, Pod] = {}
        self.changed: set[Pod] = set()

    def add(self, pod: Pod) -> None:
        slot = pod.cache.slot
        self._owners[slot] = pod
        if (missing := slot + 1 - self._table.shape[1]) > 0:
            self._table = np.pad(self._table, ((0, 0), (0, missing + slot)))

    def remove(self, pod: Pod) -> None:
        del self._owners[pod.cache.slot]
        self.changed.intersection_update(self._owners.values())

    def read(
        self, group: Group, believed_tokens: Any, intake_scale: float, typical: Work, now_s: float
    ) -> tuple[PodInputs, np.ndarray]:
        """What `PodLoad.inputs` gives, with an array in each field; and each pod's last turn."""
        fading, slots = self._fading, group.slots
        s_per_token = self._s_per_token(slots)
        row, (capacity, credits, turns) = self._columns(slots)
        if len(due := np.flatnonzero(row.since_s + s_per_token * row.unseen_tokens <= now_s)):
            for place in due.tolist():
                group.pods[place].load.drain(now_s)
                self.changed.add(group.pods[place])
            s_per_token = self._s_per_token(slots)
            row, _ = self._columns(slots)
        is_fresh = row.others_until_s >= now_s
        others = row.others * is_fresh
        elapsed_s = (now_s - row.since_s) * row.is_prefilling
        wait_s = np.maximum(s_per_token * row.queued_tokens - elapsed_s, 0)
        lived_s = np.maximum(now_s + wait_s - row.mean_start_s, 1e-12)
        inputs = PodInputs(
            np.floor(believed_tokens * credits),
            row.in_flight + others,
            row.context_tokens + others * typical.prompt_tokens,
            row.queued_tokens + row.others_waiting * is_fresh * typical.weighted_tokens,
            elapsed_s,
            s_per_token,
            row.stalled_tokens,
            np.minimum(s_per_token * row.stalled_tokens / lived_s, 1),
            intake_scale * fading.intake_tokens[slots] / capacity,
        )
        return inputs, turns

    def _s_per_token(self, slots: np.ndarray) -> Any:
        fading: Any = self._fading
        return blended(fading.prefill_s[slots], fading.prefill_tokens[slots], self._speed)

    def _columns(self, slots: np.ndarray) -> tuple[Any, np.ndarray]:
        for pod in self.changed:
            # A request can outlast its pod, whose slot may be another's by then.
            if self._owners.get(slot := pod.cache.slot) is pod:
                own = (pod.cache.capacity_tokens, credit(pod.trust), pod.last_turn)
                self._table[:, slot] = (*pod.load.row(), *own)
        self.changed.clear()
        table = self._table.take(slots, axis=1)
        return LoadRow(*table[:-3]), table[-3:]
