"""The router: it is told facts, and it picks and reserves a pod in one synchronous call."""

import math
from collections import OrderedDict
from collections.abc import Collection, Mapping
from random import Random
from typing import Protocol

from picker.core.facts import (
    AdaptersLoaded,
    BlocksRemoved,
    MetricsScraped,
    ModelsListed,
    Observation,
    PodAdded,
    PodPlaced,
    PodRemoved,
    TokensStored,
)
from picker.core.index.keys import TOKEN_BYTES, Prompt, TokenPrompt, root_key
from picker.core.index.lookup import BYTES_PER_BLOCK, Caches
from picker.core.scoring.cost import RequestInputs
from picker.core.scoring.decision import Candidate, Decision, Reason, Request
from picker.core.scoring.fading import Fading
from picker.core.scoring.groups import Group, Groups
from picker.core.scoring.load import PodLoad, Work
from picker.core.scoring.load_table import Board
from picker.core.scoring.pod import Flight, Pod, work_of
from picker.core.scoring.policies import Policy, cheapest
from picker.core.scoring.scorer import Pricing
from picker.core.scoring.selector import Chooser
from picker.core.scoring.speed import FleetSpeed, PodSpeed, kept_shares
from picker.core.scoring.split import Split, after_prefill_on

DEFAULT_OVERLOAD_THRESHOLD = 256
DEFAULT_INDEX_MEMORY_MB = 2048

_MAX_STORED_RESPONSES = 100_000
# A request that we cannot read still has to weigh something.
_UNREADABLE_TOKENS = 512
_TYPICAL_DECAY = 0.02


class FlightListener(Protocol):
    """Hears of this router's own requests, and not of those that it adopted."""

    def started(self, flight: Flight) -> None: ...

    def first_token(self, flight: Flight) -> None: ...

    def finished(self, flight: Flight, served: bool, cached_tokens: int | None) -> None: ...

    def response_stored(self, response_id: str, pod: str) -> None: ...


class Router:
    def __init__(
        self,
        rng: Random,
        *,
        policy: Policy = cheapest,
        overload_threshold: int = DEFAULT_OVERLOAD_THRESHOLD,
        split: Split = "auto",
        max_index_blocks: int = (DEFAULT_INDEX_MEMORY_MB << 20) // BYTES_PER_BLOCK,
        key_seed: int = 0,
    ) -> None:
        self._key_seed = key_seed
        self._pods: dict[str, Pod] = {}
        self._groups = Groups(self._pods)
        self._adapters: frozenset[str] = frozenset()
        self._stored_responses: OrderedDict[str, str] = OrderedDict()
        self._turn = 0
        self._typical = Work(_UNREADABLE_TOKENS, _UNREADABLE_TOKENS, end_is_seen=False)
        self._speed = FleetSpeed()
        self._fading = Fading()
        self._board = Board(self._speed, self._fading)
        self._caches = Caches(max_index_blocks, key_seed)
        self.index = self._caches.index
        self.chooser = Chooser(self._pods, rng, policy, overload_threshold, split)
        self.listener: FlightListener | None = None
        self.pool_version = 0  # Rises when members, or what they serve, change.

    @property
    def pods(self) -> Mapping[str, Pod]:
        return self._pods

    @property
    def stored_responses(self) -> Mapping[str, str]:
        return self._stored_responses

    def prompt(
        self,
        content: bytes,
        *,
        tokens: int | None = None,
        model: str | None = None,
        salt: str | None = None,
        exact: bool = True,
        tail: bytes = b"",
    ) -> TokenPrompt:
        root = root_key(self._key_seed, self._adapter(model), salt, exact=exact)
        length = max(tokens or 0, (len(content) + len(tail)) // TOKEN_BYTES)
        return TokenPrompt(content, root, tokens=length, exact=exact, tail=tail)

    def observe(self, fact: Observation, now_s: float) -> None:
        pod = self._pods.get(fact.pod)
        if pod is None:
            if isinstance(fact, PodAdded):
                self._add(fact.pod)
            return
        match fact:
            case TokensStored() | BlocksRemoved():  # By far the commonest, so they come first.
                pod.observe_cache(fact, now_s)
            case MetricsScraped():
                capacity_tokens = pod.cache.capacity_tokens
                pod.scraped(fact.metrics, now_s)
                if capacity_tokens != pod.cache.capacity_tokens:
                    self._groups.forget()
            case AdaptersLoaded():
                pod.adapter_slots.scraped(fact.names, fact.slots)
            case ModelsListed():
                pod.reports_hits.clear()  # It may have restarted with other flags.
                pod.models = tuple(model.name for model in fact.models if not model.parent)
                pod.adapters = frozenset(model.name for model in fact.models if model.parent)
                pod.adapter_slots.keep_only(pod.adapters)
                self._pool_changed()
            case PodPlaced():
                pod.role, pod.rank = fact.role, fact.rank
                self._pool_changed()
            case PodRemoved():
                self._remove(pod)
            case PodAdded():
                pass
            case _:
                pod.observe_cache(fact, now_s)

    def route(self, request: Request, now_s: float) -> Flight | None:
        """None when no pod is eligible."""
        pricing = self._pricing(request, now_s)
        decision = self._decide(request, pricing)
        if decision is None:
            return None
        flight = self._reserve(request, pricing, decision, decision.chosen)
        if decision.prefill:
            flight.prefill = self._reserve(request, pricing, decision, decision.prefill)
        return flight

    def adopt(
        self,
        pod: str,
        prompt: Prompt | None,
        streamed: bool,
        now_s: float,
        *,
        cached_tokens: int | None = None,
        split: bool = False,
        model: str | None = None,
    ) -> Flight | None:
        """Counts a request that another replica sent, with the hit that it expected there.

        Our own look-up can come after the pod has announced that very prompt.
        """
        request = Request(prompt, streamed, model=model)
        return self._place(request, pod, now_s, adopted=True, split=split, hit=cached_tokens)

    def place(self, request: Request, pod: str, now_s: float) -> Flight | None:
        """Counts a request of ours that the proxy sent to this pod. None if it is no member."""
        return self._place(request, pod, now_s)

    def preview(self, request: Request, now_s: float) -> Decision | None:
        """What `route` would decide. Nothing is reserved."""
        return self._decide(request, self._pricing(request, now_s))

    def has_room(self, allowed: Collection[str], budget_s: float, now_s: float) -> bool | None:
        """Whether some pod's predicted wait is within the budget. None when there is no pod."""
        group, limit = self._groups.of(allowed), self.chooser.overload_threshold
        if not group.pods:
            return None
        stages = [group.decoders.pods]  # An idle prefill pod is no room: it cannot answer alone.
        if self.chooser.split == "always" and group.prefillers.pods:
            stages.append(group.prefillers.pods)
        return all(
            any(pod.wait_s(self._typical, limit, now_s) <= budget_s for pod in pods)
            for pods in stages
        )

    def holders(self, prompt: Prompt) -> frozenset[str]:
        """The pods whose events say that they hold the prompt's last block."""
        return frozenset(pod.name for pod in self._pods.values() if pod.cache.has_announced(prompt))

    def prefilled_remotely(self, flight: Flight, now_s: float) -> None:
        if flight.prefill:
            self.first_token(flight.prefill, now_s)
            self.finish(flight.prefill, served=True)

    def first_token(self, flight: Flight, now_s: float) -> None:
        if flight.finished:
            return
        self.prefilled_remotely(flight, now_s)
        flight.pod.first_token(flight, now_s)
        if self.listener and not flight.adopted:
            self.listener.first_token(flight)

    def finish(self, flight: Flight, *, served: bool, cached_tokens: int | None = None) -> None:
        """Ends a reservation; a second call does nothing. `served` means that it was prefilled."""
        if flight.finished:
            return
        flight.finished = True
        if flight.prefill:
            self.finish(flight.prefill, served=served)
            flight.prefill.pod.judge(flight.prefill, cached_tokens)
        flight.pod.finish(flight, served=served, cached_tokens=cached_tokens)
        if self.listener and not flight.adopted:
            self.listener.finished(flight, served, cached_tokens)

    def move(self, flight: Flight, request: Request, pod: str, now_s: float) -> Flight:
        """Follows a request that the proxy sent to another member of the pool."""
        if pod not in self._pods or pod == flight.pod.name:
            return flight
        prefill, flight.prefill = flight.prefill, None
        self.finish(flight, served=False)
        moved = self._place(request, pod, now_s, split=flight.split) or flight
        moved.prefill = prefill
        return moved

    def response_stored(self, response_id: str, pod: str, *, adopted: bool = False) -> None:
        self._stored_responses[response_id] = pod
        if len(self._stored_responses) > _MAX_STORED_RESPONSES:
            self._stored_responses.popitem(last=False)
        if self.listener and not adopted:
            self.listener.response_stored(response_id, pod)

    def holder_of(self, response_id: str | None) -> str | None:
        return None if response_id is None else self._stored_responses.get(response_id)

    def _adapter(self, model: str | None) -> str | None:
        return model if model in self._adapters else None

    def _pricing(self, request: Request, now_s: float) -> Pricing:
        prompt = request.prompt
        tokens = prompt.tokens if prompt else _UNREADABLE_TOKENS
        return Pricing(
            RequestInputs(tokens, self._speed.s_per_token),
            self._caches.lookup(prompt) if prompt else None,
            self._adapter(request.model),
            *(self._board, self._fading, self._typical, now_s),
        )

    def _decide(self, request: Request, pricing: Pricing) -> Decision | None:
        group = self._groups.of(request.allowed)
        if not group.pods:
            return None
        holder = self._pods.get(self.holder_of(request.response_id) or "")
        if holder is not None and holder in group.pods:
            # Any other pod would answer 404, so this outranks the overload threshold.
            return _forced(pricing.candidate(holder, group), "stored_response", pricing)
        decoders = group.decoders
        return self.chooser.decide(request, pricing, decoders, self._prefillers(request, decoders))

    def _prefillers(self, request: Request, decoders: Group) -> Group | None:
        only_prefillers_left = decoders.pods[0].role == "prefill"
        if not request.prompt or self.chooser.split == "never" or only_prefillers_left:
            return None
        prefillers = self._groups.of(request.prefill_allowed).prefillers
        return prefillers if prefillers.pods else None

    def _place(
        self,
        request: Request,
        name: str,
        now_s: float,
        *,
        adopted: bool = False,
        split: bool = False,
        hit: int | None = None,
    ) -> Flight | None:
        if (pod := self._pods.get(name)) is None:
            return None
        pricing = self._pricing(request, now_s)
        if pricing.found and hit is not None:
            pricing.told_tokens = min(hit, pricing.request.prompt_tokens)
        vary = after_prefill_on(None, pricing) if split else None
        decision = _forced(pricing.candidate(pod, self._groups.of(None), vary), "load", pricing)
        return self._reserve(request, pricing, decision, decision.chosen, adopted=adopted)

    def _reserve(
        self,
        request: Request,
        pricing: Pricing,
        decision: Decision,
        priced: Candidate,
        *,
        adopted: bool = False,
    ) -> Flight:
        pod = self._pods[priced.pod]
        work = work_of(priced, pricing.request.prompt_tokens, request.streamed)
        flight = Flight(decision, priced, pod, request.prompt, request.streamed, work)
        flight.adapter, flight.adopted = pricing.adapter, adopted
        if pricing.found:
            flight.believed_tokens = pricing.believed_tokens(pod)
            flight.claim = pricing.found.claim(pod.cache)
        pod.start(flight, pricing.now_s)
        self._count(flight)
        if self.listener and not adopted:
            self.listener.started(flight)
        return flight

    def _count(self, flight: Flight) -> None:
        pod, work, typical = flight.pod, flight.work, self._typical
        self._turn += 1
        pod.last_turn = self._turn
        if work.prompt_tokens > pod.cache.capacity_tokens:
            return  # The engine will refuse it, and it would skew the averages for long.
        typical.prompt_tokens += round(
            (work.prompt_tokens - typical.prompt_tokens) * _TYPICAL_DECAY
        )
        typical.weighted_tokens += (work.weighted_tokens - typical.weighted_tokens) * _TYPICAL_DECAY
        # Intake fades over the time that the fleet takes to fill its caches once.
        new_tokens = work.prompt_tokens - flight.priced.inputs.cached_tokens
        kept_intake = math.exp(-new_tokens / self._groups.of(None).capacity_tokens)
        self._fading.fade(kept_intake, *kept_shares(new_tokens, len(self._pods)))
        self._fading.intake_tokens[pod.cache.slot] += new_tokens

    def _add(self, name: str) -> None:
        cache = self._caches.add()
        load = PodLoad(PodSpeed(self._speed, self._fading, cache.slot))
        pod = self._pods[name] = Pod(name, cache, load, self._board.changed)
        self._board.add(pod)
        self._pool_changed()

    def _remove(self, pod: Pod) -> None:
        del self._pods[pod.name]
        self._caches.remove(pod.cache)
        self._board.remove(pod)
        pod.load.speed.retire()
        self._pool_changed()

    def _pool_changed(self) -> None:
        self.pool_version += 1
        self._groups.forget()
        self._adapters = frozenset().union(*(pod.adapters for pod in self._pods.values()))


def _forced(candidate: Candidate, reason: Reason, pricing: Pricing) -> Decision:
    return Decision(candidate, reason, pricing.request, [candidate], 1)
