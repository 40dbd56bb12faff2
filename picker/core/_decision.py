"""What goes into a pick and what comes out."""

from collections.abc import Collection
from typing import Literal, TypeAlias

from msgspec import Struct

from picker.core._cost import CostTerms, PodInputs, RequestInputs
from picker.core._prompt import Prompt

Reason: TypeAlias = Literal["cache", "load", "spill", "baseline", "unreadable", "stored_response"]


class Request(Struct, frozen=True):
    prompt: Prompt | None = None  # None when it could not be read.
    streamed: bool = False
    allowed: Collection[str] | None = None  # The gateway's subset of the pool.
    response_id: str | None = None  # The stored response that it refers to.


class Candidate(Struct, frozen=True):
    pod: str
    inputs: PodInputs
    terms: CostTerms
    cost_s: float
    last_turn: int  # Breaks ties, so that equal pods take turns.
    metrics_age_s: float | None


class Spill(Struct, frozen=True):
    """The pod that the policy wanted, and the hit that the overload threshold gave up."""

    pod: str
    lost_tokens: int


class Decision(Struct, frozen=True):
    chosen: Candidate
    reason: Reason
    inputs: RequestInputs
    candidates: list[Candidate]
    spill: Spill | None

    @property
    def best_cached_tokens(self) -> int:
        return max(candidate.inputs.cached_tokens for candidate in self.candidates)
