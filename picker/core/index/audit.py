"""The record by which one pod's KV events are judged, and from which its history can be rebuilt.

Events can erase what routing history knew, so the keys of the prompts served are logged apart from
the index. `trust` does the judging.
"""

from collections import deque
from typing import NamedTuple

from picker.core.index.keys import Prompt, pack
from picker.core.index.pending import PendingBlocks

_MAX_LOGGED_PROMPTS = 1024
_BYTES_PER_PROMPT = 256  # Beside its keys.
_MAX_UNDER_REVIEW = 8

# Doubt rises by one for most contradictions, and fades with each prompt that events account for.
# So the limit is reached by six in a row, or by about one prompt in seven for long.
_DOUBT_LIMIT = 5.0
_DOUBT_KEPT = 0.97
_LEAST_DOUBT = 0.5
# The prompts that events must get right to be used again. Each relapse makes it longer.
_FIRST_PROBATION = 128
_LONGEST_PROBATION = 8192


class ServedPrompt(NamedTuple):
    picked_at: int
    tokens: int
    exact: bool
    block_size: int
    keys: bytes


class Review(NamedTuple):
    """A prefilled prompt that events have yet to account for."""

    pending: PendingBlocks
    prefilled_at: int
    prefilled_s: float  # The same, on the clock of the index's feed.


class Audit:
    """Times are ticks of the pod's own counter, as in `PendingBlocks.made_at`."""

    def __init__(self) -> None:
        self.served: deque[ServedPrompt] = deque()  # Oldest first.
        self._served_bytes = 0
        self.under_review: list[Review] = []
        self.disturbed_at = 0  # When the index last lost what events had said.
        self._doubt = 0.0
        self._probation = _FIRST_PROBATION
        self._probation_left = 0

    @property
    def distrusts_events(self) -> bool:
        return self._probation_left > 0

    @property
    def has_doubt(self) -> bool:
        """Whether its events were contradicted within about the last 20 prompts."""
        return self._doubt > _LEAST_DOUBT

    def log(self, prompt: ServedPrompt, max_bytes: int) -> None:
        served = self.served
        served.append(prompt)
        self._served_bytes += len(prompt.keys) + _BYTES_PER_PROMPT
        while self._served_bytes > max_bytes or len(served) > _MAX_LOGGED_PROMPTS:
            self._served_bytes -= len(served.popleft().keys) + _BYTES_PER_PROMPT

    def served_before(self, prompt: Prompt, tokens: int, picked_at: int) -> bool:
        """Whether an earlier prompt began with so many of this one's tokens."""
        for size in {each.block_size for each in self.served if each.exact}:
            if prefix := pack(prompt.keys(size)[: -(-tokens // size)]):
                earlier = (each for each in self.served if each.picked_at < picked_at)
                if any(each.keys.startswith(prefix) for each in earlier):
                    return True
        return False

    def review_later(self, review: Review) -> None:
        is_owed = review.pending.made_at > self.disturbed_at
        if is_owed and len(self.under_review) < _MAX_UNDER_REVIEW:
            self.under_review.append(review)

    def disturb(self, now: int) -> None:
        """Excuses events from accounting for the prompts sent so far."""
        self.disturbed_at = now
        self.under_review = []

    def agree(self) -> None:
        self._doubt *= _DOUBT_KEPT
        if self._probation_left > 1 or (self._probation_left and not self.has_doubt):
            self._probation_left -= 1

    def contradict(self, weight: float = 1.0) -> None:
        self._doubt = min(self._doubt + weight, _DOUBT_LIMIT)
        if self._doubt == _DOUBT_LIMIT:
            self.distrust()

    def distrust(self) -> None:
        self._doubt = _DOUBT_LIMIT
        if not self.distrusts_events:
            self._probation_left = self._probation
            self._probation = min(4 * self._probation, _LONGEST_PROBATION)
