"""Traffic and pods from the user's description of them: a workload's name or a file."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES, Profile, read_profile
from picker.analysis.sim.fit import fit_profile
from picker.analysis.sim.results import DEFAULT_TPOT_SLO_S, Target
from picker.analysis.sim.search import AtRate
from picker.analysis.traces import (
    DEFAULT_DURATION_S,
    SAMPLE_S,
    WARM_UP_SHARE,
    ClosedLoop,
    LogTrace,
    ReadOptions,
    Trace,
    Workload,
    default_rate_rps,
    generate,
    in_closed_loop,
    read_log,
    read_trace,
)
from picker.errors import InputError

CLOSED_LOOP_S = 3600.0
RATE_OR_CONCURRENCY = "give --rate or --concurrency, not both: clients that wait set the rate"


@dataclass(frozen=True, slots=True)
class Scenario:
    """A description made concrete: what each policy of a comparison is run on."""

    workload: Workload
    rate_rps: float | None  # None for a trace whose requests all come at once, and in a closed loop
    at_rate: AtRate
    profile: Profile
    target: Target
    notes: list[str]  # what had to be assumed or left out

    def caption(self, *, with_pods: bool = True) -> str:
        rate = f" at {self.rate_rps:.3g} a second" if self.rate_rps else ""
        pods = f"{len(self.workload.pods)} pods" if with_pods else "pods"
        traffic = f"{len(self.workload.requests):,} requests{rate}"
        if loop := self.workload.closed_loop:
            traffic = f"{loop.clients:,} conversations at once for {loop.duration_s:,g} s"
        return f"{self.workload.name}, {traffic}, {pods} of {self.profile.cache_tokens:,} tokens"


@dataclass(frozen=True, slots=True, kw_only=True)
class Description:
    """The traffic, pods and target that the user asked for. None leaves a choice to the traffic."""

    workload: str | None = None
    trace: Path | None = None
    pods: int | None = None
    rate_rps: float | None = None
    concurrency: int | None = None
    duration_s: float | None = None
    warm_up_share: float | None = None
    profile: str | None = None
    cache_tokens: int | None = None
    block_size: int | None = None
    tokenizer: str | None = None
    unstreamed: bool = False
    seed: int = 0
    ttft_slo_s: float | None = None
    tpot_slo_s: float = DEFAULT_TPOT_SLO_S


def build_scenario(wanted: Description) -> Scenario:
    if (wanted.workload is None) == (wanted.trace is None):
        raise InputError("give either --workload or --trace")
    if wanted.concurrency and wanted.rate_rps:
        raise InputError(RATE_OR_CONCURRENCY)
    if not wanted.concurrency:
        return _open_loop(wanted)
    loop = ClosedLoop(wanted.concurrency, wanted.duration_s or CLOSED_LOOP_S, wanted.seed)
    # The clients draw on the whole trace, or on enough generated conversations.
    source_s = None if wanted.trace else SAMPLE_S
    source = _open_loop(replace(wanted, duration_s=source_s))
    share = WARM_UP_SHARE if wanted.warm_up_share is None else wanted.warm_up_share
    workload = in_closed_loop(source.workload, loop).warmed_for(share)
    return replace(source, workload=workload, rate_rps=None)


def _open_loop(wanted: Description) -> Scenario:
    rate_rps: float | None
    if wanted.trace is None:
        name = str(wanted.workload).lower()
        at_rate: AtRate = partial(_generated, name, wanted)
        asked_rps = wanted.rate_rps or default_rate_rps(name, wanted.pods)
        trace = Trace(at_rate(asked_rps), [])
        workload, rate_rps = trace.workload, asked_rps
    else:
        closed = bool(wanted.concurrency)
        trace = read_trace(
            wanted.trace, ReadOptions(wanted.tokenizer, wanted.seed, wanted.rate_rps, closed)
        )
        workload = _reshaped(trace.workload, wanted)
        at_rate, rate_rps = workload.at_rate, workload.rate_rps
    profile = _profile(wanted.profile, trace if isinstance(trace, LogTrace) else None, trace.notes)
    profile = replace(profile, cache_tokens=wanted.cache_tokens or profile.cache_tokens)
    target = Target(wanted.ttft_slo_s or workload.ttft_slo_s, wanted.tpot_slo_s)
    return Scenario(workload, rate_rps, at_rate, profile, target, trace.notes)


def _reshaped(workload: Workload, wanted: Description) -> Workload:
    """A trace at the wanted rate, length and fleet size."""
    if wanted.rate_rps:
        workload = workload.at_rate(wanted.rate_rps)
    if wanted.duration_s:
        workload = workload.first(sum(r.arrival_s <= wanted.duration_s for r in workload.requests))
    workload = workload.warmed_for(wanted.warm_up_share or 0.0)
    return _adjusted(workload.on_pods(wanted.pods or len(workload.pods)), wanted)


def _generated(name: str, wanted: Description, rate_rps: float) -> Workload:
    duration_s = wanted.duration_s or DEFAULT_DURATION_S
    workload = generate(
        name, rate_rps=rate_rps, duration_s=duration_s, pods=wanted.pods, seed=wanted.seed
    )
    if wanted.warm_up_share is not None:
        workload = workload.warmed_for(wanted.warm_up_share)
    return _adjusted(workload, wanted)


def _adjusted(workload: Workload, wanted: Description) -> Workload:
    workload = replace(workload, block_size=wanted.block_size or workload.block_size)
    return workload.unstreamed() if wanted.unstreamed else workload


def _profile(name: str | None, log: LogTrace | None, notes: list[str]) -> Profile:
    """The pod constants that `--profile` names, or else those fitted to the log being replayed."""
    if name is None and log:
        try:
            return _fitted(log, notes)
        except InputError as error:
            notes.append(f"the pods are taken to be {DEFAULT_PROFILE}, as {error}")
    name = DEFAULT_PROFILE if name is None else name
    if profile := PROFILES.get(name.lower()):
        logged_tokens = log.cache_tokens if log else None
        return replace(profile, cache_tokens=logged_tokens or profile.cache_tokens)
    if Path(name).is_dir():
        return _fitted(read_log(Path(name)), notes)
    if Path(name).exists():
        return read_profile(Path(name))
    choices = ", ".join(PROFILES)
    raise InputError(f"unknown profile {name!r}; give {choices}, a file or a log folder")


def _fitted(log: LogTrace, notes: list[str]) -> Profile:
    fit = fit_profile(log)
    notes.append(
        f"pod constants were fitted to {fit.requests:,} requests; a replay misses a request's "
        f"latency by {fit.typical_error:.0%} at the median"
    )
    if log.cache_tokens is None:
        notes.append("no snapshot gives the pods' cache size; see --cache-tokens")
    return fit.profile
