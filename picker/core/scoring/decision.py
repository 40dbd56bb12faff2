"""What goes into a pick and what comes out."""

from collections.abc import Collection
from typing import Literal, TypeAlias

from msgspec import Struct

from picker.core.index import Prompt
from picker.core.scoring.scorer import Candidate, RequestInputs

Reason: TypeAlias = Literal["cache", "load", "spill", "baseline", "unreadable", "stored_response"]


class Request(Struct, frozen=True):
    """What a pick needs to know of a request."""

    prompt: Prompt | None = None  # None when it could not be read.
    streamed: bool = False
    allowed: Collection[str] | None = None  # Where it may go; None is the whole pool.
    response_id: str | None = None  # The stored response that it refers to.
    model: str | None = None
    prefill_allowed: Collection[str] | None = None  # The same, for a remote prefill.
    budget_s: float | None = None  # The admission queue's: pods with a longer wait are avoided.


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
        best = max(candidate.held_tokens for candidate in self.candidates)
        return max(best, self.prefill.held_tokens) if self.prefill else best
