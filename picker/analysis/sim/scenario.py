"""Traffic and pods from the user's description of them: a workload's name or a file."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec

from picker._errors import InputError
from picker.analysis.calculators.profiles import DEFAULT_PROFILE, PROFILES, Profile, read_profile
from picker.analysis.sim.fit import fit_profile
from picker.analysis.sim.search import AtRate
from picker.analysis.traces.decision_log import LogTrace, read_log
from picker.analysis.traces.mooncake import numbered_lines, read_mooncake
from picker.analysis.traces.traffic import Workload
from picker.analysis.traces.workloads import DEFAULT_DURATION_S, default_rate_rps, generate


@dataclass(frozen=True, slots=True)
class Scenario:
    workload: Workload
    rate_rps: float | None  # None for a trace whose requests all come at once
    at_rate: AtRate
    profile: Profile
    notes: list[str] = field(default_factory=list)  # what had to be assumed or left out


@dataclass(frozen=True, slots=True, kw_only=True)
class Description:
    """None leaves a choice to the workload, the trace or the log."""

    workload: str | None = None
    trace: Path | None = None
    pods: int | None = None
    rate_rps: float | None = None
    duration_s: float | None = None
    warm_up_share: float | None = None
    profile: str | None = None
    cache_tokens: int | None = None
    block_size: int | None = None
    tokenizer: str | None = None
    unstreamed: bool = False
    seed: int = 0


def build_scenario(wanted: Description) -> Scenario:
    if (wanted.workload is None) == (wanted.trace is None):
        raise InputError("give either --workload or --trace")
    notes: list[str] = []
    if wanted.trace is None:
        name = str(wanted.workload).lower()
        rate_rps = wanted.rate_rps or default_rate_rps(name, wanted.pods)
        at_rate: AtRate = partial(_generated, name, wanted)
        workload = at_rate(rate_rps)
        profile = _profile(wanted, None, notes)
        return Scenario(workload, rate_rps, at_rate, profile, notes)
    workload, log = _read_trace(wanted.trace, wanted, notes)
    if wanted.rate_rps:
        workload = workload.at_rate(wanted.rate_rps)
    if wanted.duration_s:
        workload = workload.first(sum(r.arrival_s <= wanted.duration_s for r in workload.requests))
    workload = workload.warmed_for(wanted.warm_up_share or 0.0)
    workload = _adjusted(workload.on_pods(wanted.pods or len(workload.pods)), wanted)
    profile = _profile(wanted, log, notes)
    return Scenario(workload, workload.rate_rps, workload.at_rate, profile, notes)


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


def _read_trace(
    path: Path, wanted: Description, notes: list[str]
) -> tuple[Workload, LogTrace | None]:
    fields = set() if path.is_dir() else _first_fields(path)
    if path.is_dir() or {"version", "policy"} <= fields:
        log = read_log(path)
        first = f", first line {log.first_skipped_line}" if log.first_skipped_line else ""
        counts = {
            f"lines were no records and were skipped{first}": log.skipped_lines,
            "records repeat an earlier one's id, and were dropped": log.duplicates,
            "requests failed or have no known length, and were left out": log.left_out,
            "requests have no known output length, and were given the mean": log.guessed_outputs,
        }
        notes += [f"{count:,} {what}" for what, count in counts.items() if count]
        return log.workload, log
    if fields & {"hash_ids", "input_length"}:
        return read_mooncake(path), None
    # Tokenizers are slow to import, and only this kind of trace needs them.
    from picker.analysis.traces.openai_requests import DEFAULT_RATE_RPS, read_openai
    from picker.prompts._offline import load_tokenizer

    tokenizer = load_tokenizer(wanted.tokenizer) if wanted.tokenizer else None
    workload, timed, other_routes = read_openai(path, tokenizer=tokenizer, seed=wanted.seed)
    if other_routes:
        notes.append(f"{other_routes:,} lines for embeddings or other such routes were skipped")
    notes.append("each request is taken to use its whole output limit, or 200 tokens without one")
    if tokenizer is None:
        notes.append("text is counted at four bytes a token; --tokenizer gives exact counts")
    if not timed and not wanted.rate_rps:
        notes.append(
            f"the file has no times, so {DEFAULT_RATE_RPS:g} a second are sent; see --rate"
        )
    return workload, None


def _first_fields(path: Path) -> set[str]:
    for number, text in numbered_lines(path):
        try:
            return set(msgspec.json.decode(text, type=dict[str, msgspec.Raw]))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    raise InputError(f"{path} holds no requests")


def _profile(wanted: Description, log: LogTrace | None, notes: list[str]) -> Profile:
    name = wanted.profile
    if name is None:
        profile = _fitted_or_default(log, notes) if log else PROFILES[DEFAULT_PROFILE]
    elif name.lower() in PROFILES:
        profile = PROFILES[name.lower()]
    elif Path(name).is_dir():
        profile = _fitted(read_log(Path(name)), notes)
    elif Path(name).exists():
        return _with_cache(read_profile(Path(name)), wanted.cache_tokens)
    else:
        choices = ", ".join(PROFILES)
        raise InputError(f"unknown profile {name!r}; give {choices}, a file or a log folder")
    logged_cache = log.cache_tokens if log and profile in PROFILES.values() else None
    return _with_cache(profile, wanted.cache_tokens or logged_cache)


def _with_cache(profile: Profile, cache_tokens: int | None) -> Profile:
    return replace(profile, cache_tokens=cache_tokens or profile.cache_tokens)


def _fitted_or_default(log: LogTrace, notes: list[str]) -> Profile:
    try:
        return _fitted(log, notes)
    except InputError as error:
        notes.append(f"the pods are taken to be {DEFAULT_PROFILE}, as {error}")
        return PROFILES[DEFAULT_PROFILE]


def _fitted(log: LogTrace, notes: list[str]) -> Profile:
    fit = fit_profile(log)
    notes.append(
        f"pod constants were fitted to {fit.requests:,} requests; a replay misses a request's "
        f"latency by {fit.typical_error:.0%} at the median"
    )
    if log.cache_tokens is None:
        notes.append("no snapshot gives the pods' cache size; see --cache-tokens")
    return fit.profile
