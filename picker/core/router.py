"""The router: it is told facts, and it picks and reserves a pod in one synchronous call.

A request's life is `prompt` (its keys), `route` (look-up, cost, choice and reservation),
`first_token` and `finish`. All else that is known of the pool comes in through `observe`.
"""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol

from picker.core import facts
from picker.core.index import (
    BYTES_PER_BLOCK,
    TOKEN_BYTES,
    KeyCache,
    PendingBlocks,
    PrefixIndex,
    Prompt,
    TokenPrompt,
    apply_event,
    check_hit,
    judge_events,
    root_key,
)
from picker.core.scoring import (
    Candidate,
    Decision,
    LoadTable,
    Pod,
    PodGroups,
    Policy,
    Request,
    Scorer,
    Selector,
    Split,
    Work,
    cheapest,
    weighted_tokens,
)

DEFAULT_INDEX_MEMORY_MB = 2048

_MAX_STORED_RESPONSES = 100_000


@dataclass(slots=True, eq=False)
class Reservation:
    """A request that counts against a pod. It lasts until `Router.finish`, however long that is."""

    decision: Decision
    candidate: Candidate  # This pod's score: the decision's chosen pod, or its prefill pod.
    pod: Pod
    prompt: Prompt | None
    streamed: bool
    work: Work
    adapter: str | None
    adopted: bool  # Another replica sent it.
    evictions: int  # The pod's count at the pick.
    pending: PendingBlocks | None = None
    believed_tokens: int = 0  # The hit that the index predicted, before any distrust.
    sequences: tuple[int, int, bool] = (1, 0, False)  # As in `Request`, with the two after it.
    prefill: "Reservation | None" = None  # Its reservation on a prefill pod.
    held: bool = False  # It has its pod, and has yet to be sent there.
    finished: bool = False

    @property
    def split(self) -> bool:
        """Whether another pod prefills for this one."""
        return bool(self.candidate.inputs.fetched_tokens) and self.candidate.tier is None


class ReservationListener(Protocol):
    """Hears of this router's own requests, and not of those that it adopted."""

    def started(self, reservation: Reservation, /) -> None: ...

    def first_token(self, reservation: Reservation, /) -> None: ...

    def finished(self, reservation: Reservation, served: bool, hit: int | None, /) -> None: ...

    def response_stored(self, response_id: str, pod: str) -> None: ...


class Tracker(Protocol):
    """Follows every request on the pods, whichever replica sent it."""

    def started(self, reservation: Reservation, now_s: float, /) -> None: ...

    def finished(self, reservation: Reservation, served: bool, now_s: float | None, /) -> None: ...


class Router:
    """The pool, its prefix index, and the requests in flight on it."""

    def __init__(
        self,
        rng: Random,
        *,
        policy: Policy = cheapest,
        overload_threshold: int | None = None,
        split: Split = "auto",
        max_index_blocks: int = (DEFAULT_INDEX_MEMORY_MB << 20) // BYTES_PER_BLOCK,
        key_seed: int = 0,
    ) -> None:
        self._pods: dict[str, Pod] = {}
        self._groups = PodGroups(self._pods)
        self._adapters: frozenset[str] = frozenset()
        self._stored_responses: OrderedDict[str, str] = OrderedDict()
        self._work_of: dict[PendingBlocks, Work] = {}  # For each open reservation.
        self._turn = 0
        self._table = LoadTable()
        self._key_cache = KeyCache()
        self.pods: Mapping[str, Pod] = self._pods
        self.stored_responses: Mapping[str, str] = self._stored_responses
        self.index = PrefixIndex(max_index_blocks, key_seed)
        self.selector = Selector(self._pods, rng, policy, overload_threshold, split)
        self.listener: ReservationListener | None = None
        self.trackers: Sequence[Tracker] = ()
        self.pool_version = 0  # Rises when members, or what they serve, change.

    # One request, from its keys to its end.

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
        """A prompt whose keys are rooted in this router's secret, the adapter and the salt."""
        seed = self.index.key_seed
        root = root_key(seed, self._adapter(model), salt, exact=exact)
        length = max(tokens or 0, (len(content) + len(tail)) // TOKEN_BYTES)
        return TokenPrompt(
            content, root, tokens=length, exact=exact, tail=tail, seed=seed, cache=self._key_cache
        )

    def route(self, request: Request, now_s: float, *, hold: bool = False) -> Reservation | None:
        """Picks a pod and reserves it. None when no pod is eligible.

        With `hold`, the request is not sent until `start`. A split one is never held.
        """
        scorer = self._scorer(request, now_s)
        decision = self._decide(request, scorer)
        if decision is None:
            return None
        reservation = self._reserve(request, scorer, decision, decision.chosen)
        if hold and not decision.prefill:
            reservation.held = True
            self._turn += 1
            reservation.pod.load.hold(reservation.work, self._turn)
        else:
            self.start(reservation, now_s)
        if decision.prefill:
            reservation.prefill = self._reserve(request, scorer, decision, decision.prefill)
            self.start(reservation.prefill, now_s)
        return reservation

    def _scorer(self, request: Request, now_s: float) -> Scorer:
        scorer = Scorer(self.index, self._table, request.prompt, now_s)
        scorer.adapter = self._adapter(request.model)
        if request.skips_cache:
            scorer.peer_hit_tokens = 0
        return scorer

    def _decide(self, request: Request, scorer: Scorer) -> Decision | None:
        group = self._groups.of(request.allowed)
        if not group.pods:
            return None
        holder = self._pods.get(self.pod_with_response(request.response_id) or "")
        if holder is not None and holder in group.pods:
            # Any other pod would answer 404, so this outranks the overload threshold.
            chosen = scorer.candidate(holder, group)
            return Decision(chosen, "stored_response", scorer.request, [chosen], 1)
        decoders, prefillers = group.decoders, None
        if request.prompt and self.selector.split != "never" and decoders.pods[0].role != "prefill":
            prefillers = self._groups.of(request.prefill_allowed).prefillers
        return self.selector.decide(request, scorer, decoders, prefillers)

    def _reserve(
        self,
        request: Request,
        scorer: Scorer,
        decision: Decision,
        candidate: Candidate,
        adopted: bool = False,
    ) -> Reservation:
        """Marks the prompt's blocks as pending on the pod, so that later picks count on them."""
        pod, inputs = self._pods[candidate.pod], candidate.inputs
        cache, adapter, tokens = pod.cache, scorer.adapter, scorer.request.prompt_tokens
        spared = inputs.cached_tokens - candidate.unusable_tokens + inputs.fetched_tokens
        work = Work(tokens, weighted_tokens(tokens, spared), end_is_seen=request.streamed)
        asked = request.prompt, request.streamed, work, adapter
        reservation = Reservation(decision, candidate, pod, *asked, adopted, cache.evictions)
        if request.sequences > 1:
            work.add_sequences(request.sequences - 1, request.other_tokens, request.skips_cache)
            reservation.sequences = request.sequences, request.other_tokens, request.skips_cache
        if lookup := scorer.lookup:
            reservation.believed_tokens = scorer.believed_tokens(pod)
            pending = reservation.pending = cache.reserve(lookup.prompt, lookup.keys_for(cache))
            self._work_of[pending] = work
            work.end_is_seen |= pod.routed_cache.hears_events and pending.shows_first_token
            if cache.audit.under_review:
                judge_events(cache, None)  # Before this request evicts any of them.
        if adapter:
            pod.adapter_slots.start(adapter)
        # The engine will refuse a longer prompt, which would skew the averages for long.
        if tokens <= cache.capacity_tokens:
            pool = len(self._pods), self._groups.of(None).capacity_tokens
            self._table.averages.note_request(tokens, work.weighted_tokens)
            self._table.averages.note_intake(cache.slot, tokens - inputs.cached_tokens, *pool)
        return reservation

    def start(self, reservation: Reservation, now_s: float) -> None:
        """Counts a request as sent to its pod."""
        pod, work = reservation.pod, reservation.work
        if reservation.held:
            reservation.held = False
            pod.load.unhold(work)
            if reservation.pending not in pod.cache.pending.open:  # Its event has come and gone.
                work.end_is_seen = reservation.streamed
        if not pod.in_flight:
            pod.health.excuse_silence(now_s)  # It was idle.
        pod.own_in_flight += not reservation.adopted
        self._turn += 1
        pod.load.start(work, self._turn, now_s, prefills=not reservation.split)
        for tracker in self.trackers:
            tracker.started(reservation, now_s)
        if self.listener and not reservation.adopted:
            self.listener.started(reservation)

    def first_token(self, reservation: Reservation, now_s: float) -> None:
        """Notes that the prompt is prefilled: it leaves the pod's queue, and its blocks stay."""
        if reservation.finished:
            return
        self.prefilled_remotely(reservation, now_s)
        pod = reservation.pod
        pod.health.progress_s = now_s
        if reservation.pending:
            pod.cache.release(reservation.pending, prefilled=True)
        pod.load.prefilled(reservation.work, now_s)
        if self.listener and not reservation.adopted:
            self.listener.first_token(reservation)

    def finish(
        self,
        reservation: Reservation,
        *,
        served: bool,
        cached_tokens: int | None = None,
        now_s: float | None = None,
    ) -> None:
        """Ends a reservation; a second call does nothing. `served` means that it was prefilled."""
        if reservation.finished:
            return
        reservation.finished = True
        if reservation.prefill:
            self.finish(reservation.prefill, served=served)
            _check_reported_hit(reservation.prefill, cached_tokens)
        pod = reservation.pod
        if reservation.pending:
            pod.cache.release(reservation.pending, prefilled=served)
            del self._work_of[reservation.pending]
        if reservation.adapter:
            pod.adapter_slots.finish(reservation.adapter)
        for tracker in self.trackers:
            tracker.finished(reservation, served, now_s)
        if reservation.held:
            reservation.held = False
            pod.load.unhold(reservation.work)
            return
        pod.load.finish(reservation.work)
        pod.own_in_flight -= not reservation.adopted
        if not reservation.split:  # After a remote prefill, the count is the other pod's.
            _check_reported_hit(reservation, cached_tokens)
        if served and not pod.cache.is_abandoned:
            judge_events(pod.cache, reservation.pending)
        if self.listener and not reservation.adopted:
            self.listener.finished(reservation, served, cached_tokens)

    # Facts about the pool.

    def observe(self, fact: facts.Fact, now_s: float) -> None:
        """Takes in one fact. Those about a pod that is no member are ignored."""
        pod = self._pods.get(fact.pod)
        if pod is None:
            if isinstance(fact, facts.PodAdded):
                self._pods[fact.pod] = Pod(fact.pod, self.index, self._table)
                self._pool_changed()
            return
        match fact:
            case facts.TokensStored() | facts.BlocksRemoved():  # By far the commonest.
                self._kv_event(pod, fact, now_s)
            case facts.MetricsScraped():
                self._scraped(pod, fact.metrics, now_s)
            case facts.CacheCleared() | facts.EventsLost():  # We may infer these: no sign of life.
                apply_event(pod.cache, fact)
            case facts.AdaptersLoaded():
                pod.adapter_slots.scraped(fact.names, fact.slots)
            case facts.ModelsListed():
                pod.reports_hits.clear()  # It may have restarted with other flags.
                pod.models = tuple(model.name for model in fact.models if not model.parent)
                pod.adapters = frozenset(model.name for model in fact.models if model.parent)
                pod.adapter_slots.keep_only(pod.adapters)
                self._pool_changed()
            case facts.PodPlaced():
                pod.role, pod.rank = fact.role, fact.rank
                self._pool_changed()
            case facts.PodRemoved():
                del self._pods[pod.name]
                pod.cache.abandon()
                pod.load.retire()
                self._pool_changed()
            case _ if not isinstance(fact, facts.PodAdded):
                self._kv_event(pod, fact, now_s)
                if isinstance(fact, facts.WindowStored) and pod.cache.audit.under_review:
                    judge_events(pod.cache, None)  # A window can leave before its request ends.

    def _kv_event(self, pod: Pod, event: facts.Fact, now_s: float) -> None:
        pod.health.progress_s = now_s
        for pending in apply_event(pod.cache, event):
            pod.cache.release(pending, prefilled=True)
            # The event for a prompt's last block is the first token that an unstreamed request
            # never shows.
            if pending.shows_first_token:
                pod.load.prefilled(self._work_of[pending], now_s)

    def _scraped(self, pod: Pod, metrics: facts.PodMetrics, now_s: float) -> None:
        before, capacity_tokens = pod.metrics, pod.cache.capacity_tokens
        if before is None or _work_done(before) != _work_done(metrics):
            pod.health.progress_s = now_s
        if pod.is_asleep != bool(metrics.asleep):
            self._pool_changed()
        pod.load.scraped(metrics, now_s)
        pod.cache.learn_shape(metrics)
        judge_events(pod.cache, None)  # Wrong events can also keep every request from a pod.
        if capacity_tokens != pod.cache.capacity_tokens:
            self._groups.forget()

    def _pool_changed(self) -> None:
        self.pool_version += 1
        self._groups.forget()
        self._adapters = frozenset().union(*(pod.adapters for pod in self._pods.values()))

    # Requests that others placed, or that took another way.

    def place(self, request: Request, pod: str, now_s: float) -> Reservation | None:
        """Counts a request of ours that the proxy sent to this pod. None if it is no member."""
        return self._place(request, pod, self._scorer(request, now_s))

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
        sequences: tuple[int, int, bool] = (1, 0, False),
    ) -> Reservation | None:
        """Counts a request that another replica sent, with the hit that it expected there.

        Our own look-up can come after the pod's events have confirmed that very prompt.
        """
        count, other_tokens, skips_cache = sequences
        request = Request(
            prompt,
            streamed,
            model=model,
            sequences=count,
            other_tokens=other_tokens,
            skips_cache=skips_cache,
        )
        scorer = self._scorer(request, now_s)
        if prompt and cached_tokens is not None:
            scorer.peer_hit_tokens = min(cached_tokens, prompt.tokens)
        return self._place(request, pod, scorer, split=split, adopted=True)

    def move(self, old: Reservation, request: Request, pod: str, now_s: float) -> Reservation:
        """Follows a request that the proxy sent to another member of the pool."""
        if pod not in self._pods or pod == old.pod.name:
            return old
        prefill, old.prefill = old.prefill, None
        self.finish(old, served=False)
        moved = self._place(request, pod, self._scorer(request, now_s), split=old.split) or old
        moved.prefill = prefill
        return moved

    def _place(
        self,
        request: Request,
        name: str,
        scorer: Scorer,
        split: bool = False,
        adopted: bool = False,
    ) -> Reservation | None:
        if (pod := self._pods.get(name)) is None:
            return None
        stage = scorer.decode_stage(None) if split else None
        chosen = scorer.candidate(pod, self._groups.of(None), stage)
        decision = Decision(chosen, "load", scorer.request, [chosen], 1)
        reservation = self._reserve(request, scorer, decision, chosen, adopted)
        self.start(reservation, scorer.now_s)
        return reservation

    def prefilled_remotely(self, reservation: Reservation, now_s: float) -> None:
        """Ends a split request's reservation on its prefill pod."""
        if reservation.prefill:
            self.first_token(reservation.prefill, now_s)
            self.finish(reservation.prefill, served=True)

    def response_stored(self, response_id: str, pod: str, *, adopted: bool = False) -> None:
        """Notes which pod keeps a response, since requests that refer to it must go there."""
        self._stored_responses[response_id] = pod
        if len(self._stored_responses) > _MAX_STORED_RESPONSES:
            self._stored_responses.popitem(last=False)
        if self.listener and not adopted:
            self.listener.response_stored(response_id, pod)

    def adapter_used(self, pod: str, adapter: str) -> None:
        """Notes a sign that a member has an adapter on its GPU."""
        self._pods[pod].adapter_slots.touch(adapter)

    # Questions, which reserve nothing.

    def preview(self, request: Request, now_s: float) -> Decision | None:
        """What `route` would decide."""
        return self._decide(request, self._scorer(request, now_s))

    def has_room(
        self, allowed: Collection[str] | None, budget_s: float, now_s: float
    ) -> bool | None:
        """Whether some pod's predicted wait is within the budget. None when there is no pod."""
        group, limit = self._groups.of(allowed), self.selector.max_requests
        if not group.pods:
            return None
        stages = [group.decoders.pods]  # An idle prefill pod is no room: it cannot answer alone.
        if self.selector.split == "always" and group.prefillers.pods:
            stages.append(group.prefillers.pods)
        scorer = Scorer(self.index, self._table, None, now_s)
        return all(any(scorer.wait_s(pod, limit) <= budget_s for pod in pods) for pods in stages)

    def decoders(self, allowed: Collection[str] | None) -> list[Pod]:
        """The pods among these that a request can be sent to."""
        return self._groups.of(allowed).decoders.pods

    def pods_confirming(self, prompt: Prompt) -> frozenset[str]:
        """The pods whose events say that they hold the prompt's last block."""
        return frozenset(pod.name for pod in self._pods.values() if pod.cache.has_confirmed(prompt))

    def pod_with_response(self, response_id: str | None) -> str | None:
        return None if response_id is None else self._stored_responses.get(response_id)

    def _adapter(self, model: str | None) -> str | None:
        return model if model in self._adapters else None


def _check_reported_hit(reservation: Reservation, reported: int | None) -> None:
    if reservation.pending and reported is not None:
        cache, believed = reservation.pod.cache, reservation.believed_tokens
        # The blocks can have been there, and gone while the request queued behind others. On a
        # hybrid pod, those others also decide which windows are kept.
        queued = reservation.candidate.inputs.in_flight > 0
        changed = queued and (reservation.evictions != cache.evictions or cache.hit_rule.is_hybrid)
        check_hit(cache, reservation.pending, believed, reported, maybe_changed=changed)


def _work_done(metrics: facts.PodMetrics) -> tuple[int | None, int | None]:
    return metrics.prompt_tokens_total, metrics.output_tokens_total
