"""Chooses a pod by its score: the policy, then the queue's budget and the overload threshold.

The default policy is `cheapest`. The other four are baselines to measure it against.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from random import Random
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from picker.core.index import Prompt
from picker.core.scoring.pod import Pod, PodGroup
from picker.core.scoring.scorer import (
    Candidate,
    RequestInputs,
    Scorer,
    Stage,
    cost_order,
    held_tokens,
)

# Long enough to get past a chat template's header.
_HASHED_TOKENS = 1024
_HASH_STEP_TOKENS = 64
_HASH_THRESHOLD = 256  # A hash ignores load, so without a limit one prefix could swamp its pod.

Reason: TypeAlias = Literal["cache", "load", "spill", "baseline", "unreadable", "stored_response"]
Split: TypeAlias = Literal["auto", "always", "never"]  # When a second pod prefills.


class Request(Struct, frozen=True):
    """What a pick needs to know of a request."""

    prompt: Prompt | None = None  # None when it could not be read.
    streamed: bool = False
    allowed: Collection[str] | None = None  # Where it may go; None is the whole pool.
    response_id: str | None = None  # The stored response that it refers to.
    model: str | None = None
    prefill_allowed: Collection[str] | None = None  # The same, for a remote prefill.
    budget_s: float | None = None  # The admission queue's: pods with a longer wait are avoided.
    sequences: int = 1  # The engine runs one for each sample of each prompt.
    other_tokens: int = 0  # In a batch's other prompts, which are taken to be uncached.
    skips_cache: bool = False  # The engine computes its whole prompt, whatever it holds.


class Spill(Struct, frozen=True):
    """The pod that the policy wanted, and the hit that the overload threshold gave up."""

    pod: str
    lost_tokens: int


class Decision(Struct, frozen=True):
    """The chosen pod, and all that the decision log says of why."""

    chosen: Candidate
    reason: Reason
    inputs: RequestInputs
    # All of a small pool. Of a large one, the cheapest few and the one that holds the most.
    candidates: list[Candidate]
    pool_size: int
    spill: Spill | None = None
    # Whether the queue's budget took it from the policy's first choice. None with no budget.
    diverted: bool | None = None
    prefill: Candidate | None = None  # The pod that prefills for the chosen one.

    @property
    def best_cached_tokens(self) -> int:
        best: int = max(map(held_tokens, self.candidates))
        return max(best, self.prefill.held_tokens) if self.prefill else best


class Choice(NamedTuple):
    """What a policy chooses from. It returns a pod's name."""

    pods: Sequence[Pod]
    candidates: Sequence[Candidate]  # The cheapest of them is among these.
    prompt: Prompt | None
    rng: Random
    now_s: float


Policy: TypeAlias = Callable[[Choice], str]


def cheapest(choice: Choice) -> str:
    return min(choice.candidates, key=cost_order).pod


def round_robin(choice: Choice) -> str:
    return min(choice.pods, key=attrgetter("load.last_turn")).name


def at_random(choice: Choice) -> str:
    return choice.rng.choice(choice.pods).name


def least_requests(choice: Choice) -> str:
    now_s = choice.now_s
    return min(choice.pods, key=lambda pod: (pod.load.requests(now_s), pod.load.last_turn)).name


def prefix_hash(choice: Choice) -> str:
    """Rendezvous hashing, so that a change of pool moves only the prefixes that it must."""
    keys = choice.prompt.keys(_HASH_STEP_TOKENS) if choice.prompt else ()
    if not len(keys):
        return least_requests(choice)
    key = int(keys[min(len(keys), _HASHED_TOKENS // _HASH_STEP_TOKENS) - 1])
    return max(choice.pods, key=lambda pod: xxh3_64_intdigest(pod.name.encode(), key)).name


POLICIES: dict[str, Policy] = {
    "cost": cheapest,
    "round-robin": round_robin,
    "random": at_random,
    "least-requests": least_requests,
    "prefix-hash": prefix_hash,
}


@dataclass(slots=True)
class Selector:
    """Turns scores into a decision. Its settings can change between picks."""

    pool: dict[str, Pod]
    rng: Random
    policy: Policy
    overload_threshold: int | None
    split: Split

    @property
    def max_requests(self) -> float:
        """A pod with this many requests gets no more while another has fewer."""
        if self.overload_threshold is not None:
            return self.overload_threshold
        return _HASH_THRESHOLD if self.policy is prefix_hash else math.inf

    def decide(
        self, request: Request, scorer: Scorer, decoders: PodGroup, prefillers: PodGroup | None
    ) -> Decision:
        """Chooses a pod, and a second one to prefill for it where that costs less."""
        local = self._among(decoders, request, scorer, None)
        if prefillers is None or not prefillers.pods:
            return local
        prefiller = _best_prefiller(scorer, prefillers)
        if self.policy is cheapest:
            remote = self._among(decoders, request, scorer, scorer.decode_stage(prefiller))
        else:
            remote = self._rescored(local, decoders, scorer, prefiller)
        decoder = self.pool[remote.chosen.pod]
        if not _can_pair(self.pool[prefiller.pod], decoder):
            if not (paired := [pod for pod in prefillers.pods if _can_pair(pod, decoder)]):
                return local
            prefiller = _best_prefiller(scorer, prefillers.part(paired))
            remote = self._rescored(remote, decoders, scorer, prefiller)
        if self.split == "always" or remote.chosen.cost_s < local.chosen.cost_s:
            return replace(remote, prefill=prefiller)
        return local

    def _among(
        self, group: PodGroup, request: Request, scorer: Scorer, stage: Stage | None
    ) -> Decision:
        candidates = scorer.shortlist(group, stage)

        def pick(policy: Policy, pods: list[Pod], scored: list[Candidate]) -> Candidate:
            name = policy(Choice(pods, scored, request.prompt, self.rng, scorer.now_s))
            for candidate in candidates:
                if candidate.pod == name:
                    return candidate
            candidates.append(scorer.candidate(self.pool[name], group, stage))
            return candidates[-1]

        def pick_again(pods: list[Pod]) -> Candidate:
            policy = least_requests if self.policy is prefix_hash else self.policy
            return pick(policy, pods, scorer.shortlist(group.part(pods), stage))

        chosen = first = pick(self.policy, group.pods, candidates)
        if ready := self._within_budget_instead(chosen, group, request, scorer):
            other = pick_again(ready)
            # Under overload a large hit is worth a wait: computing it again would cost capacity.
            if chosen.held_tokens <= (other.held_tokens + scorer.request.prompt_tokens) / 2:
                chosen = other
        diverted = None if request.budget_s is None else chosen is not first
        reason: Reason = "baseline"
        spill = None
        if roomier := self._roomier_than(chosen, group, scorer.now_s):
            wanted, chosen, reason = chosen, pick_again(roomier), "spill"
            spill = Spill(wanted.pod, max(0, wanted.held_tokens - chosen.held_tokens))
        elif self.policy is cheapest:
            best = max(map(held_tokens, candidates))
            reason = "cache" if 0 < best == chosen.held_tokens else "load"
            reason = reason if request.prompt else "unreadable"
        pool_size = len(group.pods)
        return Decision(chosen, reason, scorer.request, candidates, pool_size, spill, diverted)

    def _within_budget_instead(
        self, wanted: Candidate, group: PodGroup, request: Request, scorer: Scorer
    ) -> list[Pod]:
        """The pods whose wait is within the queue's budget, if the wanted one's is not.

        Without this the queue would move into the pods, where priorities mean nothing.
        """
        budget_s, limit = request.budget_s, self.max_requests
        if budget_s is None or scorer.wait_s(self.pool[wanted.pod], limit) <= budget_s:
            return []
        return [pod for pod in group.pods if scorer.wait_s(pod, limit) <= budget_s]

    def _roomier_than(self, wanted: Candidate, group: PodGroup, now_s: float) -> list[Pod]:
        """The pods below the overload threshold, if the wanted one has reached it."""
        limit = self.max_requests
        if wanted.inputs.in_flight < limit:
            return []
        roomier = [pod for pod in group.pods if pod.load.requests(now_s) < limit]
        if roomier or self.pool[wanted.pod].in_flight < limit:
            return roomier
        # Scraped load can be out of date; by our own counts the threshold always holds.
        return [pod for pod in group.pods if pod.load.in_flight < limit]

    def _rescored(
        self, made: Decision, group: PodGroup, scorer: Scorer, prefiller: Candidate
    ) -> Decision:
        pod = self.pool[made.chosen.pod]
        chosen = scorer.candidate(pod, group, scorer.decode_stage(prefiller))
        return replace(made, chosen=chosen, candidates=[chosen])


def _best_prefiller(scorer: Scorer, prefillers: PodGroup) -> Candidate:
    candidates = scorer.shortlist(prefillers, lambda inputs: replace(inputs, decodes=0))
    return min(candidates, key=cost_order)


def _can_pair(prefiller: Pod, decoder: Pod) -> bool:
    """Whether their ranks agree. A sidecar asks the prefill pod for the decode pod's rank."""
    return decoder.rank is None or decoder.rank == (prefiller.rank or 0)
