"""What a simulated run gave, request by request and in sum."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from picker.analysis.calculators import Profile
from picker.analysis.traces import Workload

DEFAULT_TPOT_SLO_S = 0.06
P99_FACTOR = 3
MAX_TOO_LARGE_SHARE = 0.01
NOTHING_FITS = "no request fits in a pod's cache: raise --cache-tokens"
_MAX_WAIT_GROWTH = 0.03  # seconds of wait gained in each second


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
    """Figures over the scored requests. One is None when no request speaks to it."""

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
    """A latency target: P90 to first token, P99 within three times that, and P90 per token."""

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
    scored: list[Served]  # those after the warm-up
    too_large: int  # requests that no pod's cache could hold, which the engine refused
    summary: Summary
    abandoned: bool = False  # cut short, as it could no longer hold the target

    @property
    def ends_with_growing_queue(self) -> bool:
        times_s = np.array([(each.arrival_s, each.ttft_s) for each in self.scored])
        return bool(self.scored) and queue_grows(*times_s.T)

    def figures(self, workload: Workload, target: Target) -> dict[str, Any]:
        """The run in sum, as `--json` prints it."""
        times_s = [(each.arrival_s, each.ttft_s, each.duration_s) for each in self.served]
        held = {"holds_target": target.strain(self.summary) <= 1}
        return asdict(self.summary) | delivery(workload, times_s)._asdict() | held

    def refusal_notes(self) -> list[str]:
        if not self.too_large:
            return []
        note = f"{self.too_large:,} requests exceed a pod's cache and were refused"
        if self.summary.too_large_share > MAX_TOO_LARGE_SHARE:
            note += f"; over {MAX_TOO_LARGE_SHARE:.0%} misses the target, see --cache-tokens"
        return [note]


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


class Delivery(NamedTuple):
    """What clients got in the scored time."""

    delivered_rps: float | None  # requests that finished in it, a second
    ttft_max_s: float | None  # of the requests that were open in it, whenever they came
    starved_clients: int | None  # of a closed loop: those that spent all of it on one turn


def delivery(workload: Workload, times_s: Iterable[tuple[float, float, float]]) -> Delivery:
    """`times_s` holds each request's arrival, time to first token and whole duration."""
    from_s, until_s = workload.scored_from_s, workload.duration_s
    finished = starved = 0
    waits_s = []
    for arrival_s, ttft_s, duration_s in times_s:
        if (end_s := arrival_s + duration_s) >= from_s:
            finished += end_s <= until_s
            starved += arrival_s <= from_s and end_s > until_s
            waits_s.append(ttft_s)
    return Delivery(
        finished / workload.scored_s if workload.scored_s > 0 else None,
        max(waits_s, default=None),
        starved if workload.closed_loop else None,
    )


def _percentiles(values: list[float]) -> tuple[float | None, float | None, float | None]:
    if not values:
        return None, None, None
    p50, p90, p99 = np.percentile(values, (50, 90, 99)).tolist()
    return p50, p90, p99


def queue_grows(arrivals_s: NDArray[np.float64], ttfts_s: NDArray[np.float64]) -> bool:
    """Whether the wait rises in step with time, and so would never stop rising."""
    fifth = len(ttfts_s) // 5
    if not fifth:
        return False
    first_s, last_s = np.median(ttfts_s[:fifth]), np.median(ttfts_s[-fifth:])
    passed_s = np.median(arrivals_s[-fifth:]) - np.median(arrivals_s[:fifth])
    return bool(last_s - first_s > max(_MAX_WAIT_GROWTH * passed_s, first_s / 2))
