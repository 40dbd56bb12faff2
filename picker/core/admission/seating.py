"""Admission by working set: keeps warm conversations warm, and lets cold ones in as room appears.

When long conversations together outgrow the caches, each evicts the others between its turns, and
every turn is computed from the start. It is quicker to serve those that fit while the rest wait.

A turn is warm on a pod that caches most of it, and cold elsewhere. Either kind needs room in the
pod's working set. A warm turn that finds none gives up its seat, so a full pod makes room.

A held request books its size on one pod. Lower priorities find that room taken, so it comes free.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from picker.core.admission.ticket import Ticket
from picker.core.admission.working_set import Chunks, Pauses, Seat, WorkingSet
from picker.core.index import Prompt
from picker.core.router import Reservation, Router
from picker.core.scoring import Decision, Pod, Request

# Shares of a pod's cache. A cold conversation has to leave the others room to grow.
_COLD_FILL = 0.9
_WARM_FILL = 0.94
_SHORT_SHARE = 0.02  # A prompt that adds no more than this is never held.
# A warm turn counts for this share of its length. So on a full pod the shortest conversations are
# the first to give way, and they are the cheapest to compute again.
_WARM_WEIGHT = 0.6
# Where fewer conversations than this come back, there is little to keep warm, and nothing is held.
_MIN_RETURN_SHARE = 0.3


@dataclass(slots=True, eq=False)
class _Claim:
    """A request's need for room."""

    prompt: Prompt
    priority: int
    chunks: dict[int, Chunks] = field(default_factory=dict)  # By block size.
    # These two are as of its last look-up.
    warm_pods: list[Pod] = field(default_factory=list)
    least_tokens: int = 0  # The least that it would add to any pod.
    booked: Pod | None = None  # Where lower priorities give way to it.
    booked_tokens: int = 0

    def chunks_on(self, pod: Pod) -> Chunks:
        size = pod.cache.block_size_for(self.prompt)
        if size not in self.chunks:
            self.chunks[size] = Chunks.of(self.prompt, size)
        return self.chunks[size]


class _Room:
    """One pod's seats, and the tokens that held requests have booked there."""

    def __init__(self, pauses: Pauses) -> None:
        self.seats = WorkingSet(pauses)
        self.bookings: Counter[int] = Counter()  # By priority.

    def taken_tokens(self, above_priority: int, now_s: float) -> int:
        booked = [n for priority, n in self.bookings.items() if priority > above_priority]
        return self.seats.tokens(now_s) + sum(booked)


class Seating:
    """Says which pods have room for a request. It tracks the router's requests.

    Those include what other replicas have sent, but not what they still hold.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self._pauses = Pauses()
        self._rooms: WeakKeyDictionary[Pod, _Room] = WeakKeyDictionary()
        self._seats: dict[Reservation, Seat] = {}
        self._claims: dict[Ticket, _Claim] = {}  # Of the requests that are held.
        # The most room for a cold prompt on any one pod, by the pods allowed and the priority. It
        # holds only at `_most_room_s`, and until a seat or a booking changes.
        self._most_room: dict[tuple[frozenset[str] | None, int], float] = {}
        self._most_room_s = 0.0
        self.held_bytes = 0

    def __len__(self) -> int:
        return len(self._claims)

    def holds(self, ticket: Ticket) -> bool:
        return ticket in self._claims

    def started(self, reservation: Reservation, now_s: float) -> None:
        if reservation.pending and reservation not in self._seats:
            chunks = Chunks.of(reservation.pending.prompt, reservation.pending.block_size)
            seats = self._room(reservation.pod).seats
            seats.drop_continued(chunks, now_s)
            self._seats[reservation] = seats.take_seat(chunks)
            self._most_room.clear()

    def finished(self, reservation: Reservation, served: bool, now_s: float | None) -> None:
        if seat := self._seats.pop(reservation, None):
            seats = self._room(reservation.pod).seats
            if served and now_s is not None:
                seats.answered(seat, now_s)
            else:
                seats.drop(seat)

    def narrowed(self, ticket: Ticket, now_s: float) -> Request | None:
        """The request, to be sent to a pod with room for it. None if it is to be held.

        If it is narrowed to some pods, its record's `candidates`, `pool_size` and
        `best_cached_tokens` cover only those.
        """
        if self._pauses.return_share < _MIN_RETURN_SHARE:
            return ticket.request()
        claim = self._claims.get(ticket)
        if claim and not self._may_fit(ticket, claim, now_s):
            return None
        request = ticket.request()
        decision = self._router.preview(request, now_s) if request.prompt else None
        if not (decision and request.prompt) or decision.reason == "stored_response":
            return request
        is_new, claim = claim is None, claim or _Claim(request.prompt, ticket.priority)
        if is_new:
            self._give_up_seat(claim, decision, now_s)
        best = self._router.pods[decision.chosen.pod]
        is_short = self._added_tokens(claim, best) <= _SHORT_SHARE * best.cache.reach_tokens
        caches_nothing = best.metrics is not None and best.metrics.prefix_caching is False
        if is_short or caches_nothing or self._is_too_long(request.prompt, best, request.allowed):
            return request
        claim.warm_pods = self._warm_pods(claim, decision)
        # Room for a cold prompt goes first to those that wait already.
        is_behind = is_new and self._others_wait(request.allowed, ticket.priority)
        if (best in claim.warm_pods or not is_behind) and self._fits(claim, best, now_s):
            return request
        pods = self._router.decoders(request.allowed)
        offered = claim.warm_pods if is_behind else pods
        if fitting := [pod.name for pod in offered if self._fits(claim, pod, now_s)]:
            return replace(request, allowed=frozenset(fitting))
        claim.least_tokens = min(self._added_tokens(claim, pod) for pod in pods)
        if is_new:
            self._claims[ticket] = claim
            self.held_bytes += ticket.body_bytes
        if claim.booked is None or claim.booked.has_left:
            claim.booked = self._emptiest(pods, claim.priority - 1, now_s)
            claim.booked_tokens = self._added_tokens(claim, claim.booked)
            self._room(claim.booked).bookings[claim.priority] += claim.booked_tokens
        return None

    def forced(self, ticket: Ticket, now_s: float) -> Request:
        """A held request that can wait no longer, to be sent where it will push out the least."""
        request = ticket.request()
        if not (pods := self._router.decoders(request.allowed)):
            return request
        pods = [pod for pod in self._claims[ticket].warm_pods if pod in pods] or pods
        pod = self._emptiest(pods, ticket.priority, now_s)
        return replace(request, allowed=frozenset([pod.name]))

    def remove(self, ticket: Ticket) -> None:
        if claim := self._claims.pop(ticket, None):
            self.held_bytes -= ticket.body_bytes
            if claim.booked:
                self._room(claim.booked).bookings -= Counter({claim.priority: claim.booked_tokens})
                self._most_room.clear()

    def _is_too_long(self, prompt: Prompt, best: Pod, allowed: Collection[str] | None) -> bool:
        """Whether no pod's cache could hold it. The engine will refuse it, which needs no wait."""
        return prompt.tokens > best.cache.capacity_tokens and all(
            prompt.tokens > pod.cache.capacity_tokens for pod in self._router.decoders(allowed)
        )

    def _others_wait(self, allowed: Collection[str] | None, priority: int) -> bool:
        """Whether a request of this priority or a higher one is held for any of these pods."""
        return any(
            claim.priority >= priority
            and (allowed is None or (claim.booked is not None and claim.booked.name in allowed))
            for claim in self._claims.values()
        )

    def _may_fit(self, ticket: Ticket, claim: _Claim, now_s: float) -> bool:
        """Whether a held request is worth a new look-up. This is asked often, and is quick."""
        allowed = ticket.allowed()
        pods = self._router.decoders(allowed)
        if not pods or (claim.booked and claim.booked.has_left):
            return True  # It has nothing to wait for, or has to book again.
        if self._most_room_s != now_s:
            self._most_room_s, self._most_room = now_s, {}
        key = None if allowed is None else frozenset(allowed), claim.priority
        if key not in self._most_room:
            self._most_room[key] = max(self._cold_room(pod, claim.priority, now_s) for pod in pods)
        if claim.least_tokens > self._most_room[key]:
            pods = claim.warm_pods
        return any(self._fits(claim, pod, now_s) for pod in pods)

    def _cold_room(self, pod: Pod, priority: int, now_s: float) -> float:
        taken, size = self._room(pod).taken_tokens(priority, now_s), pod.cache.reach_tokens
        return math.inf if _is_all_but_empty(taken, size) else _COLD_FILL * size - taken

    def _fits(self, claim: _Claim, pod: Pod, now_s: float) -> bool:
        taken, size = self._room(pod).taken_tokens(claim.priority, now_s), pod.cache.reach_tokens
        weight, fill = (_WARM_WEIGHT, _WARM_FILL) if pod in claim.warm_pods else (1, _COLD_FILL)
        needed = weight * self._added_tokens(claim, pod)
        return taken + needed <= fill * size or _is_all_but_empty(taken, size)

    def _emptiest(self, pods: Iterable[Pod], above_priority: int, now_s: float) -> Pod:
        def fill(pod: Pod) -> float:
            return self._room(pod).taken_tokens(above_priority, now_s) / pod.cache.reach_tokens

        return min(pods, key=fill)

    def _warm_pods(self, claim: _Claim, decision: Decision) -> list[Pod]:
        """The pods that cache half of what the prompt would add to their working sets."""
        warm = []
        for candidate in decision.candidates:
            pod = self._router.pods[candidate.pod]
            missing = claim.prompt.tokens - candidate.held_tokens
            if 2 * missing <= self._added_tokens(claim, pod):
                warm.append(pod)
        return warm

    def _give_up_seat(self, claim: _Claim, decision: Decision, now_s: float) -> None:
        """Frees the seat of the conversation's last turn. The new turn has to win one again."""
        for candidate in decision.candidates:
            if candidate.held_tokens:
                pod = self._router.pods[candidate.pod]
                self._room(pod).seats.drop_continued(claim.chunks_on(pod), now_s)

    def _added_tokens(self, claim: _Claim, pod: Pod) -> int:
        return self._room(pod).seats.added_tokens(claim.chunks_on(pod))

    def _room(self, pod: Pod) -> _Room:
        room = self._rooms.get(pod)
        if room is None:
            room = self._rooms[pod] = _Room(self._pauses)
        return room


def _is_all_but_empty(taken_tokens: int, cache_tokens: int) -> bool:
    """Such a pod takes a prompt of any length, or the longest would never fit."""
    return taken_tokens <= (1 - _COLD_FILL) * cache_tokens
