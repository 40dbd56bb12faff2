"""The cost of sending a request to a pod, in seconds: its inputs and its formula.

docs/design/routing.md explains each term. Neither the inputs nor the formula branch on a pod's
values, so the same code scores one pod from numbers, and a large pool at once from arrays.
"""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from picker.core.facts import Tier
from picker.core.index import LOW_TRUST, Lookup, PrefixIndex, Prompt, credit
from picker.core.scoring.averages import UNREADABLE_TOKENS
from picker.core.scoring.load import LoadRow, LoadTable
from picker.core.scoring.pod import Pod, PodGroup

# Written into each decision. Raise it when stored inputs would give other terms. `picker explain`
# still shows older records, but does not recompute them.
RULE_VERSION = 1

_CONTEXT_SCALE_TOKENS = 65_536
_QUEUE = 2.0
_STALL = 0.5
_DECODE_DRAG = 0.2
_REQUEST_TOKENS = 2000  # A request slows each decode step as much as this much context does.
_FLEET_LOSS = 4.0
# Estimates of the time that a token takes to load, as a share of computing it.
_CPU_FETCH_SHARE = 0.15
_STORAGE_FETCH_SHARE = 0.6
_TRANSFER_SHARE = 0.05  # From a prefill pod.
_TRANSFER_S = 0.02  # An estimate too: the second HTTP call, and the handshake.
# A pod keeps a sliding window where two prompts have diverged. So a match that lacks its window is
# worth this much: sending the request there makes the next one hit.
_NEXT_HIT_SHARE = 0.5
# The rest of a cache is for the output of the requests that are running.
_FULL_KV_USAGE = 0.9

# Up to here, scoring each pod is quicker than scoring them all at once.
MAX_SCORED_ONE_BY_ONE = 16
_RIVALS = 3


class RequestInputs(Struct, frozen=True, gc=False):
    """The cost's inputs that are the same for every pod."""

    prompt_tokens: int
    fleet_s_per_token: float


class PodInputs(Struct, frozen=True, gc=False, omit_defaults=True):
    """The cost's inputs for one pod. The decision log stores them under these names."""

    cached_tokens: int
    in_flight: int
    context_tokens: int
    queued_tokens: float  # Weighted, and still to be prefilled.
    elapsed_s: float  # Spent on that queue already.
    s_per_token: float
    stalled_tokens: float  # Later prefill that the mean request in flight has had to sit through.
    stalled_share: float  # Of their time so far.
    turnover: float  # How fast its cache takes in new tokens; the fleet's mean is 1.
    fetched_tokens: int = 0  # Copied in from an offload tier or a prefill pod, and not computed.
    fetch_s: float = 0.0
    adapter_s: float = 0.0
    remote_prefill_s: float = 0.0  # The whole cost on the prefill pod.
    decodes: int = 1  # 0 for a prefill pod, which has no streams to slow.


class CostTerms(Struct, frozen=True, gc=False, omit_defaults=True):
    """The cost of one request on one pod, term by term."""

    queue_wait_s: float
    prefill_s: float
    stall_s: float
    decode_s: float
    fleet_loss_s: float
    eviction_s: float
    fetch_s: float = 0.0
    adapter_s: float = 0.0
    remote_prefill_s: float = 0.0

    @property
    def total_s(self) -> float:
        on_pod_s = self.queue_wait_s + self.prefill_s + self.stall_s + self.decode_s
        elsewhere_s = self.fetch_s + self.adapter_s + self.remote_prefill_s
        return on_pod_s + self.fleet_loss_s + self.eviction_s + elsewhere_s


def weighted_tokens(prompt_tokens: int, cached_tokens: int) -> float:
    """Uncached tokens, weighed up by the context that each must attend to."""
    uncached = prompt_tokens - cached_tokens
    return uncached * (1 + (prompt_tokens - uncached / 2) / _CONTEXT_SCALE_TOKENS)


def _queue_s(pod: PodInputs) -> float:
    """How long the pod needs for the prefill that it has queued."""
    left_s = pod.s_per_token * pod.queued_tokens - pod.elapsed_s
    return (left_s + abs(left_s)) * 0.5


def cost_terms(request: RequestInputs, pod: PodInputs) -> CostTerms:
    """The cost formula."""
    work = weighted_tokens(request.prompt_tokens, pod.cached_tokens + pod.fetched_tokens)
    fleet_work_s = request.fleet_s_per_token * work
    # A slow pod has less to spare before its streams lag, so its speed counts twice for them.
    stream_s_per_token = pod.s_per_token * pod.s_per_token / request.fleet_s_per_token * pod.decodes
    context = pod.context_tokens + request.prompt_tokens + _REQUEST_TOKENS * (pod.in_flight + 1)
    # The stall that it puts on each stream there, and the one that it can expect in its turn.
    stall_tokens = work * pod.in_flight + pod.stalled_tokens
    return CostTerms(
        queue_wait_s=_QUEUE * _queue_s(pod),
        prefill_s=pod.s_per_token * work,
        stall_s=_STALL * stream_s_per_token * stall_tokens * pod.stalled_share,
        decode_s=_DECODE_DRAG * stream_s_per_token * context,
        fleet_loss_s=_FLEET_LOSS * fleet_work_s,
        eviction_s=(fleet_work_s + request.fleet_s_per_token * pod.fetched_tokens) * pod.turnover,
        fetch_s=pod.fetch_s,
        adapter_s=pod.adapter_s,
        remote_prefill_s=pod.remote_prefill_s,
    )


class Candidate(Struct, frozen=True, gc=False):
    """One pod, scored for one request."""

    pod: str
    inputs: PodInputs
    terms: CostTerms
    cost_s: float
    held_tokens: int  # Those that it can reuse, from any of its tiers.
    last_turn: int  # Breaks ties, so that equal pods take turns.
    metrics_age_s: float | None
    tier: Tier | None = None  # Where its fetched tokens are, unless on a prefill pod.
    is_hybrid: bool = False
    unusable_tokens: int = 0  # Scored as cached, though only a later request could reuse them.


cost_order = attrgetter("cost_s", "last_turn")
held_tokens = attrgetter("held_tokens")


# Turns inputs into those of a split request's prefill or decode stage. It must take arrays too.
Stage: TypeAlias = Callable[[PodInputs], PodInputs]


class Scorer:
    """Scores pods for one request, at one moment. Making one looks the prompt up."""

    def __init__(
        self, index: PrefixIndex, table: LoadTable, prompt: Prompt | None, now_s: float
    ) -> None:
        self._table, self._averages, self.now_s = table, table.averages, now_s
        tokens = prompt.tokens if prompt else UNREADABLE_TOKENS
        self.request = RequestInputs(tokens, table.averages.fleet.s_per_token)
        self.lookup = Lookup(index, prompt) if prompt else None
        self.adapter: str | None = None  # The LoRA adapter that it needs.
        self.peer_hit_tokens: int | None = None  # Another replica's, or 0 if it skips the cache.

    def shortlist(self, group: PodGroup, stage: Stage | None = None) -> list[Candidate]:
        """All of a small group. Of a large one, the cheapest few and the one with the best hit."""
        scale, pods = self._turnover_scale(group), group.pods
        if len(pods) > MAX_SCORED_ONE_BY_ONE:
            pods = [pods[place] for place in self._screen(group, scale, stage)]
        return [self._candidate(pod, scale, stage) for pod in pods]

    def candidate(self, pod: Pod, group: PodGroup, stage: Stage | None = None) -> Candidate:
        return self._candidate(pod, self._turnover_scale(group), stage)

    def decode_stage(self, prefiller: Candidate | None) -> Stage:
        """The stage where a pod fetches all that it lacks. None leaves out the prefill pod."""
        remote_s = prefiller.cost_s if prefiller else _TRANSFER_S

        def stage(inputs: PodInputs) -> PodInputs:
            tokens = self.request.prompt_tokens - inputs.cached_tokens
            fetch_s = _TRANSFER_S + _TRANSFER_SHARE * self.request.fleet_s_per_token * tokens
            return replace(
                inputs, fetched_tokens=tokens, fetch_s=fetch_s, remote_prefill_s=remote_s
            )

        return stage

    def believed_tokens(self, pod: Pod) -> int:
        """The hit that the index predicts on a pod, before any distrust."""
        if self.peer_hit_tokens is not None:
            return self.peer_hit_tokens
        return self.lookup.matched_and_hit_tokens(pod.routed_cache)[1] if self.lookup else 0

    def wait_s(self, pod: Pod, max_requests: float) -> float:
        """How long a request would queue. Endless on a full pod: nothing tells when that ends."""
        load, now_s = pod.load, self.now_s
        if load.requests(now_s) >= max_requests:
            return math.inf
        if load.kv_usage(pod.cache.capacity_tokens, now_s) > _FULL_KV_USAGE:
            return math.inf
        # A pod that is out of memory shows it only by delay.
        return max(_queue_s(self._inputs(*load.read(now_s), 0, 0.0)), load.overdue_s(now_s))

    def _hit(self, pod: Pod) -> tuple[int, int]:
        """The tokens to score as cached, and how many of them only a later request could reuse."""
        cache, lookup = pod.cache.history or pod.cache, self.lookup
        if lookup is None or self.peer_hit_tokens is not None:
            return int(self.believed_tokens(pod) * credit(cache.trust)), 0
        matched, hit = lookup.matched_and_hit_tokens(cache)
        if hit == matched and cache.trust >= LOW_TRUST:
            return hit, 0
        unusable = int((matched - hit) * _NEXT_HIT_SHARE * credit(cache.trust))
        return int(hit * credit(cache.trust)) + unusable, unusable

    def _inputs(self, load: LoadRow, s_per_token: float, cached: Any, turnover: Any) -> PodInputs:
        """Builds the cost's inputs, from one pod's numbers or from arrays of a group's."""
        now_s, averages, stalled_tokens = self.now_s, self._averages, load.stalled_tokens
        # Requests that we did not send are each taken to be typical, while the scrape is fresh.
        is_fresh = load.others_until_s >= now_s
        others, waiting = load.others * is_fresh, load.others_waiting * is_fresh
        elapsed_s = (now_s - load.since_s) * load.is_prefilling
        # The stall is measured up to the end of the queue, because that much is certain.
        left_s = s_per_token * load.queued_tokens - elapsed_s
        lived_s = now_s + (left_s + abs(left_s)) * 0.5 - load.mean_start_s
        stalled_s = s_per_token * stalled_tokens
        return PodInputs(
            cached,
            load.in_flight + others,
            load.context_tokens + others * averages.typical_prompt_tokens,
            load.queued_tokens + waiting * averages.typical_weighted_tokens,
            elapsed_s,
            s_per_token,
            stalled_tokens,
            stalled_s / _larger(lived_s, stalled_s + 1e-300),  # At most 1, and never 0 / 0.
            turnover,
        )

    def _with_fetch(self, inputs: PodInputs, cpu_tokens: Any, storage_tokens: Any) -> PodInputs:
        work = _CPU_FETCH_SHARE * cpu_tokens + _STORAGE_FETCH_SHARE * storage_tokens
        fetch_s = self.request.fleet_s_per_token * work
        return replace(inputs, fetched_tokens=cpu_tokens + storage_tokens, fetch_s=fetch_s)

    def _candidate(self, pod: Pod, scale: float, stage: Stage | None) -> Candidate:
        cache, lookup = pod.cache, self.lookup
        tier: Tier | None = None
        cached, unusable = self._hit(pod)
        turnover = scale * self._averages.intake_tokens.item(cache.slot) / cache.capacity_tokens
        load, s_per_token = pod.load.read(self.now_s)
        inputs = self._inputs(load, s_per_token, cached, turnover)
        offloaded = lookup.offloaded if lookup and self.peer_hit_tokens is None else None
        if offloaded:
            cpu, storage = offloaded[0].item(cache.slot), offloaded[1].item(cache.slot)
            tier = "storage" if storage else "cpu" if cpu else None
            inputs = self._with_fetch(inputs, cpu, storage) if tier else inputs
        if self.adapter:
            inputs = replace(inputs, adapter_s=pod.adapter_slots.cost_s(self.adapter))
        if stage:
            inputs = stage(inputs)
            tier = None if inputs.remote_prefill_s else tier
        terms, age_s = cost_terms(self.request, inputs), pod.load.metrics_age_s(self.now_s)
        turn, is_hybrid = load.last_turn, cache.hit_rule.is_hybrid
        held = cached - unusable + (inputs.fetched_tokens if tier else 0)
        return Candidate(
            pod.name, inputs, terms, terms.total_s, held, turn, age_s, tier, is_hybrid, unusable
        )

    def _screen(self, group: PodGroup, scale: float, stage: Stage | None) -> list[int]:
        """The places of a large group's best pods, with no loop over the others if it can be.

        A pod's hit is at most its match, and a larger hit never costs more. So pods are ranked by
        their matches, and that stands if the winners' hits are all of their matches. If not, those
        are corrected and the group is ranked again. If that fails too, every match is corrected.
        """
        pods, lookup = group.pods, self.lookup
        cached = lookup.matched_tokens.take(group.slots) if lookup else np.zeros(len(pods), int)
        unusable = np.zeros(len(pods), int)
        places = self._rank(group, scale, stage, cached, unusable)
        for everyone in (False, True):
            if all(self._hit(pods[place])[0] == cached.item(place) for place in places):
                break
            for place in np.flatnonzero(cached).tolist() if everyone else places:
                cached[place], unusable[place] = self._hit(pods[place])
            places = self._rank(group, scale, stage, cached, unusable)
        return places

    def _rank(
        self, group: PodGroup, scale: float, stage: Stage | None, cached: Any, unusable: Any
    ) -> list[int]:
        """The places of the cheapest few pods, and of the one that holds the most."""
        slots, offloaded = group.slots, self.lookup.offloaded if self.lookup else None
        turnover = scale * self._averages.intake_tokens[slots] / group.capacities
        load, s_per_token = self._table.read(slots, self.now_s)
        inputs: Any = self._inputs(load, s_per_token, cached, turnover)
        if offloaded:
            inputs = self._with_fetch(inputs, offloaded[0][slots], offloaded[1][slots])
        if adapter := self.adapter:
            adapter_s = np.array([pod.adapter_slots.cost_s(adapter) for pod in group.pods])
            inputs = replace(inputs, adapter_s=adapter_s)
        inputs = stage(inputs) if stage else inputs
        costs: Any = cost_terms(self.request, inputs).total_s
        held = cached - unusable
        if offloaded and not inputs.remote_prefill_s:
            held += inputs.fetched_tokens
        cheapest = np.where(costs == costs[costs.argmin()], load.last_turn, np.inf).argmin()
        rivals = costs.argpartition(_RIVALS)[:_RIVALS].tolist()
        return sorted({int(cheapest), int(held.argmax()), *rivals})

    def _turnover_scale(self, group: PodGroup) -> float:
        intake = float(np.add.reduce(self._averages.intake_tokens[group.whole.slots]))
        return group.whole.capacity_tokens / intake if intake >= 1 else 0.0


def _larger(a: Any, b: Any) -> Any:
    return (a if a > b else b) if type(a) is float else np.maximum(a, b)
