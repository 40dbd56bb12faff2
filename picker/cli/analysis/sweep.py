"""`picker sweep`"""

import json
from pathlib import Path
from typing import Any

import click

from picker._errors import InputError
from picker.analysis.sim import (
    COMPARED_POLICIES,
    SEEDS,
    SWEEPS,
    Description,
    Setup,
    compare_goodputs,
    sweep_setting,
)
from picker.cli.analysis.simulation import (
    FIGURE_HEADINGS,
    figure_cells,
    goodput_cell,
    policy_names,
    scenario_options,
    simulation_progress,
)
from picker.cli.options import OUTPUT_FILE
from picker.cli.output import print_notes, print_table, write_file


@click.command()
@click.argument(
    "what", type=click.Choice([*SWEEPS, "workloads"], case_sensitive=False), metavar="WHAT"
)
@click.option("--values", metavar="A,B", help="The steps to try. [default: a spread]")
@click.option("--policy", "policies", metavar="A,B", help="As for `picker simulate`.")
@click.option("--chart", type=OUTPUT_FILE, help="Write an SVG here.")
@scenario_options
def sweep(
    what: str,
    values: str | None,
    policies: str | None,
    chart: Path | None,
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
    svg: str | None
    with simulation_progress() as (on_progress, on_step):
        setups = [Setup(name, seed=wanted.seed, on_progress=on_progress) for name in names]
        if what in SWEEPS:
            result, svg = sweep_setting(what, values, wanted, setups, on_step)
        elif chart and ("cost" not in names or len(names) < 2):
            raise InputError("--chart compares cost with the rest: give --policy cost and another")
        else:
            listed = values or wanted.workload
            workloads = [name.strip() for name in listed.split(",")] if listed else None
            result, svg = compare_goodputs(wanted, workloads, setups, on_step)
    if as_json:
        click.echo(json.dumps({"simulated": True, "sweep": what, **result}, indent=2))
    elif what in SWEEPS:
        _print_steps(what, result)
    else:
        _print_goodputs(result)
    if chart:
        if svg is None:
            raise InputError("--chart: there is no ratio to draw, as a goodput is zero")
        write_file(chart, svg, error_prefix="--chart: ")


def _print_steps(what: str, result: dict[str, Any]) -> None:
    click.echo(f"Simulated: {result['setting']}")
    rows = []
    for step in result["steps"]:
        verdict = "held" if step["holds_target"] else "missed"
        rows.append([step["policy"], str(step["value"]), *figure_cells(step), verdict])
    print_table(["policy", what, *FIGURE_HEADINGS, "target"], rows)
    print_notes(result["notes"])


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
    click.echo(f"Simulated goodput, requests a second; a workload's is the mean of {SEEDS} seeds")
    print_table(headings, rows)
    print_notes(result["notes"])
