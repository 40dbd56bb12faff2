"""The pod constants that a replay runs on, and how far they can be trusted."""

from dataclasses import dataclass, replace

import numpy as np

from picker._errors import InputError
from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES, Profile
from picker.analysis.report.replay.windows import UNKNOWN_POD, logged_hit_tokens
from picker.analysis.sim import fit_profile
from picker.analysis.traces import LogTrace, Segment, log_trace
from picker.records._schema import DecisionRecord, FleetSnapshot

_FITTED_REQUESTS = 500
_MAX_FIT_ERROR = 0.5
_MAX_UNPLACED_SHARE = 0.1
_TELLING_REQUESTS = 5
_TELLING_RATIO = 1.25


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
    stretch = _most_prefill(records)
    unplaced = _unplaced_doubt(records) or _unplaced_doubt(stretch)
    fitted = [record for record in stretch if record.endpoint != UNKNOWN_POD]
    try:
        fit = fit_profile(_with_logged_hits(log_trace(fitted, snapshots)))
    except InputError:
        too_few = "too few timed requests to fit the pods' speed to"
        return PodModel(base, base, fallback, unplaced or too_few)
    if unplaced:
        return PodModel(fit.profile, base, fallback, unplaced)
    if fit.typical_error > _MAX_FIT_ERROR or not fit.profile.prefill_work_s(1000, 0):
        # The fit still keeps about as many requests in flight as the log had.
        return PodModel(fit.profile, base, fallback, "the logged latencies fit no pod model")
    profile = _with_sound_split(fit.profile, fitted)
    source = (
        f"fitted to {fit.requests:,} requests, typically {fit.typical_error:.0%} off in latency"
    )
    doubt = None if cache_tokens else "no fleet snapshot gives the pods' cache size"
    return PodModel(profile, profile, source, doubt)


def _unplaced_doubt(records: list[DecisionRecord]) -> str | None:
    """A fit blames their load on the other requests, and slow pods make routing look better."""
    share = sum(record.endpoint == UNKNOWN_POD for record in records) / len(records)
    if share <= _MAX_UNPLACED_SHARE:
        return None
    return (
        f"{share:.0%} of the requests at the peak have no known pod (`endpoint` is null), "
        "so the pods' speed cannot be fitted"
    )


def _most_prefill(records: list[DecisionRecord]) -> list[DecisionRecord]:
    """Savings rest on the price of a miss, so the fit takes the stretch with most of them."""
    count = min(len(records), _FITTED_REQUESTS)
    missed = np.cumsum([0, *((r.prompt_tokens or 0) - logged_hit_tokens(r) for r in records)])
    first = int(np.argmax(missed[count:] - missed[: len(missed) - count]))
    return records[first : first + count]


def _with_sound_split(profile: Profile, records: list[DecisionRecord]) -> Profile:
    """Prefills that all had like contexts cannot tell a token's cost from its context's.

    Their time is then kept, and shared between the two as it is on a GPU.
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
