"""From log folders to a report."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from picker.analysis.calculators import choose, estimate_concurrency, percent
from picker.analysis.report.checks import check_assumptions
from picker.analysis.report.findings import MIN_REQUESTS, find_causes
from picker.analysis.report.hits import (
    FULL_COVERAGE,
    MAX_GROUPS,
    groups_by,
    hour_name,
    share,
    tabulate_requests,
    time_series,
    whole_log,
)
from picker.analysis.report.options import Options
from picker.analysis.report.overview import Overview, read_sharing, read_traffic
from picker.analysis.report.replay import Facts, Gain, run_what_if
from picker.analysis.report.schema import Dimension, Fleet, Group, Pricing, Report
from picker.analysis.report.shared_prefixes import find_forks
from picker.analysis.report.snapshots import count_cordoned, known_median, read_pods
from picker.analysis.report.store import open_store
from picker.analysis.traces import ENGINE_BLOCK_SIZE
from picker.records import DecisionRecord

# Told the name of the stage, and how much of it is done.
Progress: TypeAlias = Callable[[str, float], None]

_DEFAULT_OPTIONS = Options()
_USUAL_RUNS = 20
_MIN_GROUP_REQUESTS = 10


def build_report(
    paths: Sequence[Path], options: Options = _DEFAULT_OPTIONS, progress: Progress | None = None
) -> Report:
    """The report on these log folders or files. Raises `InputError`."""
    tell = progress or (lambda stage, done: None)
    pricing = _pricing(options)
    with open_store(paths, partial(tell, "Reading the log")) as store:
        overview = Overview(store)
        pods = read_pods(store)
        fleet = Fleet(
            pods_at_start=overview.pods_at_start,
            pods_at_end=overview.pods_at_end,
            cache_tokens=known_median([pod.cache_tokens for pod in pods]),
            pods=pods,
            **count_cordoned(store),
        )
        find_forks(store, partial(tell, "Matching prefixes"))
        tabulate_requests(store, known_median([p.block_size for p in pods]) or ENGINE_BLOCK_SIZE)
        whole = whole_log(store)
        series = time_series(store, overview.start, overview.end, whole.requests)
        sharing = read_sharing(store)
        facts = Facts(
            overview, fleet, read_traffic(store, overview, series), whole.hit_rate, pricing
        )

        runs = count(1)
        result = run_what_if(
            store, facts, options, lambda: tell("Replaying", min(0.99, next(runs) / _USUAL_RUNS))
        )
        groups = groups_by(store, options.by) if options.by else []
        if made := result.made:
            whole = _with_whole_baseline(whole, made)
            groups = _with_baselines(groups, options.by, made) if options.by else []
        return Report(
            requests=overview.requests,
            skipped_lines=overview.skipped_lines,
            start=overview.start,
            end=overview.end,
            policy=overview.policy,
            baseline=options.baseline,
            router_replicas=overview.router_replicas,
            outcomes=overview.outcomes,
            hit_rate=whole.hit_rate,
            misses=whole.misses,
            sharing=sharing,
            findings=find_causes(store, whole, sharing, fleet, overview.policy, result.sizing),
            savings=result.savings,
            forecast=result.forecast,
            sizing=result.sizing,
            replay=result.replay,
            checks=check_assumptions(store, facts, result, options),
            pricing=pricing,
            traffic=facts.traffic,
            fleet=fleet,
            by=options.by,
            groups=groups,
            series=series,
            notes=[*_notes(facts, groups), *result.notes],
        )


def _pricing(options: Options) -> Pricing:
    """The presets that the options name. It runs first, so a bad choice fails before long work."""
    assumptions = options.assumptions
    if memory := options.memory:
        estimate_concurrency(memory.gpu_gb, memory.weights_gb, memory.peak_kv_gb, assumptions)
    gpu = choose("GPU", options.gpu, assumptions.gpu_hourly_usd)
    model_size = choose("model size", options.model_size, assumptions.model_sizes)
    return Pricing(
        gpu=gpu,
        model_size=model_size,
        workload=choose("workload", options.workload, assumptions.workloads),
        gpus_per_replica=assumptions.model_sizes[model_size].gpus_per_replica,
        hourly_usd=assumptions.gpu_hourly_usd[gpu],
    )


def _with_whole_baseline(whole: Group, made: Gain) -> Group:
    # Requests from before a change of policy were not replayed, and gained nothing.
    replayed = share(made.replays.windows.log_tokens, whole.prompt_tokens) or 0.0
    return _with_baseline(whole, replayed * made.baseline_excess(made.replays.counted))


def _with_baseline(group: Group, excess: float) -> Group:
    rates = group.hit_rate
    logged = rates.predicted if rates.measured is None else rates.measured
    baseline = None if logged is None else min(1.0, max(0.0, logged - excess))
    return replace(group, hit_rate=replace(rates, baseline=baseline))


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
            group = _with_baseline(group, made.baseline_excess(among & replays.counted))
            group = replace(group, factor=factor.value if factor else None)
        filled.append(group)
    return filled


def _group_name(record: DecisionRecord, by: Dimension) -> str | None:
    if by == "hour":
        return hour_name(record.time // 3600)
    return {"model": record.model, "tenant": record.tenant, "pod": record.endpoint}[by]


def _notes(facts: Facts, groups: list[Group]) -> list[str]:
    overview, rates = facts.overview, facts.hit_rate
    skipped = overview.skipped_lines
    flaw = f" The usual one {overview.usual_flaw}." if overview.usual_flaw else ""
    resets = sum(pod.counter_resets for pod in facts.fleet.pods)
    notes = {
        f"Lines cut off or unreadable, and skipped: {skipped:,}.{flaw}": skipped,
        f"Decisions with an `id` that was already read, and counted once: {overview.copies:,}.": (
            overview.copies
        ),
        f"Findings on the traffic need {MIN_REQUESTS} served requests.": overview.outcomes.served
        < MIN_REQUESTS,
        "No measured hit rate: no response reported cached tokens, and no snapshot has the pods' "
        "counters. Start vLLM with --enable-prompt-tokens-details and "
        "--enable-force-include-usage.": rates.measured is None,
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
