"""One pod as the router sees it, and the requests in flight on it."""

from dataclasses import dataclass

from picker.core._cache import Claim, PodCache
from picker.core._cost import weighted_tokens
from picker.core._decision import Decision, Request
from picker.core._load import PodLoad, Work
from picker.core._observations import Observation


@dataclass(slots=True, eq=False)
class Flight:
    """A request's reservation. It lasts until `Router.finish`, however long that takes."""

    decision: Decision
    pod: "Pod"
    work: Work
    claim: Claim | None
    finished: bool = False


class Pod:
    def __init__(self, name: str, cache: PodCache, load: PodLoad) -> None:
        self.name = name
        self.cache = cache
        self.load = load
        self.models: tuple[str, ...] = ()
        self.adapters: frozenset[str] = frozenset()
        self.reports_hits: set[str] = set()  # The routes on which it has given a cached count.
        self.last_turn = 0
        self.intake_tokens = 0.0  # New tokens sent here, decayed.
        self._claimants: dict[Claim, Flight] = {}

    def reserve(
        self, request: Request, decision: Decision, claim: Claim | None, now_s: float
    ) -> Flight:
        tokens = decision.inputs.prompt_tokens
        weighted = weighted_tokens(tokens, decision.chosen.inputs.cached_tokens)
        flight = Flight(decision, self, Work(tokens, weighted, request.streamed), claim)
        if claim:
            self._claimants[claim] = flight
            flight.work.end_is_seen |= self.cache.hears_events and claim.shows_first_token
        self.load.start(flight.work, now_s)
        return flight

    def observe_cache(self, fact: Observation, now_s: float) -> None:
        for claim in self.cache.observe(fact):
            flight = self._claimants[claim]
            self._release(flight, prefilled=True)
            # The event for a prompt's last block is the first token that an unstreamed request
            # never shows.
            if claim.shows_first_token:
                self.load.prefilled(flight.work, now_s)

    def first_token(self, flight: Flight, now_s: float) -> None:
        self._release(flight, prefilled=True)
        self.load.prefilled(flight.work, now_s)

    def finish(self, flight: Flight, *, served: bool, cached_tokens: int | None) -> None:
        self._release(flight, prefilled=served)
        self.load.finish(flight.work)
        predicted = flight.decision.chosen.inputs.cached_tokens
        if flight.claim and cached_tokens is not None and cached_tokens < predicted:
            self.cache.correct(flight.claim, predicted, cached_tokens)

    def _release(self, flight: Flight, *, prefilled: bool) -> None:
        if flight.claim and self._claimants.pop(flight.claim, None):
            self.cache.release(flight.claim, prefilled=prefilled)
