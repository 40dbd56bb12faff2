"""What goes into a pick and what comes out."""

from collections.abc import Collection
from operator import attrgetter
from typing import Literal, TypeAlias

from msgspec import Struct

from picker.core.facts import Tier
from picker.core.index.keys import Prompt
from picker.core.scoring.cost import CostTerms, PodInputs, RequestInputs

Reason: TypeAlias = Literal["cache", "load", "spill", "baseline", "unreadable", "stored_response"]


class Request(Struct, frozen=True):
    prompt: Prompt | None = None  # None when it could not be read.
    streamed: bool = False
    allowed: Collection[str] | None = None  # Where it may go; None is the whole pool.
    response_id: str | None = None  # The stored response that it refers to.
    model: str | None = None
    prefill_allowed: Collection[str] | None = None  # The same, for a remote prefill.
    budget_s: float | None = None  # The admission queue's: pods with a longer wait are avoided.


class Candidate(Struct, frozen=True):
    pod: str
    inputs: PodInputs
    terms: CostTerms
    cost_s: float
    last_turn: int  # Breaks ties, so that equal pods take turns.
    metrics_age_s: float | None
    tier: Tier | None = None  # Where its fetched tokens are, unless on a prefill pod.
    is_hybrid: bool = False
    unusable_tokens: int = 0  # Priced as cached, though only a later request could reuse them.

    @property
    def held_tokens(self) -> int:
        """In any of its tiers."""
        cached_tokens = self.inputs.cached_tokens - self.unusable_tokens
        return cached_tokens + (self.inputs.fetched_tokens if self.tier else 0)


cost_order = attrgetter("cost_s", "last_turn")


class Spill(Struct, frozen=True):
    """The pod that the policy wanted, and the hit that the overload threshold gave up."""

    pod: str
    lost_tokens: int


class Decision(Struct, frozen=True):
    chosen: Candidate
    reason: Reason
    inputs: RequestInputs
    # All of a small pool. Of a large one, the cheapest few and the one that holds the most.
    candidates: list[Candidate]
    pool_size: int
    spill: Spill | None = None
    prefill: Candidate | None = None  # The pod that prefills for the chosen one.

    @property
    def best_cached_tokens(self) -> int:
        best = max(candidate.held_tokens for candidate in self.candidates)
        return max(best, self.prefill.held_tokens) if self.prefill else best
