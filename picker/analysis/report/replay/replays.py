"""The sampled windows, replayed under one policy after another on the same model of a pod."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES, Profile
from picker.analysis.report.replay.windows import UNKNOWN_POD, Windows, logged_hit_tokens
from picker.analysis.report.snapshots import Levers
from picker.analysis.sim import Served, Setup, fit_profile, simulate
from picker.analysis.traces import LogTrace, Segment, log_trace
from picker.errors import InputError
from picker.records import DecisionRecord, FleetSnapshot

Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

_FITTED_REQUESTS = 500
_MAX_FIT_ERROR = 0.5
_MAX_UNPLACED_SHARE = 0.1
_TELLING_REQUESTS = 5
_TELLING_RATIO = 1.25


@dataclass(frozen=True, slots=True)
class PodModel:
    """The pod constants that a replay runs on, and how far they can be trusted."""

    timing: Profile
    pricing: Profile  # Turns tokens into work.
    source: str
    doubt: str | None  # Why it cannot size a fleet.
    is_borrowed: bool = False  # `pricing` is another pod's: its ratios serve, its seconds do not.


def pod_model(
    records: list[DecisionRecord],
    snapshots: list[FleetSnapshot],
    given: Profile | None,
    cache_tokens: int | None,
) -> PodModel:
    """The given profile, or one fitted to the records. A measured cache size overrides either."""
    base = given or PROFILES[DEFAULT_PROFILE]
    base = replace(base, cache_tokens=cache_tokens or base.cache_tokens)
    if given:
        return PodModel(base, base, "given", None)
    fallback = f"the estimates for {DEFAULT_PROFILE}"
    sample = _most_prefill(records)
    unplaced = _unplaced_doubt(records) or _unplaced_doubt(sample)
    fitted = [record for record in sample if record.endpoint != UNKNOWN_POD]
    try:
        fit = fit_profile(_with_logged_hits(log_trace(fitted, snapshots)))
    except InputError:
        too_few = "too few timed requests to fit the pods' speed to"
        return PodModel(base, base, fallback, unplaced or too_few, is_borrowed=True)
    if unplaced:
        return PodModel(fit.profile, base, fallback, unplaced, is_borrowed=True)
    if fit.typical_error > _MAX_FIT_ERROR or not fit.profile.prefill_work_s(1000, 0):
        # The fit still keeps about as many requests in flight as the log had.
        no_fit = "the logged latencies fit no pod model"
        return PodModel(fit.profile, base, fallback, no_fit, is_borrowed=True)
    profile = _with_sound_split(fit.profile, fitted)
    source = (
        f"fitted to {fit.requests:,} requests, typically {fit.typical_error:.0%} off in latency"
    )
    doubt = None if cache_tokens else "no fleet snapshot gives the pods' cache size"
    return PodModel(profile, profile, source, doubt)


def _unplaced_doubt(records: list[DecisionRecord]) -> str | None:
    """Why no fit can be trusted, if many requests have no known pod.

    A fit blames their load on the other requests, and slow pods make routing look better.
    """
    share = sum(record.endpoint == UNKNOWN_POD for record in records) / len(records)
    if share <= _MAX_UNPLACED_SHARE:
        return None
    return (
        f"{share:.0%} of the requests at the peak have no known pod (`endpoint` is null), "
        "so the pods' speed cannot be fitted"
    )


def _most_prefill(records: list[DecisionRecord]) -> list[DecisionRecord]:
    """The consecutive records with the most missed tokens, since savings rest on a miss's price."""
    count = min(len(records), _FITTED_REQUESTS)
    missed = np.cumsum([0, *((r.prompt_tokens or 0) - logged_hit_tokens(r) for r in records)])
    first = int(np.argmax(missed[count:] - missed[: len(missed) - count]))
    return records[first : first + count]


def _with_sound_split(profile: Profile, records: list[DecisionRecord]) -> Profile:
    """The profile, with prefill time split between tokens and context as it is on a GPU.

    This is only for prefills that all had like contexts, from which a fit cannot tell the two
    apart.
    """
    contexts = sorted(((r.prompt_tokens or 0) + logged_hit_tokens(r)) / 2 for r in records)
    if contexts[-_TELLING_REQUESTS] >= _TELLING_RATIO * contexts[_TELLING_REQUESTS - 1]:
        return profile
    usual, context = PROFILES[DEFAULT_PROFILE], contexts[len(contexts) // 2]
    ours_s, usual_s = (p.token_s + p.prefill_context_s * context for p in (profile, usual))
    scale = ours_s / usual_s
    return replace(
        profile, token_s=scale * usual.token_s, prefill_context_s=scale * usual.prefill_context_s
    )


def _with_logged_hits(trace: LogTrace) -> LogTrace:
    """The trace, with every prompt starting with one common text as long as its logged hit.

    A fit is judged by a replay, whose cold caches would otherwise miss where the pods hit.
    """
    requests = []
    for number, (request, record) in enumerate(
        zip(trace.workload.requests, trace.records, strict=True), start=1
    ):
        hit_tokens = logged_hit_tokens(record)
        parts = (Segment(0, hit_tokens), Segment(number, request.prompt_tokens - hit_tokens))
        requests.append(request._replace(segments=parts, reply_id=None))
    return replace(trace, workload=replace(trace.workload, requests=requests))


@dataclass(frozen=True, slots=True)
class Replayed:
    """What one replay gave: in each array, one value for each request."""

    pod: Floats
    hit_tokens: Floats
    ttft_s: Floats
    duration_s: Floats
    prefill_s: Floats
    decode_s: Floats


class Replays:
    def __init__(
        self,
        windows: Windows,
        traces: list[LogTrace],
        model: PodModel,
        levers: Levers,
        hit_scale: float,
        on_run: Callable[[], None],
    ) -> None:
        """`hit_scale` corrects the predictions that stand in for missing reports."""
        self.windows = windows
        self.traces = traces
        self.model = model
        self.levers = levers
        self._hit_scale = hit_scale
        self._on_run = on_run
        self._runs: dict[tuple[str, int | None], Replayed] = {}
        self.records: list[DecisionRecord] = [each for trace in traces for each in trace.records]
        self.tokens: Floats = np.array([each.prompt_tokens for each in self.records], float)
        self.window = np.concatenate([[n] * len(trace.records) for n, trace in enumerate(traces)])
        self.place = np.concatenate([np.arange(len(trace.records)) for trace in traces])
        self.scored: Mask = self.place >= min(windows.warm_up_requests, self.place.max())
        # A whole log began as cold as its replay does, so its hit rates include the warm-up.
        self.counted: Mask = self.scored | windows.whole_log

    @cached_property
    def logged_hit_tokens(self) -> Floats:
        hits = [
            logged_hit_tokens(each) * (self._hit_scale if each.cached_tokens is None else 1)
            for each in self.records
        ]
        return np.minimum(hits, self.tokens)

    @property
    def fleet_cache_tokens(self) -> int:
        return self.model.timing.cache_tokens * max(len(t.workload.pods) for t in self.traces)

    def setup(self, policy: str) -> Setup:
        """The policy on the modelled pods. `cost` holds requests as it did in the log."""
        targets, wait_s = self.levers
        return Setup(policy, self.model.timing, targets=targets, admission_wait_s=wait_s)

    def under(self, policy: str, pods: int | None = None) -> Replayed:
        """The replay under a policy: on so many pods, or on as many as each window had."""
        if all(pods == len(trace.workload.pods) for trace in self.traces):
            pods = None
        if (policy, pods) not in self._runs:
            self._runs[policy, pods] = self._run(policy, pods)
        return self._runs[policy, pods]

    def rate(self, hit_tokens: Floats, among: Mask) -> float:
        return float(hit_tokens[among].sum() / max(1.0, self.tokens[among].sum()))

    def _run(self, policy: str, pods: int | None) -> Replayed:
        rows: list[tuple[float, ...]] = []
        for trace in self.traces:
            workload = trace.workload.on_pods(pods) if pods else trace.workload
            run = simulate(workload, self.setup(policy))
            served = {each.number: each for each in run.served}
            rows += [self._row(served.get(number)) for number in range(len(workload.requests))]
            self._on_run()
        return Replayed(*np.array(rows, float).T)

    def _row(self, served: Served | None) -> tuple[float, ...]:
        if served is None:  # Too large for the modelled cache, under any policy.
            return np.nan, 0, np.nan, np.nan, 0, 0
        pricing, tokens = self.model.pricing, served.prompt_tokens
        return (
            served.pod,
            served.cached_tokens,
            served.ttft_s,
            served.duration_s,
            pricing.prefill_work_s(tokens, served.cached_tokens),
            pricing.decode_work_s(tokens, served.output_tokens),
        )
