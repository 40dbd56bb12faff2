"""The router: it is told facts, and it picks and reserves a pod in one synchronous call."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from random import Random

from picker.core._caches import BYTES_PER_BLOCK, Caches, Lookup
from picker.core._cost import RequestInputs, cost_terms
from picker.core._decision import Candidate, Decision, Reason, Request, Spill
from picker.core._load import PodLoad, Work
from picker.core._observations import (
    MetricsScraped,
    ModelsListed,
    Observation,
    PodAdded,
    PodRemoved,
)
from picker.core._pod import Flight, Pod
from picker.core._policies import Policy, cheapest, overflow_policy
from picker.core._prompt import TOKEN_BYTES, Prompt, TokenPrompt, root_key
from picker.core._speed import FleetSpeed, kept_shares

DEFAULT_OVERLOAD_THRESHOLD = 256
DEFAULT_INDEX_MEMORY_MB = 2048

_MAX_STORED_RESPONSES = 100_000
# A request that we cannot read still has to weigh something.
_UNREADABLE_TOKENS = 512
_TYPICAL_DECAY = 0.02


class Router:
    def __init__(
        self,
        rng: Random,
        *,
        policy: Policy = cheapest,
        overload_threshold: int = DEFAULT_OVERLOAD_THRESHOLD,
        max_index_blocks: int = (DEFAULT_INDEX_MEMORY_MB << 20) // BYTES_PER_BLOCK,
        key_seed: int = 0,
    ) -> None:
        self._rng = rng
        self._policy = policy
        self._overload_threshold = overload_threshold
        self._key_seed = key_seed
        self._pods: dict[str, Pod] = {}
        self._adapters: frozenset[str] = frozenset()
        self._stored_responses: OrderedDict[str, str] = OrderedDict()
        self._turn = 0
        self._typical = Work(_UNREADABLE_TOKENS, _UNREADABLE_TOKENS, end_is_seen=False)
        self._speed = FleetSpeed()
        self._caches = Caches(max_index_blocks, key_seed)
        self.index = self._caches.index

    @property
    def pods(self) -> Mapping[str, Pod]:
        return self._pods

    def prompt(
        self,
        content: bytes,
        *,
        tokens: int | None = None,
        model: str | None = None,
        salt: str | None = None,
        exact: bool = True,
    ) -> TokenPrompt:
        adapter = model if model in self._adapters else None
        root = root_key(self._key_seed, adapter, salt, exact=exact)
        length = max(tokens or 0, len(content) // TOKEN_BYTES)
        return TokenPrompt(content, root, tokens=length, exact=exact)

    def observe(self, fact: Observation, now_s: float) -> None:
        pod = self._pods.get(fact.pod)
        if pod is None:
            if isinstance(fact, PodAdded):
                self._add(fact.pod)
            return
        match fact:
            case MetricsScraped():
                pod.load.scraped(fact.metrics, now_s)
                pod.cache.learn_shape(fact.metrics)
            case ModelsListed():
                pod.reports_hits.clear()  # It may have restarted with other flags.
                pod.models = tuple(model.name for model in fact.models if not model.parent)
                pod.adapters = frozenset(model.name for model in fact.models if model.parent)
                self._pool_changed()
            case PodRemoved():
                self._caches.remove(pod.cache)
                del self._pods[fact.pod]
                self._pool_changed()
            case _:
                pod.observe_cache(fact, now_s)

    def route(self, request: Request, now_s: float) -> Flight | None:
        """None when no pod is eligible."""
        pods = self._allowed(request)
        if not pods:
            return None
        found = self._lookup(request)
        decision = self._decide(pods, request, found, now_s)
        pod = self._pods[decision.chosen.pod]
        flight = pod.reserve(request, decision, found.claim(pod.cache) if found else None, now_s)
        self._count(flight)
        return flight

    def preview(self, request: Request, now_s: float) -> Decision | None:
        """What `route` would decide. Nothing is reserved."""
        pods = self._allowed(request)
        return self._decide(pods, request, self._lookup(request), now_s) if pods else None

    def holders(self, prompt: Prompt) -> frozenset[str]:
        """The pods whose events say that they hold the prompt's last block."""
        return frozenset(pod.name for pod in self._pods.values() if pod.cache.has_announced(prompt))

    def first_token(self, flight: Flight, now_s: float) -> None:
        if not flight.finished:
            flight.pod.first_token(flight, now_s)

    def finish(self, flight: Flight, *, served: bool, cached_tokens: int | None = None) -> None:
        """Ends a reservation; a second call does nothing. `served` means that it was prefilled."""
        if not flight.finished:
            flight.finished = True
            flight.pod.finish(flight, served=served, cached_tokens=cached_tokens)

    def move(self, flight: Flight, request: Request, pod: str, now_s: float) -> Flight:
        """Follows a request that the gateway sent to another member of the pool."""
        if pod not in self._pods or pod == flight.pod.name:
            return flight
        self.finish(flight, served=False)
        return self.route(Request(request.prompt, request.streamed, (pod,)), now_s) or flight

    def response_stored(self, response_id: str, pod: str) -> None:
        self._stored_responses[response_id] = pod
        if len(self._stored_responses) > _MAX_STORED_RESPONSES:
            self._stored_responses.popitem(last=False)

    def holder_of(self, response_id: str | None) -> str | None:
        return None if response_id is None else self._stored_responses.get(response_id)

    def _allowed(self, request: Request) -> list[Pod]:
        allowed = request.allowed
        return [pod for pod in self._pods.values() if allowed is None or pod.name in allowed]

    def _lookup(self, request: Request) -> Lookup | None:
        return self._caches.lookup(request.prompt) if request.prompt else None

    def _decide(
        self, pods: list[Pod], request: Request, found: Lookup | None, now_s: float
    ) -> Decision:
        prompt = request.prompt
        inputs = RequestInputs(
            prompt.tokens if prompt else _UNREADABLE_TOKENS, self._speed.s_per_token
        )
        candidates = self._candidates(pods, inputs, found, now_s)
        chosen, reason, spill = self._choose(candidates, request)
        return Decision(chosen, reason, inputs, candidates, spill)

    def _candidates(
        self,
        pods: list[Pod],
        inputs: RequestInputs,
        found: Lookup | None,
        now_s: float,
    ) -> list[Candidate]:
        fleet_intake = sum(pod.intake_tokens for pod in pods)
        fleet_capacity = sum(pod.cache.capacity_tokens for pod in pods)
        scale = fleet_capacity / fleet_intake if fleet_intake >= 1 else 0.0
        candidates = []
        for pod in pods:
            cached_tokens = int(found.cached_tokens[pod.cache.slot]) if found else 0
            turnover = scale * pod.intake_tokens / pod.cache.capacity_tokens
            pod_inputs = pod.load.inputs(cached_tokens, turnover, self._typical, now_s)
            terms = cost_terms(inputs, pod_inputs)
            age_s = pod.load.metrics_age_s(now_s)
            candidates.append(
                Candidate(pod.name, pod_inputs, terms, terms.total_s, pod.last_turn, age_s)
            )
        return candidates

    def _choose(
        self, candidates: list[Candidate], request: Request
    ) -> tuple[Candidate, Reason, Spill | None]:
        if request.response_id is not None:
            # Any other pod would answer 404, so this outranks the overload threshold.
            holder = self.holder_of(request.response_id)
            for candidate in candidates:
                if candidate.pod == holder:
                    return candidate, "stored_response", None
        wanted = self._policy(candidates, request.prompt, self._rng)
        if roomier := self._roomier_than(wanted, candidates):
            chosen = overflow_policy(self._policy)(roomier, request.prompt, self._rng)
            lost_tokens = max(0, wanted.inputs.cached_tokens - chosen.inputs.cached_tokens)
            return chosen, "spill", Spill(wanted.pod, lost_tokens)
        if self._policy is not cheapest:
            return wanted, "baseline", None
        if request.prompt is None:
            return wanted, "unreadable", None
        best = max(candidate.inputs.cached_tokens for candidate in candidates)
        return wanted, "cache" if 0 < best == wanted.inputs.cached_tokens else "load", None

    def _roomier_than(self, wanted: Candidate, candidates: list[Candidate]) -> list[Candidate]:
        limit = self._overload_threshold
        if wanted.inputs.in_flight < limit:
            return []
        roomier = [each for each in candidates if each.inputs.in_flight < limit]
        if roomier or self._pods[wanted.pod].load.in_flight < limit:
            return roomier
        # Scraped load can be out of date; by our own counts the threshold always holds.
        return [each for each in candidates if self._pods[each.pod].load.in_flight < limit]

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
        new_tokens = work.prompt_tokens - flight.decision.chosen.inputs.cached_tokens
        pods = self._pods.values()
        decay = math.exp(-new_tokens / sum(each.cache.capacity_tokens for each in pods))
        kept_if_busy, kept_if_idle = kept_shares(new_tokens, len(pods))
        for each in pods:
            each.intake_tokens *= decay
            each.load.speed.fade(kept_if_busy if each.load.in_flight else kept_if_idle)
        pod.intake_tokens += new_tokens

    def _add(self, name: str) -> None:
        self._pods[name] = Pod(name, self._caches.add(), PodLoad(self._speed))

    def _pool_changed(self) -> None:
        self._adapters = frozenset().union(*(pod.adapters for pod in self._pods.values()))
