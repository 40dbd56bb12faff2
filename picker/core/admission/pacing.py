"""Pacing: holds a request briefly while its prefill would push running streams past their target.

A stream that is ahead of the target can bear a stall as long as its lead, plus an allowance that it
is expected to make up later. A request goes when every stream on its pod can bear its prefill, or
when waiting longer would miss its own target for the first token.

The allowance follows the results. While few streams miss, it grows until nothing is held.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from picker.core.admission.fair_queue import FairQueue, Waiter
from picker.core.admission.streams import Streams, prefill_s
from picker.core.admission.ticket import Ticket
from picker.core.router import Reservation, Router
from picker.core.scoring import Pod

# Shares of the target for the first token. A request goes in time to meet the target. One that
# cannot meet it goes in time for P99's limit, which is three times the target.
_DUE_SHARE = 0.9
_LATE_DUE_SHARE = 2.4
_PACE_SHARE = 0.95  # Of the target per token. The rest pays back the allowance.
# These are times, counted in tokens at the target: the allowance's range, and how far behind its
# allowance a stream has to be before we stop holding requests for its sake.
_MIN_ALLOWANCE, _MAX_ALLOWANCE = 8.0, 200.0
_LOST_TOKENS = 50
_AIMED_MISS_SHARE = 0.09  # The targets are for P90.
_GAIN = 0.04  # About the share by which one miss shrinks the allowance.
_LATE_DECAY = 0.005  # The weight of one request in the share that were late.


class Targets(NamedTuple):
    """P90 time to first token, and P90 time per output token."""

    ttft_s: float
    tpot_s: float


@dataclass(slots=True, eq=False)
class _Held:
    ticket: Ticket
    reservation: Reservation
    since_s: float
    prefill_s: float
    builds_on: list[Reservation]  # Held requests that compute part of its prompt, and so go first.


class Pacer:
    """The requests that have a pod and wait to be sent there. It tracks the router's requests."""

    def __init__(self, router: Router, targets: Targets) -> None:
        self._router = router
        self.targets = targets
        self._allowance_tokens = _MAX_ALLOWANCE
        self._late_share = 0.0  # Of recent requests, those sent too late for their first token.
        self._streams: WeakKeyDictionary[Pod, Streams] = WeakKeyDictionary()
        self._lines: dict[Pod, FairQueue[_Held]] = {}
        self._waiters: dict[Ticket, Waiter[_Held]] = {}
        self.held_bytes = 0

    def __len__(self) -> int:
        return len(self._waiters)

    @property
    def tick_s(self) -> float:
        """How often to `release`: once a token, and often enough not to miss a request's time."""
        return min(self.targets.tpot_s, (1 - _DUE_SHARE) * self.targets.ttft_s / 2)

    def started(self, reservation: Reservation, now_s: float) -> None:
        self._streams_on(reservation.pod).start(reservation, now_s)

    def finished(self, reservation: Reservation, served: bool, now_s: float | None) -> None:
        tpot_s = self._streams_on(reservation.pod).finish(reservation, served, now_s)
        if tpot_s is not None:
            # Each miss shrinks the allowance and each success grows it, so it settles where the
            # aimed share of streams miss. Past the pool's capacity, as many may miss as are late
            # for their first token, so that neither target is given up for the other.
            error = max(_AIMED_MISS_SHARE, self._late_share) - (tpot_s > self.targets.tpot_s)
            allowance = self._allowance_tokens * math.exp(_GAIN * error)
            self._allowance_tokens = min(max(allowance, _MIN_ALLOWANCE), _MAX_ALLOWANCE)

    def add(self, ticket: Ticket, reservation: Reservation, now_s: float) -> Iterator[Ticket]:
        """Takes a request that the router holds, and gives those that can go to its pod now."""
        line = self._lines.setdefault(reservation.pod, FairQueue())
        earlier = [waiter.item.reservation for waiter in line]
        builds_on = [each for each in earlier if _builds_on(reservation, each)]
        held = _Held(ticket, reservation, now_s, prefill_s(reservation), builds_on)
        tokens = round(reservation.work.weighted_tokens)
        self._waiters[ticket] = Waiter(held, ticket.priority, ticket.tenant, None, tokens)
        self.held_bytes += ticket.body_bytes
        line.add(self._waiters[ticket])
        return self._release_on(reservation.pod, now_s)

    def remove(self, ticket: Ticket) -> None:
        if waiter := self._waiters.pop(ticket, None):
            self._lines[waiter.item.reservation.pod].remove(waiter)
            self.held_bytes -= ticket.body_bytes

    def release(self, now_s: float) -> Iterator[Ticket]:
        for pod in list(self._lines):
            yield from self._release_on(pod, now_s)

    def _release_on(self, pod: Pod, now_s: float) -> Iterator[Ticket]:
        line, streams = self._lines[pod], self._streams_on(pod)
        if pod.has_left:  # They go with their reservations still held, and have to pick again.
            for held in [waiter.item for waiter in line]:
                self._end_hold(held, now_s)
                yield held.ticket
        while line and (waiter := self._next(line, streams, now_s)):
            held = waiter.item
            line.take(waiter)
            self._end_hold(held, now_s)
            self._router.start(held.reservation, now_s)
            is_late = streams.free_s(now_s) - held.ticket.arrival_s > self.targets.ttft_s
            self._late_share += (is_late - self._late_share) * _LATE_DECAY
            yield held.ticket
        if not line:
            del self._lines[pod]

    def _end_hold(self, held: _Held, now_s: float) -> None:
        self.remove(held.ticket)
        held.ticket.paced_s = now_s - held.since_s

    def _next(self, line: FairQueue[_Held], streams: Streams, now_s: float) -> Waiter[_Held] | None:
        """The first request that is due, or that the streams can bear.

        Until it is due, a request does not pass one of a higher priority.
        """
        free_s, room_s = streams.free_s(now_s), self._room_s(streams, now_s)
        top_priority = -math.inf
        for waiter in line.in_order():
            held = waiter.item
            if any(each.held for each in held.builds_on):
                continue
            top_priority = max(top_priority, waiter.priority)
            if held.prefill_s <= room_s and waiter.priority == top_priority:
                return waiter
            # Its time to first token if it went now, as a share of the target.
            share = (free_s + held.prefill_s - held.ticket.arrival_s) / self.targets.ttft_s
            if _DUE_SHARE <= share <= 1 or share >= _LATE_DUE_SHARE:
                return waiter
        return None

    def _room_s(self, streams: Streams, now_s: float) -> float:
        """The longest stall that all of a pod's streams can bear."""
        tpot_s, allowance = self.targets.tpot_s, self._allowance_tokens
        lost_s = (allowance + _LOST_TOKENS) * tpot_s
        return streams.least_lead_s(_PACE_SHARE * tpot_s, lost_s, now_s) + allowance * tpot_s

    def _streams_on(self, pod: Pod) -> Streams:
        streams = self._streams.get(pod)
        if streams is None:
            streams = self._streams[pod] = Streams()
        return streams


def _builds_on(later: Reservation, earlier: Reservation) -> bool:
    """Whether the later prompt has the first block that the earlier one is to compute."""
    if not (later.pending and earlier.pending):
        return False
    size = earlier.pending.block_size
    block = earlier.candidate.inputs.cached_tokens // size
    ours, theirs = later.pending.prompt.keys(size), earlier.pending.prompt.keys(size)
    return block < min(len(ours), len(theirs)) and ours[block] == theirs[block]
