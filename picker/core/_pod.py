"""One pod as the router sees it, and the requests in flight on it."""

from collections.abc import Sequence
from dataclasses import dataclass

from picker.core._cache import Claim, PodCache
from picker.core._cost import weighted_tokens
from picker.core._decision import Decision, Request
from picker.core._index import Match
from picker.core._load import PodLoad, Work
from picker.core._observations import Handle


@dataclass(slots=True, eq=False)
class Flight:
    """A request's reservation. It lasts until `Router.finish`, however long that takes."""

    decision: Decision
    pod: "Pod"
    work: Work
    claim: Claim | None
    last_key: int | None = None  # Set while we wait for the event that announces it.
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
        self._awaiting: dict[int, list[Flight]] = {}

    def reserve(
        self, request: Request, decision: Decision, match: Match | None, now_s: float
    ) -> Flight:
        tokens = decision.inputs.prompt_tokens
        weighted = weighted_tokens(tokens, decision.chosen.inputs.cached_tokens)
        claim = self.cache.claim(request.prompt, match) if request.prompt and match else None
        flight = Flight(decision, self, Work(tokens, weighted, request.streamed), claim)
        if claim and claim.prompt.exact and claim.claimed:
            flight.last_key = claim.claimed[-1]
            self._awaiting.setdefault(flight.last_key, []).append(flight)
            flight.work.end_is_seen |= self.cache.hears_events and _covers_prompt(claim)
        self.load.start(flight.work, now_s)
        return flight

    def store(
        self, handles: Sequence[Handle], keys: Sequence[int], block_size: int, now_s: float
    ) -> None:
        self.cache.store(handles, keys, block_size)
        if not self._awaiting:
            return
        for key in self._awaiting.keys() & keys:
            for flight in list(self._awaiting[key]):
                self._release(flight, prefilled=True)
                # The event for a prompt's last block is the first token that an unstreamed
                # request never shows.
                if flight.claim and _covers_prompt(flight.claim):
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
        if flight.claim:
            self.cache.release(flight.claim, prefilled=prefilled)
        if flight.last_key is not None:
            waiting = self._awaiting[flight.last_key]
            waiting.remove(flight)
            if not waiting:
                del self._awaiting[flight.last_key]
            flight.last_key = None


def _covers_prompt(claim: Claim) -> bool:
    return len(claim.prompt.keys(claim.block_size)) >= claim.prompt.tokens // claim.block_size
