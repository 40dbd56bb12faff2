"""Policies compared: on one scenario, and by their goodput on many.

Results are the objects that `picker simulate` and `picker sweep workloads` print under `--json`.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean, geometric_mean
from typing import Any

from picker.analysis.sim.charts import Axis, bar_chart
from picker.analysis.sim.other_routers import OTHER_ROUTERS
from picker.analysis.sim.results import NOTHING_FITS, Summary
from picker.analysis.sim.scenario import Description, Scenario, build_scenario
from picker.analysis.sim.search import (
    Goodput,
    GoodputSearch,
    HashTuning,
    fewest_pods,
    goodput_notes,
    likely_goodput_rps,
)
from picker.analysis.sim.setup import OnStep, Setup
from picker.analysis.sim.simulation import simulate
from picker.analysis.traces import WORKLOADS
from picker.errors import InputError

# ThunderAgent is for closed loops: on traffic with no sessions it is `dynamo`.
_PLACING_ROUTERS = [name for name in OTHER_ROUTERS if not name.startswith("thunderagent")]
COMPARED_POLICIES = ("round-robin", "prefix-hash", *_PLACING_ROUTERS, "cost")
# Of the others, two reproduce a published run at one rate, and two are for split prefill.
COMPARED_WORKLOADS = tuple(
    name for name in WORKLOADS if name not in ("aws", "short-chat", "mixed-length", "rare-long")
)
SEEDS = 3


def compare_policies(
    scenario: Scenario,
    setups: Sequence[Setup],
    on_step: OnStep,
    find_goodput: bool,
    find_pods: bool,
    *,
    tune_hash: bool,
) -> dict[str, Any]:
    """Runs each setup on the scenario, and then the searches that were asked for."""
    workload, target = scenario.workload, scenario.target
    if setups[0].prefill_pods >= len(workload.pods):
        raise InputError("--prefill-pods leaves no pod to decode: raise --pods")
    if workload.closed_loop and find_goodput:
        raise InputError("--goodput searches for a rate, which --concurrency leaves to the answers")
    if workload.closed_loop and find_pods:
        raise InputError("--fewest-pods needs a fixed rate: with --concurrency, use `sweep pods`")
    notes = scenario.notes + workload.delivery_notes(scenario.rate_rps)
    policies = {}
    for setup in setups:
        on_step(setup.policy, len(setups))
        setup = setup.on(scenario.profile, target)
        run = simulate(workload, setup)
        if not run.served:
            raise InputError(NOTHING_FITS)
        figures = policies[setup.policy] = run.figures(workload, target)
        figures["too_large"] = run.too_large
        figures["split_share"] = fmean(each.prefiller is not None for each in run.served)
        figures["goodput_rps"] = figures["goodput_bounded"] = None
        figures["fewest_pods"] = fewest_pods(workload, setup, target) if find_pods else None
        if not find_goodput:
            continue
        found, tuning, setup = _search(scenario, setup, run.summary, tune_hash=tune_hash)
        figures["goodput_rps"], figures["goodput_bounded"] = found
        if tuning:
            tokens, limit = setup.hashed_tokens, setup.overload_threshold
            figures["tuned"] = {"hashed_tokens": tokens, "limit": limit}
            notes.append(
                f"prefix-hash was tuned for its goodput: it hashes {tokens:,} tokens and "
                f"spills at {limit} requests"
            )
        notes += [f"for {setup.policy}, {n}" for n in goodput_notes(found, scenario.at_rate, setup)]
    return {
        "simulated": True,
        "workload": workload.name,
        "requests": len(workload.requests),
        "pods": len(workload.pods),
        "rate_rps": scenario.rate_rps,
        "concurrency": workload.closed_loop.clients if workload.closed_loop else None,
        "delivered_rps": workload.delivered_rps,
        "block_size": workload.block_size,
        "profile": asdict(scenario.profile),
        "target": asdict(target),
        "ceiling": workload.ceilings(scenario.profile.cache_tokens, workload.block_size)._asdict(),
        "policies": policies,
        "notes": notes + run.refusal_notes(),
        "prefill_pods": setups[0].prefill_pods,
    }


def compare_goodputs(
    wanted: Description, workloads: Sequence[str] | None, setups: Sequence[Setup], on_step: OnStep
) -> tuple[dict[str, Any], str | None]:
    """Each setup's goodput on each workload and on the trace, with a chart if there are ratios."""
    if wanted.concurrency:
        raise InputError("`sweep workloads` searches for rates, so it takes no --concurrency")
    described = [replace(wanted, workload=None)] if wanted.trace else []
    described += [replace(wanted, workload=n, trace=None) for n in workloads or COMPARED_WORKLOADS]
    # Building each one first reports a wrong name before the long part starts.
    by_name = {build_scenario(each).workload.name: each for each in described}
    rates: dict[str, dict[str, float]] = {name: {} for name in by_name}
    bounded: dict[str, dict[str, bool]] = {name: {} for name in by_name}
    notes: list[str] = []
    for name, each in by_name.items():
        for setup in setups:
            on_step(f"{setup.policy} on {name}", len(by_name) * len(setups))
            rates[name][setup.policy], bounded[name][setup.policy] = _mean_goodput(
                each, setup, notes
            )
    ratios, notes = _cost_over_others(rates), list(dict.fromkeys(notes))
    result = {"goodput_rps": rates, "goodput_bounded": bounded, "cost": ratios, "notes": notes}
    if ratios is None:
        return result, None
    return result, bar_chart(
        "Goodput of the default rule, against the best other policy",
        "Simulated. The best other policy is chosen anew for each workload.",
        Axis("times the best other policy", lambda ratio: f"{ratio:.2f}"),
        ratios["over_best"],
        origin=1.0,
    )


def _search(
    scenario: Scenario, setup: Setup, seen: Summary, *, tune_hash: bool
) -> tuple[Goodput, HashTuning | None, Setup]:
    """A goodput; the tuning of `prefix-hash`, if it was tuned; and the setup that reached it."""
    start_rps = likely_goodput_rps(scenario.workload, setup, scenario.target, seen)
    search = GoodputSearch(scenario.at_rate, setup, scenario.target)
    if setup.policy != "prefix-hash" or not tune_hash:
        return search.goodput(start_rps), None, setup
    tuning, found = search.tune_hash(start_rps)
    return found, tuning, tuning.applied(setup, scenario.workload, found.rate_rps, scenario.target)


def _mean_goodput(wanted: Description, setup: Setup, notes: list[str]) -> Goodput:
    """The mean over several seeds. The first seed tunes `prefix-hash`, and adds to `notes`."""
    scenario = build_scenario(wanted)
    name, target = scenario.workload.name, scenario.target
    setup = setup.on(scenario.profile, target)
    run = simulate(scenario.workload, setup)
    first, tuning, tuned = _search(scenario, setup, run.summary, tune_hash=True)
    notes += [f"on {name}, {note}" for note in scenario.notes + run.refusal_notes()]
    caveats = goodput_notes(first, scenario.at_rate, tuned)
    notes += [f"for {setup.policy} on {name}, {note}" for note in caveats]
    found = [first]
    for seed in range(wanted.seed + 1, wanted.seed + SEEDS):
        scenario, setup = build_scenario(replace(wanted, seed=seed)), replace(setup, seed=seed)
        if not (start_rps := found[-1].rate_rps):
            seen = simulate(scenario.workload, setup).summary
            start_rps = likely_goodput_rps(scenario.workload, setup, target, seen)
        found.append(GoodputSearch(scenario.at_rate, setup, target).goodput(start_rps, tuning))
    return Goodput(fmean(each.rate_rps for each in found), all(each.bounded for each in found))


def _cost_over_others(table: dict[str, dict[str, float]]) -> dict[str, Any] | None:
    """The goodput of `cost` as a multiple of the others'. None if a ratio would divide by zero.

    `table` is by workload, then policy. Means are geometric, over the workloads.
    """
    rows = table.values()
    others = [policy for policy in next(iter(rows)) if policy != "cost"]
    if not others or not all(row.get("cost") and all(row.values()) for row in rows):
        return None
    over_best = {name: row["cost"] / max(row[p] for p in others) for name, row in table.items()}
    return {
        "over_best": over_best,
        "mean_over_best": geometric_mean(over_best.values()),
        "mean_over": {p: geometric_mean([row["cost"] / row[p] for row in rows]) for p in others},
    }
