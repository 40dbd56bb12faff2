"""Keeps a request in its pod's load when the gateway will not tell us of its end.

Its reservation stays open, so a burst spreads over the pods before any scrape can show it. At each
scrape, the pod's oldest such reservations end until no more are left than the pod says it has.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field

from picker.core import Pod, Reservation, Router
from picker.faults import surviving

_TICK_S = 0.1
# The time that a request takes to reach its pod and show in the gauges.
_ARRIVAL_S = 0.25
# How long a request counts on a pod whose gauges are missing, or older than this.
_BLIND_HOLD_S = 10.0
_MAX_PER_POD = 4096  # Past this the oldest ends, whatever the gauges say.


@dataclass(slots=True)
class _Held:
    reservations: deque[Reservation] = field(default_factory=deque)  # Oldest first.
    judged_by: object = None  # The last scrape that was applied to them.


class UnwatchedRequests:
    """The reservations whose responses we do not see, and the timer that ends them."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._held: dict[Pod, _Held] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, reservation: Reservation) -> None:
        reservations = self._held.setdefault(reservation.pod, _Held()).reservations
        reservations.append(reservation)
        if len(reservations) > _MAX_PER_POD:
            self._router.finish(reservations.popleft(), served=True)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def end_finished(self, now_s: float) -> None:
        for pod, held in list(self._held.items()):
            for _ in range(_count_finished(pod, held, now_s)):
                self._router.finish(held.reservations.popleft(), served=True, now_s=now_s)
            if not held.reservations:
                del self._held[pod]

    def _tick(self) -> None:
        with surviving("ending requests by the pods' metrics"):
            self.end_finished(time.monotonic())
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_TICK_S, self._tick) if self._held else None


def _count_finished(pod: Pod, held: _Held, now_s: float) -> int:
    """How many of the oldest to end. Which of them really ended cannot be known."""
    metrics, age_s = pod.metrics, pod.load.metrics_age_s(now_s)
    if metrics is None or metrics.running is None or age_s is None or age_s > _BLIND_HOLD_S:
        return len(_due_by(held.reservations, now_s - _BLIND_HOLD_S))
    if metrics is held.judged_by:
        return 0
    held.judged_by = metrics
    # The gauges also count what other replicas sent, and requests whose end we will see.
    shown = metrics.running + (metrics.waiting or 0) - (pod.in_flight - len(held.reservations))
    due = _due_by(held.reservations, now_s - age_s)
    while due and shown > 0:
        shown -= 1 + due.pop().work.more_sequences
    return len(due)


def _due_by(reservations: deque[Reservation], moment_s: float) -> list[Reservation]:
    """The oldest, as far as each should have shown in the gauges by that moment."""
    due = []
    for each in reservations:
        due_s, terms = each.work.start_s + _ARRIVAL_S, each.candidate.terms
        # Gauges move only between the engine's steps, and a prefill can be one long step.
        if each.pending in each.pod.cache.pending.open:
            due_s += terms.queue_wait_s + terms.prefill_s
        if due_s > moment_s:
            break
        due.append(each)
    return due
