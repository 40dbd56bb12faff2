"""Gauges of what routing saves right now. `picker report` does this more exactly, from the log."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TypeVar

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.analysis.calculators import (
    DEFAULT_PROFILE,
    PROFILES,
    Assumptions,
    annual_usd,
    choose,
    replicas_needed,
)
from picker.core import RoundRobinEstimate, Router, TokenPrompt
from picker.records import DecisionRecord
from picker.server.config import LiveConfig
from picker.server.requests import RequestResult

_Entry = TypeVar("_Entry")

WINDOW_S = 300.0
_REFRESH_S = 1.0
# Only the ratios between its constants matter here.
_PROFILE = PROFILES[DEFAULT_PROFILE]
_MAX_FACTOR = 0.999


class LiveSavings(Collector):
    def __init__(self, router: Router, config: LiveConfig, assumptions: Assumptions) -> None:
        settings = config.settings
        self._config = config
        self._router = router
        self._assumptions = assumptions
        self._hourly_usd = _entry("--gpu", settings.gpu, assumptions.gpu_hourly_usd)
        self._size = _entry("--model-size", settings.model_size, assumptions.model_sizes)
        self._workload = _entry("--workload", settings.workload, assumptions.workloads)
        self._round_robin = RoundRobinEstimate()
        self._sums: defaultdict[str, float] = defaultdict(float)  # Each fades over WINDOW_S.
        self._pod_totals: dict[str, Counter[str]] = {}
        self._avoided_s = 0.0
        self._refreshed_s: float | None = None

    @property
    def _is_baseline(self) -> bool:
        """Under the user's own balancer nothing is saved yet, whatever an estimate would say."""
        return self._config.policy in ("shadow", "round-robin")

    def count(self, record: DecisionRecord, result: RequestResult) -> None:
        if result.prompt and result.status == 200 and not result.error:
            self.add(record, result.prompt, result.comparable_hit, time.monotonic())

    def add(
        self, record: DecisionRecord, prompt: TokenPrompt, comparable_hit: int | None, now_s: float
    ) -> None:
        if self._refreshed_s is None or now_s - self._refreshed_s >= _REFRESH_S:
            self._refresh(now_s)
        if record.skips_cache:
            return  # No router can save it anything, and the engine counts no look-up for it.
        sums, (engine_tokens, reported) = self._sums, record.tokens_and_hit
        predicted = record.predicted_cached_tokens
        hit = predicted if comparable_hit is None else comparable_hit
        if hit is None:
            return
        tokens = prompt.tokens
        hit = min(hit, tokens)
        output_tokens = record.output_tokens or self._typical_output_tokens()
        baseline_hit = hit
        if not self._is_baseline:
            baseline_hit = self._round_robin.cached_tokens(
                prompt.checkpoints(), tokens, output_tokens or 0, hit
            )
        ours_s, theirs_s = _prefill_s(tokens, hit), _prefill_s(tokens, baseline_hit)
        sums["requests"] += 1
        sums["tokens"] += tokens
        sums["predicted"] += predicted or 0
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
        if comparable_hit is not None and predicted is not None:
            sums["error_of"] += tokens
            sums["error"] += abs(predicted - comparable_hit)
        if output_tokens is not None:
            sums["work_avoided"] += theirs_s - ours_s
            sums["baseline_work"] += theirs_s + _decode_s(tokens, output_tokens)
        if pod := self._router.pods.get(record.pod or ""):
            self._avoided_s += (theirs_s - ours_s) * pod.s_per_token / _PROFILE.token_s

    def collect(self) -> Iterator[Metric]:
        self._refresh(time.monotonic())
        rates = {
            "measured": self._measured_hit_rate(),
            "predicted": self._ratio("predicted", "looked_up"),
            "baseline": self._ratio("baseline", "looked_up"),
        }
        if self._is_baseline and rates["measured"] is not None:
            rates["baseline"] = rates["measured"]
        factors = {
            "assumed": self._workload.factor,
            "measured": self._ratio("work_avoided", "baseline_work"),
        }
        dollars = {kind: self._annual_usd(factor) for kind, factor in factors.items()}
        yield _by_kind("hit_rate", "Share of prompt tokens that were cached.", rates)
        yield _by_kind("savings_factor", "Share of all compute saved over round robin.", factors)
        yield _by_kind("savings_estimate_usd_per_year", "By the calculator; illustrative.", dollars)
        yield GaugeMetricFamily(
            "picker_prefill_seconds_avoided", "Since start, over round robin.", self._avoided_s
        )
        if (error := self._ratio("error", "error_of")) is not None:
            text = "Gap between predicted and reported hits, as a share of prompt tokens."
            yield GaugeMetricFamily("picker_prediction_error_ratio", text, error)

    def _refresh(self, now_s: float) -> None:
        elapsed_s = 0.0 if self._refreshed_s is None else now_s - self._refreshed_s
        self._refreshed_s = now_s
        decay = math.exp(-elapsed_s / WINDOW_S)
        for name in self._sums:
            self._sums[name] *= decay
        self._sums["seconds"] += WINDOW_S * (1 - decay)
        pods = self._router.pods
        self._round_robin.set_pods({name: pod.cache.capacity_tokens for name, pod in pods.items()})
        totals = {
            name: Counter(
                pod_queries=scraped.cache_query_tokens_total or 0,
                pod_hits=scraped.cache_hit_tokens_total or 0,
                pod_output=scraped.output_tokens_total or 0,
                pod_requests=scraped.prefill_requests_total or 0,
            )
            for name, pod in pods.items()
            if (scraped := pod.metrics)
        }
        for pod, now in totals.items():
            # A restart makes the totals fall, and that step is left out.
            if (before := self._pod_totals.get(pod)) is not None and now >= before:
                for name, growth in (now - before).items():
                    self._sums[name] += growth
        self._pod_totals = totals

    def _measured_hit_rate(self) -> float | None:
        """From responses where most carry usage, and from the pods' counters otherwise."""
        if 2 * self._sums["reported_of"] >= self._sums["looked_up"] > 0:
            return self._ratio("reported", "reported_of")
        return self._ratio("pod_hits", "pod_queries")

    def _typical_output_tokens(self) -> int | None:
        mean = self._ratio("pod_output", "pod_requests")
        return None if mean is None else round(mean)

    def _annual_usd(self, factor: float | None) -> float | None:
        rps, tokens = self._ratio("requests", "seconds"), self._ratio("tokens", "requests")
        if factor is None or rps is None or tokens is None:
            return None
        if rps < 1e-3 or tokens < 1:
            return 0.0
        before, after = (
            replicas_needed(rps, tokens, self._size.replica_rps, share, self._assumptions)
            for share in (0, min(max(round(factor, 6), 0), _MAX_FACTOR))
        )
        gpus = (before - after) * self._size.gpus_per_replica
        return annual_usd(gpus, self._hourly_usd, self._assumptions)

    def _ratio(self, part: str, whole: str) -> float | None:
        # Long after the last request, what is left of it says nothing about now.
        return self._sums[part] / self._sums[whole] if self._sums[whole] > 1e-6 else None


def _entry(flag: str, name: str, table: dict[str, _Entry]) -> _Entry:
    return table[choose(flag, name, table)]


def _prefill_s(tokens: int, hit: int) -> float:
    return (tokens - hit) * (_PROFILE.token_s + _PROFILE.prefill_context_s * (tokens + hit) / 2)


def _decode_s(tokens: int, output_tokens: int) -> float:
    context = tokens + output_tokens / 2
    return output_tokens * (_PROFILE.token_s + _PROFILE.decode_context_s * context)


def _by_kind(name: str, text: str, values: dict[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"picker_{name}", text, labels=["kind"])
    for kind, value in values.items():
        if value is not None:
            family.add_metric([kind], value)
    return family
