"""The pod constants that a replay runs on, and how far they can be trusted."""

from dataclasses import dataclass, replace

from picker._errors import InputError
from picker.records._schema import DecisionRecord, FleetSnapshot
from picker.report._windows import UNKNOWN_POD, logged_hit_tokens
from picker.sim._fit import fit_profile
from picker.sim._log_trace import LogTrace, log_trace
from picker.sim._profiles import DEFAULT_PROFILE, PROFILES, Profile
from picker.sim._traffic import Segment

_FITTED_REQUESTS = 500
_MAX_FIT_ERROR = 0.5


@dataclass(frozen=True, slots=True)
class PodModel:
    timing: Profile
    pricing: Profile  # Turns tokens into work.
    source: str
    doubt: str | None  # Why it cannot size a fleet.


def pod_model(
    records: list[DecisionRecord],
    snapshots: list[FleetSnapshot],
    given: Profile | None,
    cache_tokens: int | None,
) -> PodModel:
    """A measured cache size overrides any other."""
    base = given or PROFILES[DEFAULT_PROFILE]
    base = replace(base, cache_tokens=cache_tokens or base.cache_tokens)
    if given:
        return PodModel(base, base, "given", None)
    fallback = f"the estimates for {DEFAULT_PROFILE}"
    placed = [record for record in records if record.endpoint != UNKNOWN_POD]
    try:
        fit = fit_profile(_with_logged_hits(log_trace(placed[-_FITTED_REQUESTS:], snapshots)))
    except InputError:
        return PodModel(base, base, fallback, "too few timed requests to fit the pods' speed to")
    if fit.typical_error > _MAX_FIT_ERROR or not fit.profile.prefill_work_s(1000, 0):
        # The fit still keeps about as many requests in flight as the log had.
        return PodModel(fit.profile, base, fallback, "the logged latencies fit no pod model")
    source = (
        f"fitted to {fit.requests:,} requests, typically {fit.typical_error:.0%} off in latency"
    )
    doubt = None if cache_tokens else "no fleet snapshot gives the pods' cache size"
    return PodModel(fit.profile, fit.profile, source, doubt)


def _with_logged_hits(trace: LogTrace) -> LogTrace:
    """A fit is judged by a replay, whose cold caches would miss where the pods hit.

    So every prompt starts with one common text, for as many tokens as its pod had cached.
    """
    requests = []
    for number, (request, record) in enumerate(
        zip(trace.workload.requests, trace.records, strict=True), start=1
    ):
        hit_tokens = logged_hit_tokens(record)
        parts = (Segment(0, hit_tokens), Segment(number, request.prompt_tokens - hit_tokens))
        requests.append(request._replace(segments=parts, reply_id=None))
    return replace(trace, workload=replace(trace.workload, requests=requests))
