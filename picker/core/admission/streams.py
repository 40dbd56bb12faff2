"""How far the streams on one pod are ahead of a pace, estimated without seeing their tokens.

A pod either prefills or decodes, and a decode step gives each stream one token. A step takes longer
the more it has to read: the weights, and every stream's context. So we add up

    progress = seconds spent decoding / tokens that a step reads

and a stream's tokens are the progress since its prefill, times one factor for the pod. The pod's
count of output tokens gives that factor.
"""

import math
from typing import NamedTuple

from picker.core.facts import PodMetrics
from picker.core.router import Reservation

# The weights, and each request's own computation, as the context that takes as long to read. They
# only shape how the step grows with load, so rough values do.
_WEIGHTS_TOKENS = 400_000
_REQUEST_TOKENS = 2000
_MEMORY_S = 10.0
_MIN_EVIDENCE_TOKENS = 200


class _Scrape(NamedTuple):
    time_s: float
    output_tokens: int
    summed_progress: float


class Streams:
    """The requests that were sent to one pod and have not ended."""

    def __init__(self) -> None:
        self._step_tokens = _WEIGHTS_TOKENS
        self._progress = 0.0
        self._summed_progress = 0.0  # Over all streams.
        # Progress is counted up to this time. It is in the future while prefill is queued.
        self._clock_s = 0.0
        # For each stream, the progress and the time at which its prefill is predicted to end.
        self._starts: dict[Reservation, tuple[float, float]] = {}
        self._metrics: PodMetrics | None = None
        self._scrape: _Scrape | None = None
        self._recent_tokens = self._recent_progress = 0.0
        self._tokens_per_progress: float | None = None

    def free_s(self, now_s: float) -> float:
        """When the pod will have done the prefill that was sent to it. It updates the progress."""
        if now_s > self._clock_s:
            progress = (now_s - self._clock_s) / self._step_tokens
            self._progress += progress
            self._summed_progress += progress * len(self._starts)
            self._clock_s = now_s
        return self._clock_s

    def start(self, reservation: Reservation, now_s: float) -> None:
        self._learn(reservation.pod.metrics, now_s)
        if not self._starts:
            self._clock_s = now_s  # An idle pod has no prefill left, whatever was predicted.
        self._clock_s = self.free_s(now_s) + prefill_s(reservation)
        self._starts[reservation] = self._progress, self._clock_s
        self._step_tokens += reservation.work.prompt_tokens + _REQUEST_TOKENS

    def finish(self, reservation: Reservation, served: bool, now_s: float | None) -> float | None:
        """Ends a stream, and gives its time per token if it was served and that is known."""
        if reservation not in self._starts:
            return None
        if now_s is not None:
            self.free_s(now_s)
        progress, first_token_s = self._starts.pop(reservation)
        self._step_tokens -= reservation.work.prompt_tokens + _REQUEST_TOKENS
        if now_s is None:
            return None
        if not served:
            if first_token_s > now_s:
                self._skip(min(prefill_s(reservation), first_token_s - now_s), first_token_s)
            return None
        tokens = (self._progress - progress) * (self._tokens_per_progress or 0.0)
        return None if tokens < 1 else (now_s - first_token_s) / tokens

    def least_lead_s(self, pace_s: float, lost_s: float, now_s: float) -> float:
        """How far the slowest stream is ahead of one token each `pace_s`, once the pod is free.

        Streams that are more than `lost_s` behind are past saving, and do not count.
        """
        if self._tokens_per_progress is None:
            return math.inf
        free_s, earned_s = self.free_s(now_s), pace_s * self._tokens_per_progress
        common_s = earned_s * self._progress - free_s
        leads_s = [common_s + since_s - earned_s * at for at, since_s in self._starts.values()]
        return min([lead_s for lead_s in leads_s if lead_s >= -lost_s], default=math.inf)

    def _skip(self, undone_s: float, due_s: float) -> None:
        """Takes back a prefill that the pod will never do. Those queued behind it move up."""
        self._clock_s -= undone_s
        for reservation, (progress, first_token_s) in self._starts.items():
            if first_token_s > due_s:
                self._starts[reservation] = progress, first_token_s - undone_s

    def _learn(self, metrics: PodMetrics | None, now_s: float) -> None:
        if metrics is self._metrics or metrics is None or metrics.output_tokens_total is None:
            return
        self.free_s(now_s)
        before, self._metrics = self._scrape, metrics
        after = self._scrape = _Scrape(now_s, metrics.output_tokens_total, self._summed_progress)
        if before is None or after.output_tokens < before.output_tokens:  # It restarted.
            return
        kept = math.exp((before.time_s - now_s) / _MEMORY_S)
        tokens = after.output_tokens - before.output_tokens
        progress = after.summed_progress - before.summed_progress
        self._recent_tokens = self._recent_tokens * kept + tokens
        self._recent_progress = self._recent_progress * kept + progress
        if self._recent_tokens >= _MIN_EVIDENCE_TOKENS and self._recent_progress > 0:
            self._tokens_per_progress = self._recent_tokens / self._recent_progress


def prefill_s(reservation: Reservation) -> float:
    """How long a request's prefill will stall the streams on its pod."""
    if reservation.split:
        return 0.0
    return reservation.work.weighted_tokens * reservation.pod.s_per_token
