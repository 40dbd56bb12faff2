"""Ways to choose a pod: the cost rule, and four baselines to measure it against."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from random import Random
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_64_intdigest

from picker.core.index.keys import Prompt
from picker.core.scoring.decision import Candidate, cost_order
from picker.core.scoring.pod import Pod

# Long enough to get past a chat template's header.
_HASHED_TOKENS = 1024
_HASH_STEP_TOKENS = 64


class Choice(NamedTuple):
    pods: Sequence[Pod]
    candidates: Sequence[Candidate]  # The cheapest of them is among these.
    prompt: Prompt | None
    rng: Random
    now_s: float


Policy: TypeAlias = Callable[[Choice], str]


def cheapest(choice: Choice) -> str:
    return min(choice.candidates, key=cost_order).pod


def round_robin(choice: Choice) -> str:
    return min(choice.pods, key=attrgetter("last_turn")).name


def at_random(choice: Choice) -> str:
    return choice.rng.choice(choice.pods).name


def least_requests(choice: Choice) -> str:
    return min(choice.pods, key=lambda pod: (pod.load.requests(choice.now_s), pod.last_turn)).name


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


def overflow_policy(policy: Policy) -> Policy:
    """How a policy chooses again once its first choice is overloaded."""
    return least_requests if policy is prefix_hash else policy
