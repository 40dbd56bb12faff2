"""Pod constants from a decision log.

Each request gives up to two equations, one for its prefill and one for its decoding: the time that
it took, against the steps and tokens that its pod worked through meanwhile. The batch limits show
in no metric, so a few are tried, by replaying the log with its own placements.
"""

from dataclasses import replace
from itertools import combinations, product
from math import log
from statistics import fmean, median
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES, Profile
from picker.analysis.sim.balancer import Arrival, Balancer
from picker.analysis.sim.setup import Setup
from picker.analysis.sim.simulation import simulate
from picker.analysis.traces import LogTrace, PodPlan
from picker.errors import InputError
from picker.records import DecisionRecord

_Array: TypeAlias = NDArray[np.float64]

MIN_REQUESTS = 10
_MAX_REQUESTS = 50_000
_MAX_UNPLACED_SHARE = 0.1
_REPLAYED_REQUESTS = 1500
_STEP_TOKENS = (8192, 2048, 512)
_CLEARLY_BETTER = 0.9
_OUTLIER_ERROR = 0.1
_MIN_STEP_S = 1e-6
_MAX_TIMING_S = 86_400
_DEFAULT = PROFILES[DEFAULT_PROFILE]


class Fit(NamedTuple):
    profile: Profile
    requests: int
    typical_error: float  # the median share by which a replay misses a request's latency


def fit_profile(trace: LogTrace) -> Fit:
    """One set of constants for all pods. Raises `InputError` if the log cannot give them."""
    trace = _as_the_pods_saw_it(trace)
    records = trace.records
    unplaced_share = sum(_only_pod(record) is None for record in records) / len(records)
    if unplaced_share > _MAX_UNPLACED_SHARE:
        raise InputError(
            f"{unplaced_share:.0%} of the log's served requests have no known pod or were split "
            "over two, and a fit would blame their load on the rest: give --profile"
        )
    by_pod: dict[str, list[tuple[DecisionRecord, int]]] = {}
    for record, request in zip(records, trace.workload.requests, strict=False):
        pod = _only_pod(record)
        if pod and _is_timing(record.duration_s) and record.completed is not False:
            by_pod.setdefault(pod, []).append((record, request.output_tokens))
    count = sum(map(len, by_pod.values()))
    if count < MIN_REQUESTS:
        raise InputError(
            f"a fit needs {MIN_REQUESTS} finished requests, and the log has {count}: give --profile"
        )
    pods = [_Timeline(timed, trace.records[0].time) for timed in by_pod.values()]
    peak = max(pod.peak_decoding() for pod in pods)
    limits = [max(peak, _DEFAULT.max_sequences)]
    if 0 < peak < min(limits[0], max(pod.in_flight.max() + 1 for pod in pods)):
        limits.append(peak)
    cache_tokens = trace.cache_tokens or _DEFAULT.cache_tokens
    best: tuple[float, Fit] | None = None
    for max_sequences, step_tokens in product(limits, _STEP_TOKENS):
        equations = np.vstack([pod.equations(step_tokens, max_sequences) for pod in pods])
        step_s, token_s, prefill_s, decode_s, overhead_s = _solve(equations).tolist()
        costs_s = (max(step_s, _MIN_STEP_S), token_s, prefill_s, decode_s)
        profile = Profile(*costs_s, cache_tokens, step_tokens, max_sequences, overhead_s)
        errors = _replay_errors(trace, profile)
        if best is None or fmean(errors) < _CLEARLY_BETTER * best[0]:
            best = fmean(errors), Fit(profile, count, median(errors))
    assert best is not None
    return best[1]


def _as_the_pods_saw_it(trace: LogTrace) -> LogTrace:
    """The start of the trace, with each request arriving when it left the picker's queue."""
    pairs = []
    for record, request in zip(
        trace.records[:_MAX_REQUESTS], trace.workload.requests, strict=False
    ):
        held_s = record.queued_s if record.queued_s and _is_timing(record.queued_s) else 0.0
        sent = msgspec.structs.replace(
            record,
            time=record.time + held_s,
            ttft_s=record.ttft_s and record.ttft_s - held_s,
            duration_s=record.duration_s and record.duration_s - held_s,
        )
        pairs.append((sent, request._replace(arrival_s=request.arrival_s + held_s)))
    pairs.sort(key=lambda pair: pair[0].time)
    workload = replace(trace.workload, requests=[request for _, request in pairs])
    return replace(trace, workload=workload, records=[record for record, _ in pairs])


class _Timeline:
    """One pod's requests, by arrival."""

    def __init__(self, timed: list[tuple[DecisionRecord, int]], origin: float) -> None:
        rows = [
            (
                record.time - origin,
                record.ttft_s
                if _is_timing(record.ttft_s) and record.streamed is not False
                else np.nan,
                record.duration_s,
                record.prompt_tokens,
                _cached_tokens(record),
                output_tokens,
                record.output_tokens is not None,
            )
            for record, output_tokens in timed
        ]
        self.arrival, ttft, duration, prompt, cached, output, known = np.array(rows, float).T
        self.streamed = ~np.isnan(ttft)
        self.length_known = known > 0
        self.end = self.arrival + duration
        self.first = np.minimum(self.arrival + np.nan_to_num(ttft), self.end)
        self.steps = output - 1
        self.uncached = np.maximum(prompt - cached, 1)
        self.prefill_context = self.uncached * (prompt + cached) / 2
        self.decode_context = self.steps * (prompt + output / 2)
        self.in_flight = _open_at(self.arrival, self.arrival, self.end)
        self.ahead = _open_at(self.arrival, self.arrival, self.first)

    def peak_decoding(self) -> int:
        first, end = self.first[self.streamed], self.end[self.streamed]
        return int(_open_at((first + end) / 2, first, end).max(initial=0))

    def equations(self, step_tokens: int, max_sequences: int) -> _Array:
        """Rows of steps, tokens, prefill context, decode context, requests, and then seconds."""
        prefill_steps = np.ceil(self.uncached / step_tokens)
        ones = np.ones_like(self.steps)
        unqueued = (self.ahead == 0) & (self.in_flight < max_sequences)

        # On a busy pod a request first waits for the step that is under way.
        steps = prefill_steps + 0.5 * (self.in_flight > 0)
        others = steps * self.in_flight
        context = self.decode_context.sum() / max(self.steps.sum(), 1)
        columns = (steps, self.uncached + others, self.prefill_context, others * context, ones)
        prefill = np.column_stack((*columns, self.first - self.arrival))
        # A prompt of several steps can share its last one with a later arrival.
        alone = _open_at(self.first, self.arrival, self.first + 1e-3) <= 1

        # Prefill counts as done at its first token, which has to fall clearly inside the interval.
        margin = np.where(self.streamed, 1e-3, -1e-6)
        since, until = self.first + margin, self.end + 1e-3
        decode = np.column_stack(
            (
                self.steps + np.where(self.streamed, 0, prefill_steps),
                _done_between(since, until, self.first, self.uncached) + self._spread(self.steps),
                _done_between(since, until, self.first, self.prefill_context),
                self._spread(self.decode_context),
                ~self.streamed,
                self.end - self.first,
            )
        )
        usable = np.where(self.streamed, self.steps > 0, self.in_flight < max_sequences)
        if self.length_known.mean() > 0.5:
            usable &= self.length_known
        return np.vstack((prefill[self.streamed & unqueued & alone], decode[usable]))

    def _spread(self, amounts: _Array) -> _Array:
        """How much falls within each request's decoding, if all go at an even pace."""
        pace = amounts / np.maximum(self.end - self.first, 1e-4)
        times = np.concatenate((self.first, np.maximum(self.end, self.first + 1e-4)))
        order = np.argsort(times, kind="stable")
        times, paces = times[order], np.cumsum(np.concatenate((pace, -pace))[order])
        done = np.concatenate(([0], np.cumsum(paces[:-1] * np.diff(times))))
        return np.asarray(np.interp(self.end, times, done) - np.interp(self.first, times, done))


def _only_pod(record: DecisionRecord) -> str | None:
    return None if record.prefill else record.pod or None


def _is_timing(seconds: float | None) -> bool:
    return seconds is not None and _MIN_STEP_S <= seconds <= _MAX_TIMING_S


def _cached_tokens(record: DecisionRecord) -> int:
    if record.cached_tokens is not None:
        return record.cached_tokens
    return record.predicted_cached_tokens or 0


def _open_at(times: _Array, starts: _Array, ends: _Array) -> _Array:
    begun = np.searchsorted(np.sort(starts), times, "left")
    ended = np.searchsorted(np.sort(ends), times, "left")
    return np.asarray(np.maximum(begun - ended, 0), float)


def _done_between(since: _Array, until: _Array, times: _Array, amounts: _Array) -> _Array:
    order = np.argsort(times)
    done = np.concatenate(([0], np.cumsum(amounts[order])))
    sorted_times = times[order]
    return np.asarray(
        done[sorted_times.searchsorted(until)] - done[sorted_times.searchsorted(since)]
    )


def _solve(equations: _Array) -> _Array:
    """Least squares on relative error, with no negative constant and little heed to outliers."""
    equations = equations[equations[:, -1] > 0]
    if not len(equations):
        raise InputError("no request in the log has timings that a fit can use: give --profile")
    terms, seconds = equations[:, :-1], equations[:, -1]
    weights = 1 / seconds
    for _ in range(6):
        constants = _non_negative(terms * weights[:, None], seconds * weights)
        # Weighing by the measured time would favour the lucky requests, and bias the fit low.
        expected = np.maximum(terms @ constants, seconds / 10)
        errors = np.abs(seconds / expected - 1)
        weights = np.sqrt(_OUTLIER_ERROR / np.maximum(errors, _OUTLIER_ERROR)) / expected
    return constants


def _non_negative(terms: _Array, values: _Array) -> _Array:
    """With five unknowns, every choice of those that are not zero can be tried."""
    scale = np.maximum(np.linalg.norm(terms, axis=0), 1e-300)
    scaled = terms / scale
    gram, moments = scaled.T @ scaled, scaled.T @ values
    best, best_gain = np.zeros(len(scale)), 0.0
    for size in range(1, len(scale) + 1):
        for chosen in map(list, combinations(range(len(scale)), size)):
            found = np.linalg.lstsq(gram[np.ix_(chosen, chosen)], moments[chosen], rcond=1e-10)[0]
            gain = float(found @ moments[chosen])
            if found.min() >= 0 and gain > best_gain * (1 + 1e-9):
                best, best_gain = np.zeros(len(scale)), gain
                best[chosen] = found
    return np.asarray(best / scale)


class _AsLogged(Balancer):
    def __init__(self, pods: list[int]) -> None:
        self._pods = pods

    def route(self, arrival: Arrival, now_s: float) -> int:
        return self._pods[arrival.number]


def _replay_errors(trace: LogTrace, profile: Profile) -> list[float]:
    records = trace.records[:_REPLAYED_REQUESTS]
    numbers: dict[str | None, int] = {}
    pods = [numbers.setdefault(_only_pod(record), len(numbers)) for record in records]
    workload = replace(trace.workload.first(len(records)), pods=(PodPlan(),) * len(numbers))
    errors = []
    for served in simulate(workload, Setup(profile=profile), balancer=_AsLogged(pods)).served:
        record = records[served.number]
        if _only_pod(record) is None:  # replayed on a pod of their own, which proves nothing
            continue
        pairs = [(served.duration_s, record.duration_s)]
        if record.streamed is not False:
            pairs.append((served.ttft_s, record.ttft_s))
        errors += [abs(log(ours / real)) for ours, real in pairs if real and _is_timing(real)]
    return errors or [1.0]
