"""What the log shows for each assumption of the calculators. `conclude` gives the verdicts."""

from collections.abc import Sequence
from functools import partial
from math import floor

import numpy as np

from picker.analysis.calculators import peak_kv_from_cache, percent
from picker.analysis.report.intervals import (
    Interval,
    chance_interval,
    quantile_levels,
    ratio_interval,
)
from picker.analysis.report.options import Options
from picker.analysis.report.replay import UNKNOWN_POD, Facts, Gain, WhatIf
from picker.analysis.report.schema import Basis, Check
from picker.analysis.report.store import Store
from picker.records import DecisionRecord

_MIN_SAMPLES = 5
_KV_LEVEL = 0.99
_NO_USAGE = "No response carried its usage; start vLLM with --enable-force-include-usage."
_NO_SNAPSHOT = "No fleet snapshot gives the pods' cache size."


def measure_assumptions(
    store: Store, facts: Facts, result: WhatIf, options: Options
) -> list[Check]:
    checker = _Checker(store, facts, result, options)
    return [
        checker.savings_factor(),
        checker.replica_rps(),
        checker.prefill_speedup(),
        checker.shared_share(),
        checker.return_chance(),
        *checker.cuts(),
        *checker.memory(),
        checker.latency_budget(),
    ]


def _check(
    name: str, title: str, unit: str, found: Interval | None, detail: str, basis: Basis = "measured"
) -> Check:
    return Check(
        name=name,
        title=title,
        unit=unit,
        measured=found.value if found else None,
        low=found.low if found else None,
        high=found.high if found else None,
        basis=basis,
        detail=detail,
    )


class _Checker:
    def __init__(self, store: Store, facts: Facts, result: WhatIf, options: Options) -> None:
        self._store = store
        self._facts = facts
        self._result = result
        self._options = options
        self._assumptions = options.assumptions
        self._gain = result.promised or result.made
        self._basis: Basis = "forecast" if result.promised else "simulated"
        self._no_replay = f"Needs a replay, but {result.no_replay_because}."

    def savings_factor(self) -> Check:
        gain = self._gain
        found = gain.factor(gain.replays.scored) if gain else None
        detail = "The share of all work that routing avoids." if gain else self._no_replay
        return _check("savings_factor", "Savings factor", "share", found, detail, self._basis)

    def replica_rps(self) -> Check:
        assumptions, sizing = self._assumptions, self._result.sizing
        row = partial(_check, "replica_rps", "Requests per replica", "req/s", basis="simulated")
        if sizing is None or sizing.baseline.pods is None:
            cause = self._result.no_sizing_because or "no fleet holds the target under the baseline"
            return row(None, f"Needs a fleet size, but {cause}.")
        size = (self._facts.traffic.mean_tokens or 0) / assumptions.reference_tokens
        load, pods = sizing.peak_rps * sizing.headroom * size, sizing.baseline.pods
        detail = (
            f"At {assumptions.reference_tokens:,} tokens each, under {sizing.baseline.policy}, "
            "at the latency target."
        )
        if pods == 1:
            return row(None, f"Needs more load: one replica holds the peak of {load:.3g} a second.")
        return row(Interval(load / pods, load / pods, load / (pods - 1)), detail)

    def prefill_speedup(self) -> Check:
        row = partial(_check, "prefill_speedup", "Prefill speed-up on a hit", "×")
        # The quickest quarter, as those hardly queued.
        miss, hit = (
            self._quantile("pod_ttft_s / tokens", 0.25, f"pod_ttft_s > 0 AND {which}")
            for which in ("hit < tokens / 10", "hit > tokens / 2")
        )
        if not (miss and miss.low and miss.high and hit and hit.low and hit.high):
            return row(
                None, f"Needs {_MIN_SAMPLES} streamed hits and {_MIN_SAMPLES} streamed misses."
            )
        found = Interval(miss.value / hit.value, miss.low / hit.high, miss.high / hit.low)
        return row(found, "Time to first token per prompt token, of misses over that of hits.")

    def shared_share(self) -> Check:
        rows = self._store.run(
            """SELECT sum(seen)::DOUBLE, sum(tokens)::DOUBLE FROM (
                SELECT seen, tokens, ntile(10) OVER (ORDER BY time) AS batch FROM requests
                WHERE token_source IS NOT NULL AND tokens IS NOT NULL)
            GROUP BY batch ORDER BY batch"""
        ).fetchall()
        found = ratio_interval(*np.array(rows).T) if rows else None
        detail = (
            "Prompt tokens that an earlier prompt had." if found else "No prompt could be read."
        )
        return _check("shared_share", "Shared share", "share", found, detail)

    def return_chance(self) -> Check:
        gain, pods = self._gain, self._facts.fleet.pods_at_end
        title = "Chance to return to a prefix's last pod"
        row = partial(_check, "random_return_chance", title, "share")
        if gain is None:
            return row(None, self._no_replay)
        logged = [record.endpoint for record in gain.replays.records]
        found = _returns(
            gain.replays.records, logged if gain.is_forecast else list(gain.before.pod)
        )
        if found is None:
            return row(None, f"Needs {_MIN_SAMPLES} requests that repeat a prefix.")
        chance = f" Pure chance gives 1 in {pods}." if pods else ""
        if gain.is_forecast:
            return row(found, f"Under the logged balancer.{chance}")
        return row(found, f"Under {gain.before_policy}.{chance}", basis="simulated")

    def cuts(self) -> list[Check]:
        misses = partial(_check, "miss_cut", "Miss cut", "share", basis=self._basis)
        latency = partial(_check, "latency_cut", "Latency cut", "share", basis=self._basis)
        if self._gain is None:
            return [misses(None, self._no_replay), latency(None, self._no_replay)]
        cut = (self._result.forecast or self._result).savings.miss_cut
        found = None if cut is None else Interval(cut)
        if cut is not None and (margin := self._gain.miss_cut_margin()) is not None:
            found = Interval(cut, cut - margin, min(1.0, cut + margin))
        return [
            misses(found, "Missed tokens that routing removes."),
            latency(*_latency_cut(self._gain)),
        ]

    def memory(self) -> list[Check]:
        budget, cache_tokens = self._options.memory, self._facts.fleet.cache_tokens
        spread = self._facts.traffic.kv_tokens
        peak = Interval(round(spread.p99)) if spread else None
        about_peak = "The 99th percentile of prompt and output together."
        if peak and (reported := self._quantile("tokens + output_tokens", _KV_LEVEL)):
            ends = (peak.value, reported.low or peak.value, reported.high or peak.value)
            peak = Interval(peak.value, min(ends), max(ends))
        cache = _check(
            *("cache_tokens", "Cache of one pod", "tokens"),
            Interval(cache_tokens) if cache_tokens else None,
            "From the pods' metrics; every replay uses it." if cache_tokens else _NO_SNAPSHOT,
        )
        peak_kv = partial(_check, "peak_kv", "Peak KV per user")
        users = partial(_check, "concurrency", "Users per pod", "users")
        if peak is None or not cache_tokens:
            missing = _NO_SNAPSHOT if peak else _NO_USAGE
            in_tokens = peak_kv("tokens", peak, about_peak if peak else missing)
            return [cache, in_tokens, users(None, missing)]

        fewest, most = (end and floor(cache_tokens / end) for end in (peak.high, peak.low))
        allowed = Interval(floor(cache_tokens / peak.value), fewest, most)
        room = users(allowed, "Requests of that peak that the real cache holds.")
        if budget is None:
            hint = " Give --gpu-gb, --weights and --peak-kv to check a budget."
            return [cache, peak_kv("tokens", peak, about_peak + hint), room]
        sizes = (budget.gpu_gb, budget.weights_gb, peak.value, cache_tokens)
        gb_per_token = peak_kv_from_cache(*sizes, self._assumptions) / peak.value
        in_gb = Interval(
            peak.value * gb_per_token, *(end and end * gb_per_token for end in peak[1:])
        )
        return [cache, peak_kv("GB", in_gb, about_peak), room]

    def latency_budget(self) -> Check:
        found = self._quantile("1000 * duration_s", 0.95)
        row = ("latency_budget", "Latency of a request", "ms")
        detail = "The 95th percentile of one whole request."
        missing = f"Needs {_MIN_SAMPLES} served requests."
        return _check(*row, found, detail if found else missing)

    def _quantile(self, value: str, level: float, where: str = "true") -> Interval | None:
        rows = f"FROM requests WHERE tokens IS NOT NULL AND {where}"
        samples = self._store.value(f"SELECT count({value}) {rows}")
        if samples < _MIN_SAMPLES:
            return None
        query = f"SELECT quantile_cont({value}, $levels::DOUBLE[]) {rows}"
        return Interval(*self._store.value(query, levels=quantile_levels(level, samples)))


def _latency_cut(gain: Gain) -> tuple[Interval | None, str]:
    first_token, whole = gain.latency_cut("ttft_s"), gain.latency_cut("duration_s")
    if first_token is None or whole is None:
        return None, "A queue grows without end on these pods, so no ratio of latencies would hold."
    return first_token, (
        "Of the median time to first token. "
        f"End to end, the median falls by {percent(whole.value)}."
    )


def _returns(records: list[DecisionRecord], pods: Sequence[object]) -> Interval | None:
    last_pod: dict[str, object] = {}
    returned = []
    for record, pod in zip(records, pods, strict=True):
        hashes = record.prefix or []
        deepest = next((each for each in reversed(hashes) if each in last_pod), None)
        if deepest is not None and UNKNOWN_POD not in (pod, last_pod[deepest]):
            returned.append(bool(last_pod[deepest] == pod))
        last_pod.update(dict.fromkeys(hashes, pod))
    return chance_interval(sum(returned), len(returned)) if len(returned) >= _MIN_SAMPLES else None
