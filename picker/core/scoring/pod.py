"""One pod as the router sees it, and the requests in flight on it."""

import math
from dataclasses import dataclass

from picker.core.facts import (
    BlocksRemoved,
    CacheCleared,
    EventsLost,
    Observation,
    PodMetrics,
    Role,
)
from picker.core.health import Health
from picker.core.index.keys import Prompt
from picker.core.index.pending import Claim
from picker.core.index.pod_cache import PodCache
from picker.core.index.trust import LOW_TRUST, NO_TRUST, revised
from picker.core.scoring.adapters import AdapterSlots
from picker.core.scoring.cost import weighted_tokens
from picker.core.scoring.decision import Candidate, Decision
from picker.core.scoring.load import PodLoad, Work

# The rest of the cache is for the output of the requests that are running.
_FULL_KV_USAGE = 0.9


@dataclass(slots=True, eq=False)
class Flight:
    """A request's reservation. It lasts until `Router.finish`, however long that takes."""

    decision: Decision
    priced: Candidate
    pod: "Pod"
    prompt: Prompt | None
    streamed: bool
    work: Work
    claim: Claim | None = None
    believed_tokens: int = 0  # What the index said that the pod holds, before any distrust.
    evictions: int = 0  # The pod's count at the pick.
    adapter: str | None = None
    adopted: bool = False  # Another replica sent it.
    prefill: "Flight | None" = None  # Its reservation on a prefill pod.
    finished: bool = False

    @property
    def split(self) -> bool:
        return bool(self.priced.inputs.fetched_tokens) and self.priced.tier is None


def work_of(priced: Candidate, prompt_tokens: int, streamed: bool) -> Work:
    inputs = priced.inputs
    spared = inputs.cached_tokens - priced.unusable_tokens + inputs.fetched_tokens
    return Work(prompt_tokens, weighted_tokens(prompt_tokens, spared), streamed)


class Pod:
    def __init__(self, name: str, cache: PodCache, load: PodLoad, changed: set["Pod"]) -> None:
        """The pod adds itself to `changed` whenever its load or trust has."""
        self.name = name
        self.cache = cache
        self.load = load
        self.health = Health()
        self.adapter_slots = AdapterSlots()
        self.role: Role = "both"
        self.rank: int | None = None
        self.models: tuple[str, ...] = ()
        self.adapters: frozenset[str] = frozenset()
        self.reports_hits: set[str] = set()  # The routes on which it has given a cached count.
        self.trust = 1.0
        self.last_turn = 0
        self._adopted = 0
        self._evictions = 0
        self._claimants: dict[Claim, Flight] = {}
        self._changed = changed
        changed.add(self)

    @property
    def own_in_flight(self) -> int:
        return self.load.in_flight - self._adopted

    def wait_s(self, typical: Work, max_requests: int, now_s: float) -> float:
        """Endless on a full pod: nothing tells when one of its requests will end."""
        load = self.load
        if load.requests(now_s) >= max_requests:
            return math.inf
        if load.kv_usage(self.cache.capacity_tokens, now_s) > _FULL_KV_USAGE:
            return math.inf
        return load.wait_s(typical, now_s)

    def start(self, flight: Flight, now_s: float) -> None:
        if claim := flight.claim:
            self._claimants[claim] = flight
            flight.work.end_is_seen |= self.cache.hears_events and claim.shows_first_token
        if flight.adapter:
            self.adapter_slots.start(flight.adapter)
        if not self.load.in_flight:
            self.health.excuse_silence(now_s)  # It was idle.
        flight.evictions = self._evictions
        self._adopted += flight.adopted
        self.load.start(flight.work, now_s, prefills=not flight.split)
        self._changed.add(self)

    def scraped(self, metrics: PodMetrics, now_s: float) -> None:
        before = self.load.metrics
        if before is None or _work_done(before) != _work_done(metrics):
            self.health.progress_s = now_s
        self.load.scraped(metrics, now_s)
        self.cache.learn_shape(metrics)
        self._changed.add(self)

    def observe_cache(self, fact: Observation, now_s: float) -> None:
        if isinstance(fact, CacheCleared):
            self.trust = 1.0  # The entries that lost it are gone.
            self._changed.add(self)
        elif not isinstance(fact, EventsLost):  # Both can be our own inference.
            self.health.progress_s = now_s
            self._evictions += isinstance(fact, BlocksRemoved)
        for claim in self.cache.observe(fact):
            flight = self._claimants[claim]
            self._release(flight, prefilled=True)
            # The event for a prompt's last block is the first token that an unstreamed request
            # never shows.
            if claim.shows_first_token:
                self.load.prefilled(flight.work, now_s)
                self._changed.add(self)

    def first_token(self, flight: Flight, now_s: float) -> None:
        self.health.progress_s = now_s
        self._release(flight, prefilled=True)
        self.load.prefilled(flight.work, now_s)
        self._changed.add(self)

    def finish(self, flight: Flight, *, served: bool, cached_tokens: int | None) -> None:
        self._release(flight, prefilled=served)
        self.load.finish(flight.work)
        self._adopted -= flight.adopted
        if flight.adapter:
            self.adapter_slots.finish(flight.adapter)
        if not flight.split:  # After a remote prefill, the count is the other pod's.
            self.judge(flight, cached_tokens)
        self._changed.add(self)

    def judge(self, flight: Flight, reported: int | None) -> None:
        """Holds the hit that it reported against the one that we believed in."""
        claim = flight.claim
        if claim is None or reported is None:
            return
        self._changed.add(self)
        # What follows an image is counted in estimated tokens, which no report can contradict.
        believed = min(flight.believed_tokens, claim.announceable_depth * claim.block_size)
        self.cache.correct(claim, believed, reported)
        if reported < believed:
            # The blocks can have been there, and gone while the request queued.
            if flight.priced.inputs.in_flight and flight.evictions != self._evictions:
                return
            if self.cache.is_hybrid and not self.cache.window:
                return  # The prediction was only an upper bound.
        before, self.trust = self.trust, revised(self.trust, believed, reported)
        if self.trust < NO_TRUST <= before:
            self.cache.clear()
        elif self.trust < LOW_TRUST <= before:
            self.cache.doubt()

    def _release(self, flight: Flight, *, prefilled: bool) -> None:
        if flight.claim and self._claimants.pop(flight.claim, None):
            self.cache.release(flight.claim, prefilled=prefilled)


def _work_done(metrics: PodMetrics) -> tuple[int | None, int | None]:
    return metrics.prompt_tokens_total, metrics.output_tokens_total
