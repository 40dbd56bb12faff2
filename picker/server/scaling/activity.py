"""What a pod did between two ticks, from its own metrics.

Those count all of its traffic, so every picker replica and worker finds the same load, whatever
share of the requests it carries.
"""

from typing import NamedTuple

from picker.core import PodMetrics

TICK_S = 5.0
# Gauges say too little about a longer gap between two scrapes.
_MAX_GAP_S = 30.0


class Activity(NamedTuple):
    """Counts are for each second, and levels are means over time. So those of pods add up."""

    busy: float  # The share of the time with a request running.
    steps: float
    prefill_tokens: float  # Computed, so without cached ones.
    prompt_tokens: float
    output_tokens: float
    requests: float
    running: float
    waiting: float
    kv_tokens: float  # Held by running requests.


class _Totals(NamedTuple):
    prompt_tokens: int
    hit_tokens: int
    output_tokens: int
    requests: int


class PodActivity:
    """Adds up one pod's scrapes until `take`."""

    def __init__(self) -> None:
        self.cache_tokens: int | None = None
        self.sequence_limit: int | None = None  # Set by `take` if a queue stood behind so many.
        self._last: tuple[float, PodMetrics] | None = None
        self._start_totals = _Totals(0, 0, 0, 0)
        self._restart()

    def _restart(self) -> None:
        self._span_s = self._busy_s = self._running_s = self._waiting_s = self._usage_s = 0.0
        self._was_held_back = True
        self._peak_running = 0

    def scraped(self, metrics: PodMetrics, now_s: float) -> None:
        if metrics.running is None:
            return
        last, self._last = self._last, (now_s, metrics)
        self.cache_tokens = metrics.cache_tokens
        if last is None or now_s - last[0] > _MAX_GAP_S:
            self._start_totals = _totals(metrics)
            self._restart()
            return
        # Each end of the gap stands for half of it.
        half_s = (now_s - last[0]) / 2
        for each in (last[1], metrics):
            self._span_s += half_s
            if each.running:
                self._busy_s += half_s
                self._running_s += half_s * each.running
                self._usage_s += half_s * (each.kv_usage or 0)
            self._waiting_s += half_s * (each.waiting or 0)
        self._peak_running = max(self._peak_running, metrics.running)
        # A queue behind a full cache says nothing of the engine's limit on sequences.
        self._was_held_back &= bool(metrics.waiting) and (metrics.kv_usage or 0) < 0.8

    def take(self) -> Activity | None:
        """What it did since the last call. None if it was not scraped, or has restarted."""
        self.sequence_limit = None
        if self._last is None or self._span_s <= 0:
            return None
        metrics, span_s = self._last[1], self._span_s
        before, now = self._start_totals, _totals(metrics)
        prompt, hit, output, requests = (b - a for a, b in zip(before, now, strict=True))
        busy_s, running_s = self._busy_s, self._running_s
        # Each step gives one token to every running request.
        steps = output * busy_s / running_s if running_s else output
        activity = Activity(
            busy_s / span_s,
            steps / span_s,
            max(0, prompt - hit) / span_s,
            prompt / span_s,
            output / span_s,
            requests / span_s,
            running_s / span_s,
            self._waiting_s / span_s,
            self._usage_s * (self.cache_tokens or 0) / span_s,
        )
        # A queue for prefill also stands, but then the running requests are not at a ceiling.
        if self._was_held_back and running_s >= 0.95 * self._peak_running * span_s > 0:
            self.sequence_limit = self._peak_running
        self._start_totals = now
        self._restart()
        # SGLang lists a counter only once it has counted, so only a busy pod must have them.
        lacks_counters = metrics.prompt_tokens_total is None and busy_s > 0
        return None if lacks_counters or min(prompt, hit, output, requests) < 0 else activity


def _totals(metrics: PodMetrics) -> _Totals:
    return _Totals(
        metrics.prompt_tokens_total or 0,
        metrics.cache_hit_tokens_total or 0,
        metrics.output_tokens_total or 0,
        metrics.prefill_requests_total or 0,
    )
