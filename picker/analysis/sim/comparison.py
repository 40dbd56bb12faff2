"""Goodput of each policy on each workload, and how the default rule stands against the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, geometric_mean
from typing import NamedTuple

from picker.analysis.sim.caveats import goodput_notes, refusal_notes
from picker.analysis.sim.hash_tuning import HashSearch, HashTuning
from picker.analysis.sim.other_routers.rules import PEERS
from picker.analysis.sim.results import Target
from picker.analysis.sim.scenario import Description, build_scenario
from picker.analysis.sim.search import goodput, likely_goodput_rps
from picker.analysis.sim.setup import Setup
from picker.analysis.sim.simulation import Progress, simulate
from picker.analysis.traces.workloads import WORKLOADS

COMPARED_POLICIES = ("round-robin", "prefix-hash", *PEERS, "cost")
# Of the others, two reproduce a published run at one rate, and two are for split prefill.
COMPARED_WORKLOADS = tuple(
    name for name in WORKLOADS if name not in ("aws", "short-chat", "mixed-length", "rare-long")
)


class Standing(NamedTuple):
    """The goodput of `cost` as a multiple of others'. A mean is geometric, over the workloads."""

    over_best: dict[str, float]  # by workload
    mean_over_best: float
    mean_over: dict[str, float]  # by policy


class MeanGoodput(NamedTuple):
    rate_rps: float
    bounded: bool  # under every seed
    traffic_notes: list[str]  # the same for each policy
    notes: list[str]  # on the first seed's search


def mean_goodput(
    wanted: Description,
    policy: str,
    seeds: Sequence[int],
    *,
    ttft_slo_s: float | None,
    tpot_slo_s: float,
    progress: Progress | None = None,
) -> MeanGoodput:
    """Each seed's search starts where the last ended, and `prefix-hash` is tuned on the first."""
    rates_rps: list[float] = []
    tuning: HashTuning | None = None
    bounded = True
    traffic_notes: list[str] = []
    notes: list[str] = []
    # A trace is the same under every seed.
    for seed in seeds[:1] if wanted.trace else seeds:
        scenario = build_scenario(replace(wanted, seed=seed))
        setup = Setup(policy, scenario.profile, seed)
        target = Target(ttft_slo_s or scenario.workload.ttft_slo_s, tpot_slo_s)
        if rates_rps and rates_rps[-1]:
            start_rps = rates_rps[-1]
        else:
            seen = simulate(scenario.workload, setup, progress=progress)
            start_rps = likely_goodput_rps(scenario.workload, setup, target, seen.summary)
            if not rates_rps:
                traffic_notes = scenario.notes + refusal_notes(seen)
        search = HashSearch(scenario.at_rate, setup, target, progress)
        if policy != "prefix-hash":
            found = goodput(scenario.at_rate, setup, target, start_rps, progress)
        elif tuning is None:
            tuning, found = search.tune(start_rps)
        else:
            found = search.goodput(tuning, start_rps)
        if not rates_rps:
            if tuning:
                setup = tuning.applied(setup, scenario.workload, found.rate_rps, target)
            notes = goodput_notes(found, scenario.at_rate, setup, progress)
        rates_rps.append(found.rate_rps)
        bounded &= found.bounded
    return MeanGoodput(fmean(rates_rps), bounded, traffic_notes, notes)


def standing(table: Mapping[str, Mapping[str, float]]) -> Standing | None:
    """`table` is by workload, then policy. None if a ratio would divide by zero."""
    rows = table.values()
    rivals = [policy for policy in next(iter(rows)) if policy != "cost"]
    if not rivals or not all(row.get("cost") and all(row.values()) for row in rows):
        return None
    over_best = {
        name: row["cost"] / max(row[rival] for rival in rivals) for name, row in table.items()
    }
    return Standing(
        over_best,
        geometric_mean(over_best.values()),
        {rival: geometric_mean([row["cost"] / row[rival] for row in rows]) for rival in rivals},
    )
