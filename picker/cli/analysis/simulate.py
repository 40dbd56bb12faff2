"""`picker simulate`"""

import json
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any, get_args

import click

from picker._errors import InputError
from picker.analysis.sim.caveats import delivery_notes, goodput_notes, refusal_notes
from picker.analysis.sim.hash_tuning import HashSearch
from picker.analysis.sim.results import Summary, Target
from picker.analysis.sim.scenario import Description, Scenario, build_scenario
from picker.analysis.sim.search import fewest_pods, goodput, likely_goodput_rps
from picker.analysis.sim.setup import POLICY_NAMES, Setup
from picker.analysis.sim.simulation import Progress
from picker.analysis.sim.simulation import simulate as run_once
from picker.analysis.traces.hit_ceilings import ceilings
from picker.cli.analysis.simulate_options import (
    COUNT,
    ignored_setting_notes,
    policy_names,
    scenario_options,
)
from picker.cli.analysis.simulate_output import (
    FIGURE_HEADINGS,
    NOTHING_FITS,
    figure_cells,
    goodput_cell,
    percent,
    print_notes,
    print_table,
    setting,
    simulation_progress,
)
from picker.core._router import DEFAULT_OVERLOAD_THRESHOLD
from picker.core._split import Split


@click.command()
@scenario_options
@click.option(
    "--policy",
    "policies",
    metavar="A,B",
    default="cost,round-robin",
    show_default=True,
    help=f"`all`, or any of {', '.join(POLICY_NAMES)}.",
)
@click.option("--overload-threshold", type=COUNT, help="As for `picker serve`.")
@click.option("--max-prefix-tokens", type=COUNT, help="As for `picker serve`.")
@click.option(
    "--prefill-pods", type=click.IntRange(0), default=0, help="Of --pods, those that only prefill."
)
@click.option(
    "--split", type=click.Choice(get_args(Split)), help="As for `picker serve`. [default: auto]"
)
@click.option("--goodput", "find_goodput", is_flag=True, help="Find the highest rate on target.")
@click.option("--fewest-pods", "find_pods", is_flag=True, help="Find the smallest fleet on target.")
def simulate(
    policies: str,
    overload_threshold: int | None,
    max_prefix_tokens: int | None,
    prefill_pods: int,
    split: Split | None,
    find_goodput: bool,
    find_pods: bool,
    ttft_slo: float | None,
    tpot_slo: float,
    as_json: bool,
    **description: Any,
) -> None:
    """Compare routing policies on simulated pods, with no GPU."""
    wanted = Description(**description)
    if split and not prefill_pods:
        raise InputError("--split has no effect without --prefill-pods")
    threshold = overload_threshold or DEFAULT_OVERLOAD_THRESHOLD
    setups = [
        Setup(
            name,
            seed=wanted.seed,
            overload_threshold=threshold,
            max_prefix_tokens=max_prefix_tokens,
            prefill_pods=prefill_pods,
            split=split or "auto",
        )
        for name in policy_names(policies)
    ]
    notes = []
    given = {"overload-threshold": overload_threshold, "max-prefix-tokens": max_prefix_tokens}
    for name in filter(given.get, given):
        notes += ignored_setting_notes(name, policy_names(policies))
    with simulation_progress(len(setups) + 1) as (progress, step):
        step("reading the traffic")
        scenario = build_scenario(wanted)
        if prefill_pods >= len(scenario.workload.pods):
            raise InputError("--prefill-pods leaves no pod to decode: raise --pods")
        scenario.notes.extend(notes + delivery_notes(scenario.workload, scenario.rate_rps))
        target = Target(ttft_slo or scenario.workload.ttft_slo_s, tpot_slo)
        result = _header(scenario, target)
        result["prefill_pods"] = prefill_pods
        for setup in setups:
            step(setup.policy)
            setup = replace(setup, profile=scenario.profile)
            run = run_once(scenario.workload, setup, progress=progress)
            if not run.served:
                raise InputError(NOTHING_FITS)
            figures = result["policies"][setup.policy] = asdict(run.summary)
            figures["too_large"] = run.too_large
            figures["split_share"] = fmean(each.prefiller is not None for each in run.served)
            figures["holds_target"] = target.strain(run.summary) <= 1
            figures["goodput_rps"] = figures["goodput_bounded"] = figures["fewest_pods"] = None
            if find_goodput:
                tunes = setup.policy == "prefix-hash" and overload_threshold is None
                figures |= _goodput(scenario, setup, target, run.summary, progress, tunes=tunes)
            if find_pods:
                figures["fewest_pods"] = fewest_pods(scenario.workload, setup, target, progress)
        scenario.notes.extend(refusal_notes(run))
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        click.echo(f"Simulated: {setting(scenario)}")
        _print(result, with_goodput=find_goodput, with_pods=find_pods)


def _header(scenario: Scenario, target: Target) -> dict[str, Any]:
    workload = scenario.workload
    ceiling = ceilings(
        workload.requests,
        block_size=workload.block_size,
        pooled_tokens=scenario.profile.cache_tokens * len(workload.pods),
        scored_from_s=workload.scored_from_s,
    )
    return {
        "simulated": True,
        "workload": workload.name,
        "requests": len(workload.requests),
        "pods": len(workload.pods),
        "rate_rps": scenario.rate_rps,
        "delivered_rps": workload.delivered_rps,
        "block_size": workload.block_size,
        "profile": asdict(scenario.profile),
        "target": asdict(target),
        "ceiling": ceiling._asdict(),
        "policies": {},
        "notes": scenario.notes,
    }


def _goodput(
    scenario: Scenario,
    setup: Setup,
    target: Target,
    summary: Summary,
    progress: Progress,
    *,
    tunes: bool,
) -> dict[str, Any]:
    start_rps = likely_goodput_rps(scenario.workload, setup, target, summary)
    figures: dict[str, Any] = {}
    if tunes:
        tuning, found = HashSearch(scenario.at_rate, setup, target, progress).tune(start_rps)
        setup = tuning.applied(setup, scenario.workload, found.rate_rps, target)
        figures["tuned"] = {"hashed_tokens": setup.hashed_tokens, "limit": setup.overload_threshold}
        scenario.notes.append(
            f"prefix-hash was tuned for its goodput: it hashes {setup.hashed_tokens:,} tokens and "
            f"spills at {setup.overload_threshold} requests"
        )
    else:
        found = goodput(scenario.at_rate, setup, target, start_rps, progress)
    notes = goodput_notes(found, scenario.at_rate, setup, progress)
    scenario.notes.extend(f"for {setup.policy}, {note}" for note in notes)
    return {"goodput_rps": found.rate_rps, "goodput_bounded": found.bounded, **figures}


def _print(result: dict[str, Any], *, with_goodput: bool, with_pods: bool) -> None:
    with_split = bool(result["prefill_pods"])
    headings = ["policy", *FIGURE_HEADINGS, *["split"] * with_split]
    headings += ["goodput\nreq/s"] * with_goodput + ["fewest\npods"] * with_pods
    rows = [
        [
            name,
            *figure_cells(row),
            *[percent(row["split_share"])] * with_split,
            *[goodput_cell(row["goodput_rps"], bounded=row["goodput_bounded"])] * with_goodput,
            *[str(row["fewest_pods"] or "none")] * with_pods,
        ]
        for name, row in result["policies"].items()
    ]
    print_table(headings, rows)
    ceiling, target = result["ceiling"], result["target"]
    click.echo(
        f"Ceilings: {percent(ceiling['pooled'])} hits with one pooled cache, "
        f"{percent(ceiling['infinite'])} with an unlimited one."
    )
    missed = [name for name, row in result["policies"].items() if not row["holds_target"]]
    click.echo(
        f"Target: P90 within {target['ttft_s']:g} s to first token and {target['tpot_s'] * 1000:g} "
        f"ms a token. " + (f"Missed at this rate by {', '.join(missed)}." if missed else "Held.")
    )
    print_notes(result["notes"])
