"""From log folders to a report."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from picker.analysis.calculators import percent
from picker.analysis.report.checks import measure_assumptions
from picker.analysis.report.conclusions import conclude
from picker.analysis.report.findings import find_causes
from picker.analysis.report.fleets import Fleets, ModelFleet
from picker.analysis.report.hits import (
    FULL_COVERAGE,
    MAX_GROUPS,
    groups_by,
    hour_name,
    live_estimates,
    tabulate_requests,
    time_series,
    whole_log,
)
from picker.analysis.report.options import Options
from picker.analysis.report.overview import Overview, read_sharing, read_traffic
from picker.analysis.report.replay import Facts, Gain, run_what_if
from picker.analysis.report.schema import MIN_REQUESTS, Dimension, Fleet, Group, Report, Savings
from picker.analysis.report.shared_prefixes import find_forks
from picker.analysis.report.snapshots import known_median, read_fleet
from picker.analysis.report.store import Store, keep_period, open_store
from picker.analysis.traces import ENGINE_BLOCK_SIZE
from picker.records import DecisionRecord

# Told the name of the stage, and how much of it is done.
Progress: TypeAlias = Callable[[str, float], None]

_DEFAULT_OPTIONS = Options()
_USUAL_RUNS = 20
_MIN_GROUP_REQUESTS = 10
_MAX_MODELS = 20  # Each takes a replay of its own.


def build_report(
    paths: Sequence[Path], options: Options = _DEFAULT_OPTIONS, progress: Progress | None = None
) -> Report:
    """The report on these log folders or files. Raises `InputError`."""
    tell = progress or (lambda stage, done: None)
    options.check()
    period = options.period(time.time())
    with open_store(paths, partial(tell, "Reading the log")) as store:
        keep_period(store, *period)
        fleets = Fleets(store, options.models)
        if len(fleets.active) > 1:
            report = _several_fleets(store, fleets, options, tell)
        else:
            report = _one_fleet(store, next(iter(fleets.active), None), options, tell)
    return conclude(report, options)


def _one_fleet(store: Store, model: ModelFleet | None, options: Options, tell: Progress) -> Report:
    overview = Overview(store)
    fleet = read_fleet(store, overview.pods_at_start, overview.pods_at_end)
    _match_prefixes(store, fleet, tell)
    report, whole = _counts(store, overview, fleet, options)
    facts, runs = Facts(overview, fleet, report.traffic, whole), count(1)
    result = run_what_if(
        store, facts, options, lambda: tell("Replaying", min(0.99, next(runs) / _USUAL_RUNS))
    )
    groups, sizing = report.groups, result.sizing
    if result.made and options.by:
        groups = _with_baselines(groups, options.by, result.made)
    shares_pods_with = model.left_out[:_MAX_MODELS] if model else []
    if sizing and shares_pods_with:
        sizing = replace(sizing, cheapest_to_lose=[])  # The others may need those pods.
    return replace(
        report,
        model=model.name if model else None,
        shares_pods_with=shares_pods_with,
        hit_rate=replace(whole.hit_rate, baseline=result.baseline_hit_rate),
        findings=find_causes(store, whole, report.sharing, fleet, overview.policy, result),
        savings=replace(result.savings, replicas_removed=fleet.removed),
        forecast=result.forecast,
        sizing=sizing,
        replay=result.replay,
        checks=measure_assumptions(store, facts, result, options),
        groups=groups,
        notes=[*report.notes, *_gpu_notes(fleet), *result.notes],
    )


def _several_fleets(store: Store, fleets: Fleets, options: Options, tell: Progress) -> Report:
    """The whole log's counts, with a report on each fleet. `conclude` adds their savings up."""
    models: list[Report] = []
    sized = fleets.active[:_MAX_MODELS]
    with fleets.one_at_a_time():
        # Prefixes are matched within a fleet: no model can use what another has cached.
        fleets.select_all_but(sized)
        _match_prefixes(store, None, tell)
        store.run("ALTER TABLE requests RENAME TO every_request")
        for each in sized:
            fleets.select(each)
            models.append(_one_fleet(store, each, options, tell))
            store.run("INSERT INTO every_request FROM requests")
    store.run("DROP TABLE requests; ALTER TABLE every_request RENAME TO requests")

    fleet = replace(read_fleet(store, None, None), cache_tokens=None)
    report, _ = _counts(store, Overview(store), fleet, options)
    notes = report.notes
    if len(fleets.active) > len(sized):
        notes = [*notes, f"Only the {len(sized)} busiest models are sized; --model picks another."]
    series = [replace(moment, pods=None) for moment in report.series]
    return replace(report, models=models, series=series, notes=notes)


def _match_prefixes(store: Store, fleet: Fleet | None, tell: Progress) -> None:
    find_forks(store, partial(tell, "Matching prefixes"))
    block_size = known_median([pod.block_size for pod in fleet.pods]) if fleet else None
    tabulate_requests(store, block_size or ENGINE_BLOCK_SIZE)


def _counts(
    store: Store, overview: Overview, fleet: Fleet, options: Options
) -> tuple[Report, Group]:
    """A report of only what was measured, and the whole log as one group."""
    whole = whole_log(store)
    series = time_series(store, overview.start, overview.end, whole.requests)
    groups = groups_by(store, options.by) if options.by else []
    report = Report(
        requests=overview.requests,
        skipped_lines=overview.skipped_lines,
        start=overview.start,
        end=overview.end,
        covered_s=overview.covered_s,
        policy=overview.policy,
        baseline=options.baseline,
        router_replicas=overview.router_replicas,
        outcomes=overview.outcomes,
        hit_rate=whole.hit_rate,
        misses=whole.misses,
        sharing=read_sharing(store),
        savings=Savings(),
        live=live_estimates(store, whole.hit_rate),
        traffic=read_traffic(store, overview, series),
        fleet=fleet,
        by=options.by,
        groups=groups,
        series=series,
        notes=_notes(overview, fleet, whole, groups),
    )
    return report, whole


def _with_baselines(groups: list[Group], by: Dimension, made: Gain) -> list[Group]:
    """The groups, with a baseline hit rate for those that the replay saw enough of."""
    replays = made.replays
    members = defaultdict(list)
    for number, record in enumerate(replays.records):
        members[_group_name(record, by)].append(number)
    filled = []
    for group in groups:
        among = np.zeros(len(replays.records), bool)
        among[members[group.name]] = True
        if (among & replays.scored).sum() >= _MIN_GROUP_REQUESTS:
            factor = made.factor(among & replays.scored)
            baseline = group.hit_rate.less(made.baseline_excess(among & replays.counted))
            group = replace(
                group,
                hit_rate=replace(group.hit_rate, baseline=baseline),
                factor=factor.value if factor else None,
            )
        filled.append(group)
    return filled


def _group_name(record: DecisionRecord, by: Dimension) -> str | None:
    if by == "hour":
        return hour_name(record.time // 3600)
    return {"model": record.model, "tenant": record.tenant, "pod": record.endpoint}[by]


def _gpu_notes(fleet: Fleet) -> list[str]:
    kinds = {(pod.gpu, pod.gpus) for pod in fleet.pods if pod.gpu or pod.gpus}
    if len(kinds) > 1 and not (fleet.gpu and fleet.gpus_per_replica):
        return ["The pods differ in their GPUs, so they give no one price for a replica."]
    return []


def _notes(overview: Overview, fleet: Fleet, whole: Group, groups: list[Group]) -> list[str]:
    rates, skipped = whole.hit_rate, overview.skipped_lines
    flaw = f" The usual one {overview.usual_flaw}." if overview.usual_flaw else ""
    resets = sum(pod.counter_resets for pod in fleet.pods)
    notes = {
        f"Lines cut off or unreadable, and skipped: {skipped:,}.{flaw}": skipped,
        f"Decisions with an `id` that was already read, and counted once: {overview.copies:,}.": (
            overview.copies
        ),
        f"Findings on the traffic need {MIN_REQUESTS} served requests.": overview.outcomes.served
        < MIN_REQUESTS,
        "No measured hit rate: no response reported cached tokens, and no two snapshots have the "
        "pods' counters. Log for longer or, except behind NGINX, start vLLM with "
        "--enable-prompt-tokens-details and --enable-force-include-usage.": rates.measured is None,
        f"Responses reported cached tokens for {percent(rates.coverage)} of prompt tokens. In the "
        "misses, predictions stand in for the rest.": rates.coverage < FULL_COVERAGE,
        f"The measured hit rate is from the pods' counters, which saw "
        f"{percent(rates.snapshot_coverage or 0)} as many tokens as the log.": rates.source
        == "snapshots",
        f"Pod counters that restarted, and were counted on from zero: {resets:,}.": resets,
        f"The log has several policies. Savings are for `{overview.policy}`, over its latest "
        "unbroken stretch.": overview.policies > 1,
        f"The log was hashed with {overview.secrets} secrets, and a prefix counts as new once "
        "under each.": overview.secrets > 1,
        f"At most {MAX_GROUPS:,} groups are listed.": len(groups) == MAX_GROUPS,
    }
    return [note for note, applies in notes.items() if applies]
