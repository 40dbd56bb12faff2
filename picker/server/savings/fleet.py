"""The hits of one model's fleet, against those that round robin would have had."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from operator import sub
from typing import NamedTuple

from picker.analysis.calculators import DAY_S, DEFAULT_PROFILE, PROFILES, covers_a_day
from picker.core import Pod, RoundRobinEstimate, TokenPrompt
from picker.records import DecisionRecord, LiveRecord

_WINDOW_S = 300.0
_MARK_EVERY_S = 600.0
_TOKEN_KINDS = "looked_up", "gained", "lost", "reported_of", "reported", "pod_queries", "pod_hits"
_POD_TOTALS = "pod_queries", "pod_hits", "pod_output", "pod_requests"
# Only the ratios between its constants matter here. Each pod's learned speed gives the scale.
_PROFILE = PROFILES[DEFAULT_PROFILE]


class Sums(defaultdict[str, float]):
    """Counts that fade over `_WINDOW_S`. Those of several fleets add up to the pool's."""

    def __init__(self, *parts: "Sums") -> None:
        super().__init__(float)
        for part in parts:
            for name, value in part.items():
                self[name] += value

    def ratio(self, part: str, whole: str) -> float | None:
        # Long after the last request, what is left of it says nothing about now.
        return self[part] / self[whole] if self[whole] > 1e-6 else None

    def hit_rates(self, *, is_baseline: bool) -> dict[str, float | None]:
        """Measured from responses where most carry usage, and from the pods' counters otherwise."""
        if 2 * self["reported_of"] >= self["looked_up"] > 0:
            measured = self.ratio("reported", "reported_of")
        else:
            measured = self.ratio("pod_hits", "pod_queries")
        baseline = self.ratio("baseline", "looked_up")
        return {
            "measured": measured,
            "predicted": self.ratio("predicted", "looked_up"),
            "baseline": measured if is_baseline and measured is not None else baseline,
        }


class Work(NamedTuple):
    """Seconds of one replica, within a span of time."""

    span_s: float
    avoided_s: float
    baseline_s: float  # All that round robin would have done.


class FleetSavings:
    """One model's pods, and what has come of the requests that they served."""

    def __init__(self, now_s: float) -> None:
        self.sums = Sums()
        self.pods: Mapping[str, Pod] = {}
        # Since the start. docs/reference/metrics.md says what each kind is.
        self.tokens_total = dict.fromkeys(_TOKEN_KINDS, 0.0)
        self.seconds_total = dict.fromkeys(("gained", "lost", "baseline", "routed"), 0.0)
        self._round_robin = RoundRobinEstimate()
        self._pod_totals: dict[str, tuple[int, ...]] = {}
        self._refreshed_s = now_s
        self._marks: deque[tuple[float, float, float]] = deque()  # A day of times and both totals.

    def add(
        self,
        record: DecisionRecord,
        prompt: TokenPrompt | None,
        comparable_hit: int | None,
        *,
        is_baseline: bool,
    ) -> LiveRecord | None:
        """Counts a served request, and gives what was counted, for the log."""
        if record.skips_cache:
            return None  # No router can save it anything, and the engine counts no look-up for it.
        engine_tokens, reported = record.tokens_and_hit
        hit = record.predicted_cached_tokens if comparable_hit is None else comparable_hit
        if prompt and hit is not None:
            live = self._estimate(record, prompt, min(hit, prompt.tokens), is_baseline=is_baseline)
            if comparable_hit is not None and record.predicted_cached_tokens is not None:
                self.sums["error_of"] += prompt.tokens
                self.sums["error"] += abs(record.predicted_cached_tokens - comparable_hit)
        elif engine_tokens:
            live = LiveRecord(tokens=engine_tokens)  # It was routed blind, and gained nothing.
        else:
            return None

        tokens, seconds = self.tokens_total, self.seconds_total
        tokens["looked_up"] += live.tokens
        if reported is not None and engine_tokens:
            tokens["reported_of"] += engine_tokens
            tokens["reported"] += reported
        # Counters may only rise, so gains and losses are kept apart.
        for totals, gain in ((tokens, live.gained_tokens), (seconds, live.avoided_s)):
            totals["gained" if gain > 0 else "lost"] += abs(gain)
        if live.baseline_s is not None:
            seconds["baseline"] += live.baseline_s
            seconds["routed"] += live.baseline_s - live.avoided_s
            self.sums["baseline_work"] += live.baseline_s
            self.sums["work_avoided"] += live.avoided_s
        return live

    def _estimate(
        self, record: DecisionRecord, prompt: TokenPrompt, hit: int, *, is_baseline: bool
    ) -> LiveRecord:
        sums, tokens, (engine_tokens, reported) = self.sums, prompt.tokens, record.tokens_and_hit
        if not self._marks:  # A day counts from the first request, as it does in a log.
            self._marks.append((self._refreshed_s, 0.0, 0.0))
        output_tokens = record.output_tokens or self._typical_output_tokens()
        baseline_hit = hit
        if not is_baseline:
            baseline_hit = self._round_robin.cached_tokens(
                prompt.checkpoints(), tokens, output_tokens or 0, hit
            )
        sums["tokens"] += tokens
        sums["predicted"] += record.predicted_cached_tokens or 0
        sums["baseline"] += baseline_hit
        if record.engine_prompt_tokens and reported is not None:
            # Later sequences hit the first one's blocks under any router.
            sums["later_tokens"] += max(0, record.engine_prompt_tokens - tokens)
            sums["predicted"] += max(0, reported - hit)
            sums["baseline"] += max(0, reported - hit)
        sums["looked_up"] = sums["tokens"] + sums["later_tokens"]
        if reported is not None and engine_tokens:
            sums["reported_of"] += engine_tokens
            sums["reported"] += reported

        pod = self.pods.get(record.pod or "")
        scale = pod.s_per_token / _PROFILE.token_s if pod else 0.0
        prefill_s = scale * _PROFILE.prefill_work_s(tokens, baseline_hit)
        decode_s = scale * _PROFILE.decode_work_s(tokens, output_tokens) if output_tokens else None
        return LiveRecord(
            tokens=engine_tokens or tokens,
            gained_tokens=hit - baseline_hit,
            avoided_s=round(prefill_s - scale * _PROFILE.prefill_work_s(tokens, hit), 6),
            baseline_s=None if decode_s is None else round(prefill_s + decode_s, 6),
        )

    @property
    def avoided_s(self) -> float:
        """Since the start."""
        return self.seconds_total["gained"] - self.seconds_total["lost"]

    def refresh(self, pods: Mapping[str, Pod], now_s: float) -> None:
        decay = math.exp((self._refreshed_s - now_s) / _WINDOW_S)
        self._refreshed_s, self.pods = now_s, pods
        for name in self.sums:
            self.sums[name] *= decay
        self._round_robin.set_pods({name: pod.cache.capacity_tokens for name, pod in pods.items()})
        self._count_pod_totals(pods)

        marks = self._marks
        if marks and now_s - marks[-1][0] >= _MARK_EVERY_S:
            marks.append((now_s, self.avoided_s, self.seconds_total["baseline"]))
        while len(marks) > 1 and now_s - marks[1][0] >= DAY_S:
            marks.popleft()

    def _count_pod_totals(self, pods: Mapping[str, Pod]) -> None:
        """Adds what the pods' own counters have risen by since the last call."""
        earlier = self._pod_totals
        self._pod_totals = {
            name: (
                scraped.cache_query_tokens_total or 0,
                scraped.cache_hit_tokens_total or 0,
                scraped.output_tokens_total or 0,
                scraped.prefill_requests_total or 0,
            )
            for name, pod in pods.items()
            if (scraped := pod.metrics)
        }
        steps = [
            tuple(map(sub, now, before))
            for name, now in self._pod_totals.items()
            if (before := earlier.get(name, now)) != now
        ]
        # A restart makes the totals fall, and that step is left out.
        rises = zip(*(step for step in steps if min(step) >= 0), strict=True)
        for name, growth in zip(_POD_TOTALS, map(sum, rises), strict=False):
            self.sums[name] += growth
            if name in self.tokens_total:
                self.tokens_total[name] += growth

    def last_day(self) -> Work | None:
        """None until it has seen a whole daily cycle."""
        if not self._marks:
            return None
        since_s, avoided_s, baseline_s = self._marks[0]
        span_s = self._refreshed_s - since_s
        work = Work(span_s, self.avoided_s - avoided_s, self.seconds_total["baseline"] - baseline_s)
        return work if covers_a_day(span_s) else None

    def _typical_output_tokens(self) -> int | None:
        mean = self.sums.ratio("pod_output", "pod_requests")
        return None if mean is None else round(mean)
