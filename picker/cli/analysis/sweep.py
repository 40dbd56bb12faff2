"""`picker sweep`"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from picker._errors import InputError
from picker.analysis.sim.caveats import delivery_notes, refusal_notes
from picker.analysis.sim.charts import Axis, bar_chart
from picker.analysis.sim.comparison import (
    COMPARED_POLICIES,
    COMPARED_WORKLOADS,
    mean_goodput,
    standing,
)
from picker.analysis.sim.results import Target
from picker.analysis.sim.scenario import Description, build_scenario
from picker.analysis.sim.setup import Setup
from picker.analysis.sim.simulation import simulate
from picker.analysis.sim.sweeps import SWEEPS, Step, Sweep, sweep_chart
from picker.cli.analysis.simulate_options import (
    ignored_setting_notes,
    policy_names,
    scenario_options,
)
from picker.cli.analysis.simulate_output import (
    FIGURE_HEADINGS,
    NOTHING_FITS,
    figure_cells,
    goodput_cell,
    print_notes,
    print_table,
    setting,
    simulation_progress,
)

_SEEDS = 3


@click.command()
@click.argument(
    "what", type=click.Choice([*SWEEPS, "workloads"], case_sensitive=False), metavar="WHAT"
)
@click.option("--values", metavar="A,B", help="The steps to try. [default: a spread]")
@click.option("--policy", "policies", metavar="A,B", help="As for `picker simulate`.")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Write an SVG here.")
@scenario_options
def sweep(
    what: str,
    values: str | None,
    policies: str | None,
    chart: Path | None,
    ttft_slo: float | None,
    tpot_slo: float,
    as_json: bool,
    **description: Any,
) -> None:
    """Change one thing step by step on simulated pods, and chart it.

    \b
    WHAT is one of:
      overload-threshold  hits given up against tail latency
      max-prefix-tokens   how many leading tokens are worth reading
      pods                the same traffic on fleets of each size
      trim                a shorter shared prefix, against routing to it
      workloads           every policy's goodput on each workload, and on --trace
    """
    if chart and not chart.parent.is_dir():
        raise InputError(f"--chart: there is no folder {chart.parent}")
    wanted = Description(**description)
    default_policies = SWEEPS[what].policies if what in SWEEPS else COMPARED_POLICIES
    names = policy_names(policies) if policies else default_policies
    setups = [Setup(name, seed=wanted.seed) for name in names]
    if chart and what not in SWEEPS and ("cost" not in names or len(names) < 2):
        raise InputError("--chart compares cost with the rest: give --policy cost and another")
    svg: str | None
    if what in SWEEPS:
        result, svg = _sweep_setting(what, values, wanted, setups, ttft_slo, tpot_slo)
    else:
        result, svg = _sweep_workloads(values, wanted, setups, ttft_slo, tpot_slo)
    if as_json:
        click.echo(json.dumps({"simulated": True, "sweep": what, **result}, indent=2))
    elif what in SWEEPS:
        _print_steps(what, result)
    else:
        _print_goodputs(result)
    if chart:
        if svg is None:
            raise InputError("--chart: there is no ratio to draw, as a goodput is zero")
        try:
            chart.write_text(svg, encoding="utf-8")
        except OSError as error:
            raise InputError(f"--chart: cannot write {chart}: {error.strerror}") from None


def _sweep_setting(
    what: str,
    text: str | None,
    wanted: Description,
    setups: list[Setup],
    ttft_slo: float | None,
    tpot_slo: float,
) -> tuple[dict[str, Any], str]:
    kind = SWEEPS[what]
    values = _values(text, kind) if text else None
    notes = ignored_setting_notes(what, [setup.policy for setup in setups])
    scenario = build_scenario(wanted)
    notes += scenario.notes + delivery_notes(scenario.workload, scenario.rate_rps)
    values = values or list(kind.default_values(scenario.workload))
    target = Target(ttft_slo or scenario.workload.ttft_slo_s, tpot_slo)
    steps = []
    any_served = False
    refusals: dict[float, list[str]] = {}
    with simulation_progress(len(setups) * len(values)) as (progress, step):
        for setup in setups:
            setup = replace(setup, profile=scenario.profile)
            for value in values:
                step(f"{setup.policy} at {value:g}")
                run = simulate(*kind.apply(scenario.workload, setup, value), progress=progress)
                holds = target.strain(run.summary) <= 1
                steps.append(Step(setup.policy, value, run.summary, holds))
                any_served |= bool(run.served)
                refusals[value] = refusal_notes(run)
    if not any_served:
        raise InputError(NOTHING_FITS)
    if all(each == refusals[values[0]] for each in refusals.values()):
        notes += refusals[values[0]]
    else:  # trimming lets more requests fit
        notes += [f"at {value:g}, {note}" for value, each in refusals.items() for note in each]
    described = setting(scenario, with_pods=what != "pods")
    rows = [
        {"policy": policy, "value": value, **asdict(summary), "holds_target": holds}
        for policy, value, summary, holds in steps
    ]
    result = {
        "setting": described,
        "delivered_rps": scenario.workload.delivered_rps,
        "target": asdict(target),
        "steps": rows,
        "notes": notes,
    }
    return result, sweep_chart(kind, steps, target, described)


def _values(text: str, kind: Sweep) -> list[float]:
    try:
        values = sorted({(int if kind.whole_numbers else float)(each) for each in text.split(",")})
    except ValueError:
        values = []
    if not values or not all(kind.lowest <= value <= kind.highest for value in values):
        numbers = "whole numbers" if kind.whole_numbers else "numbers"
        raise InputError(f"--values takes {numbers} from {kind.lowest} to {kind.highest}")
    return values


def _print_steps(what: str, result: dict[str, Any]) -> None:
    click.echo(f"Simulated: {result['setting']}")
    rows = [
        [
            row["policy"],
            str(row["value"]),
            *figure_cells(row),
            "held" if row["holds_target"] else "missed",
        ]
        for row in result["steps"]
    ]
    print_table(["policy", what, *FIGURE_HEADINGS, "target"], rows)
    print_notes(result["notes"])


def _sweep_workloads(
    text: str | None,
    wanted: Description,
    setups: list[Setup],
    ttft_slo: float | None,
    tpot_slo: float,
) -> tuple[dict[str, Any], str | None]:
    listed = text or wanted.workload
    names = [name.strip() for name in listed.split(",")] if listed else COMPARED_WORKLOADS
    described = [replace(wanted, workload=name, trace=None) for name in names]
    if wanted.trace:
        described.insert(0, replace(wanted, workload=None))
    # Building each one first reports a wrong name before the long part starts.
    by_name = {build_scenario(each).workload.name: each for each in described}
    seeds = range(wanted.seed, wanted.seed + _SEEDS)
    table: dict[str, dict[str, float]] = {name: {} for name in by_name}
    bounded: dict[str, dict[str, bool]] = {name: {} for name in by_name}
    notes: list[str] = []
    with simulation_progress(len(by_name) * len(setups)) as (progress, step):
        for name, each in by_name.items():
            for setup in setups:
                step(f"{setup.policy} on {name}")
                found = mean_goodput(
                    each,
                    setup.policy,
                    seeds,
                    ttft_slo_s=ttft_slo,
                    tpot_slo_s=tpot_slo,
                    progress=progress,
                )
                table[name][setup.policy] = found.rate_rps
                bounded[name][setup.policy] = found.bounded
                notes += [f"on {name}, {note}" for note in found.traffic_notes]
                notes += [f"for {setup.policy} on {name}, {note}" for note in found.notes]
    ratios = standing(table)
    result = {
        "goodput_rps": table,
        "goodput_bounded": bounded,
        "cost": ratios._asdict() if ratios else None,
        "notes": list(dict.fromkeys(notes)),
    }
    if ratios is None:
        return result, None
    svg = bar_chart(
        "Goodput of the default rule, against the best other policy",
        "Simulated. The best other policy is chosen anew for each workload.",
        Axis("times the best other policy", lambda ratio: f"{ratio:.2f}"),
        ratios.over_best,
        origin=1.0,
    )
    return result, svg


def _print_goodputs(result: dict[str, Any]) -> None:
    table, ratios = result["goodput_rps"], result["cost"]
    policies = list(next(iter(table.values())))
    headings = ["workload", *policies]
    rows = [
        [name, *(goodput_cell(table[name][each], bounded=bounded[each]) for each in policies)]
        for name, bounded in result["goodput_bounded"].items()
    ]
    if ratios:
        headings.append("cost / best")
        for row in rows:
            row.append(f"{ratios['over_best'][row[0]]:.3f}")
        means = [f"{ratios['mean_over'].get(policy, 1):.3f}" for policy in policies]
        rows.append(["cost / it, mean", *means, f"{ratios['mean_over_best']:.3f}"])
    click.echo(f"Simulated goodput, requests a second; a workload's is the mean of {_SEEDS} seeds")
    print_table(headings, rows)
    print_notes(result["notes"])
