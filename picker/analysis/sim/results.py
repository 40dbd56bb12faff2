"""What a simulated run gave, request by request and in sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np

from picker.analysis.calculators.profiles import Profile

DEFAULT_TPOT_SLO_S = 0.06
P99_FACTOR = 3
MAX_TOO_LARGE_SHARE = 0.01


class Served(NamedTuple):
    number: int  # its place in the workload
    arrival_s: float
    pod: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    ttft_s: float
    duration_s: float
    prefiller: int | None = None  # if set, the cached tokens are this pod's


@dataclass(frozen=True, slots=True)
class Summary:
    """Over the scored requests. A figure is None when no request speaks to it."""

    requests: int
    hit_rate: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    ttft_p99_s: float | None
    tpot_p50_s: float | None
    tpot_p90_s: float | None
    tpot_p99_s: float | None
    e2e_p50_s: float | None
    e2e_p90_s: float | None
    e2e_p99_s: float | None
    prefill_work_s: float  # replica time, without the fixed cost of each step
    decode_work_s: float
    too_large_share: float = 0.0  # refused, and so in none of the figures above


@dataclass(frozen=True, slots=True)
class Target:
    """P90 time to first token, P99 within three times that, and P90 time per output token."""

    ttft_s: float
    tpot_s: float = DEFAULT_TPOT_SLO_S

    def strain(self, summary: Summary) -> float:
        """The worst ratio of a latency to its limit: the target holds up to 1."""
        if summary.too_large_share > MAX_TOO_LARGE_SHARE:
            return inf
        if summary.ttft_p90_s is None or summary.ttft_p99_s is None:
            return inf
        return max(
            summary.ttft_p90_s / self.ttft_s,
            summary.ttft_p99_s / (P99_FACTOR * self.ttft_s),
            (summary.tpot_p90_s or 0.0) / self.tpot_s,
        )


@dataclass(frozen=True, slots=True)
class Run:
    served: list[Served]  # in the workload's order, warm-up included
    too_large: int  # requests that no pod's cache could hold, which the engine refused
    summary: Summary
    abandoned: bool = False  # cut short, as it could no longer hold the target


def summarise(served: Sequence[Served], profile: Profile, too_large: int = 0) -> Summary:
    prompt_tokens = sum([each.prompt_tokens for each in served])
    tpots_s = [
        (each.duration_s - each.ttft_s) / (each.output_tokens - 1)
        for each in served
        if each.output_tokens > 1
    ]
    return Summary(
        len(served),
        sum([each.cached_tokens for each in served]) / prompt_tokens if served else None,
        *_percentiles([each.ttft_s for each in served]),
        *_percentiles(tpots_s),
        *_percentiles([each.duration_s for each in served]),
        sum([profile.prefill_work_s(each.prompt_tokens, each.cached_tokens) for each in served]),
        sum([profile.decode_work_s(each.prompt_tokens, each.output_tokens) for each in served]),
        too_large / (too_large + len(served)) if too_large else 0.0,
    )


def _percentiles(values: list[float]) -> tuple[float | None, float | None, float | None]:
    if not values:
        return None, None, None
    p50, p90, p99 = np.percentile(values, (50, 90, 99)).tolist()
    return p50, p90, p99
