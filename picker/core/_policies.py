"""Ways to choose among candidates: the cost rule, and four baselines to measure it against."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from random import Random
from typing import TypeAlias

from xxhash import xxh3_64_intdigest

from picker.core._decision import Candidate
from picker.core._prompt import Prompt

Policy: TypeAlias = Callable[[Sequence[Candidate], Prompt | None, Random], Candidate]

# Long enough to get past a chat template's header.
_HASHED_TOKENS = 1024
_HASH_STEP_TOKENS = 64

cost_order = attrgetter("cost_s", "last_turn")


def cheapest(candidates: Sequence[Candidate], prompt: Prompt | None, rng: Random) -> Candidate:
    return min(candidates, key=cost_order)


def round_robin(candidates: Sequence[Candidate], prompt: Prompt | None, rng: Random) -> Candidate:
    return min(candidates, key=attrgetter("last_turn"))


def at_random(candidates: Sequence[Candidate], prompt: Prompt | None, rng: Random) -> Candidate:
    return rng.choice(candidates)


def least_requests(
    candidates: Sequence[Candidate], prompt: Prompt | None, rng: Random
) -> Candidate:
    return min(candidates, key=attrgetter("inputs.in_flight", "last_turn"))


def prefix_hash(candidates: Sequence[Candidate], prompt: Prompt | None, rng: Random) -> Candidate:
    """Rendezvous hashing, so that a change of pool moves only the prefixes that it must."""
    keys = prompt.keys(_HASH_STEP_TOKENS)[: _HASHED_TOKENS // _HASH_STEP_TOKENS] if prompt else ()
    if not keys:
        return least_requests(candidates, prompt, rng)
    return max(candidates, key=lambda each: xxh3_64_intdigest(each.pod.encode(), keys[-1]))


POLICIES: dict[str, Policy] = {
    "cost": cheapest,
    "round-robin": round_robin,
    "random": at_random,
    "least-requests": least_requests,
    "prefix-hash": prefix_hash,
}


def overflow_policy(policy: Policy) -> Policy:
    """How a policy chooses again once its first choice is overloaded."""
    return least_requests if policy is prefix_hash else policy
