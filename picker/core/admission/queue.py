"""The admission queue: the one place where requests wait, in order of priority and fair share.

A request passes up to three checks, each of which is off unless its setting is given:

1. Some pod's predicted wait is within the budget. A request that waits too long here is refused.
2. Some pod's cache has room for it: `seating`. Then its pod is picked and reserved.
3. That pod's streams can bear its prefill: `pacing`.

The last two only delay a request. When its time is up, or the queue is full, it is sent.
"""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from picker.core.admission.fair_queue import FairQueue, Waiter
from picker.core.admission.pacing import Pacer, Targets
from picker.core.admission.seating import Seating
from picker.core.admission.ticket import Refused, Ticket
from picker.core.router import Router, Tracker
from picker.core.scoring import Request

# How often each check is made again while it holds a request. The pacer has its own.
_BUDGET_TICK_S = 0.005
_NO_POD_TICK_S = 0.05
_SEATING_TICKS = 300  # In the longest wait.
_MIN_TICK_S = 0.002


class Limits(NamedTuple):
    """The queue's settings."""

    budget_s: float | None = None
    timeout_s: float = math.inf  # For the budget.
    size: float = math.inf
    cache_wait_s: float = 0.0
    held_bytes: float = math.inf  # For the bodies that seating and pacing hold.
    targets: Targets | None = None

    @property
    def can_hold(self) -> bool:
        return self.budget_s is not None or self.cache_wait_s > 0 or self.targets is not None


class Admission:
    """Call `advance` after each `add`, and again at `wake_s`."""

    def __init__(self, router: Router, limits: Limits) -> None:
        self._router = router
        self._queue: FairQueue[Ticket] = FairQueue()  # The requests that have no pod yet.
        self._waiters: dict[Ticket, Waiter[Ticket]] = {}
        self._seating: Seating | None = None
        self._pacer: Pacer | None = None
        self._budget_s = self._seating_s = self._pacing_s = math.inf  # When each is next due.
        self._limits = limits
        self.set_limits(limits)

    def __len__(self) -> int:
        return len(self._queue) + len(self._pacer or ())

    @property
    def wake_s(self) -> float:
        return min(self._budget_s, self._seating_s, self._pacing_s)

    @property
    def oldest_arrival_s(self) -> float | None:
        return self._queue.oldest.item.arrival_s if self._queue.oldest else None

    def set_limits(self, limits: Limits) -> None:
        """A check that is turned off lets its requests go, and goes on tracking."""
        self._limits = limits
        trackers: list[Tracker] = []
        if limits.cache_wait_s and self._seating is None:
            self._seating = Seating(self._router)
        if limits.targets and self._pacer is None:
            self._pacer = Pacer(self._router, limits.targets)
        if self._seating is not None:
            trackers.append(self._seating)
        if self._pacer is not None:
            self._pacer.targets = limits.targets or self._pacer.targets
            trackers.append(self._pacer)
        self._router.trackers = trackers

    def add(self, ticket: Ticket) -> None:
        waiter = Waiter(ticket, ticket.priority, ticket.tenant, ticket.destination, ticket.tokens)
        self._waiters[ticket] = waiter
        self._queue.add(waiter)

    def remove(self, ticket: Ticket) -> None:
        """Forgets a request, as when its client leaves. Any reservation is the caller's to end."""
        if waiter := self._waiters.pop(ticket, None):
            self._queue.remove(waiter)
        if self._seating is not None:
            self._seating.remove(ticket)
        if self._pacer is not None:
            self._pacer.remove(ticket)

    def advance(self, now_s: float) -> Iterator[Ticket]:
        """The requests that leave the queue now, each reserved before the next is looked at."""
        if self._pacer is not None and now_s >= self._pacing_s:
            self._pacing_s = math.inf
            yield from self._pacer.release(now_s)
        self._budget_s = math.inf
        # The requests that wait for cache are looked at together, so that they keep their order.
        seating_is_due = now_s >= self._seating_s
        looked_at: set[Ticket] = set()
        while self._queue and (found := self._next(looked_at, seating_is_due, now_s)):
            yield from self._place(*found, now_s)
        yield from self._end_long_waits(now_s)
        yield from self._shed(now_s)
        if not self._seating:
            self._seating_s = math.inf
        else:
            next_s = now_s + max(_MIN_TICK_S, self._limits.cache_wait_s / _SEATING_TICKS)
            self._seating_s = next_s if seating_is_due else min(self._seating_s, next_s)
        if self._pacer and self._pacing_s == math.inf:
            self._pacing_s = now_s + max(_MIN_TICK_S, self._pacer.tick_s)

    def _next(
        self, looked_at: set[Ticket], seating_is_due: bool, now_s: float
    ) -> tuple[Ticket, Request] | None:
        """The first request that may be given a pod, and what to ask the router for."""
        seating = self._seating
        for waiter in self._queue.in_order(lambda ticket: self._within_budget(ticket, now_s)):
            ticket = waiter.item
            if seating is None or not self._limits.cache_wait_s:
                return ticket, ticket.request()
            if ticket in looked_at or (seating.holds(ticket) and not seating_is_due):
                continue
            looked_at.add(ticket)
            if request := seating.narrowed(ticket, now_s):
                return ticket, request
            if self._held_bytes() > self._limits.held_bytes:
                return ticket, ticket.request()
        return None

    def _within_budget(self, ticket: Ticket, now_s: float) -> bool:
        if self._limits.budget_s is None:
            return True
        has_room = self._has_room(ticket, now_s)
        if not has_room:
            # With no pod at all, only discovery can end the wait.
            tick_s = _NO_POD_TICK_S if has_room is None else _BUDGET_TICK_S
            self._budget_s = min(self._budget_s, now_s + tick_s)
        return bool(has_room)

    def _has_room(self, ticket: Ticket, now_s: float) -> bool | None:
        return self._router.has_room(ticket.allowed(), self._limits.budget_s or 0.0, now_s)

    def _place(self, ticket: Ticket, request: Request, now_s: float) -> Iterator[Ticket]:
        """Picks the request's pod, and gives the requests that can be sent."""
        limits, has_place = self._limits, len(self) <= self._limits.size
        if self._waits_for_cache(ticket):
            ticket.cache_wait_s = now_s - ticket.arrival_s
        self._queue.take(self._waiters[ticket])
        self.remove(ticket)
        has_place = has_place and self._held_bytes() + ticket.body_bytes <= limits.held_bytes
        pacer = self._pacer if limits.targets and has_place else None
        reservation = self._router.route(request, now_s, hold=pacer is not None)
        ticket.reservation = reservation
        if pacer is None or reservation is None or not reservation.held:
            yield ticket
            return
        if self._seating is not None:
            self._seating.started(reservation, now_s)  # Its room is taken from now.
        yield from pacer.add(ticket, reservation, now_s)

    def _end_long_waits(self, now_s: float) -> Iterator[Ticket]:
        limits = self._limits
        soonest_s = min(limits.timeout_s, limits.cache_wait_s or math.inf)
        tickets = (waiter.item for waiter in self._queue)
        for ticket in list(takewhile(lambda each: now_s - each.arrival_s >= soonest_s, tickets)):
            limit_s = limits.cache_wait_s if self._waits_for_cache(ticket) else limits.timeout_s
            if now_s - ticket.arrival_s >= limit_s:
                yield from self._expel(ticket, "queue_timeout", now_s)

    def _shed(self, now_s: float) -> Iterator[Ticket]:
        while len(self._queue) > self._limits.size:
            yield from self._expel(self._queue.least_entitled().item, "queue_full", now_s)

    def _expel(self, ticket: Ticket, why: Refused, now_s: float) -> Iterator[Ticket]:
        """Ends a wait: one for cache by sending the request, and one for the budget by refusal."""
        if self._seating is not None and self._seating.holds(ticket):
            yield from self._place(ticket, self._seating.forced(ticket, now_s), now_s)
        else:
            ticket.refusal = "no_endpoints" if self._has_room(ticket, now_s) is None else why
            self.remove(ticket)
            yield ticket

    def _held_bytes(self) -> int:
        return sum(check.held_bytes for check in (self._seating, self._pacer) if check is not None)

    def _waits_for_cache(self, ticket: Ticket) -> bool:
        return self._seating is not None and self._seating.holds(ticket)
