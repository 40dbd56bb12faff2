"""`picker simulate`"""

import json
from dataclasses import replace
from typing import Any, get_args

import click

from picker._errors import InputError
from picker.analysis.sim import (
    POLICY_NAMES,
    Description,
    Setup,
    build_scenario,
    compare_policies,
    ignored_setting_notes,
)
from picker.cli.analysis.simulation import (
    COUNT,
    FIGURE_HEADINGS,
    figure_cells,
    goodput_cell,
    percent,
    policy_names,
    scenario_options,
    simulation_progress,
)
from picker.cli.output import print_notes, print_table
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
    as_json: bool,
    **description: Any,
) -> None:
    """Compare routing policies on simulated pods, with no GPU."""
    wanted = Description(**description)
    if split and not prefill_pods:
        raise InputError("--split has no effect without --prefill-pods")
    names = policy_names(policies)
    with simulation_progress() as (on_progress, on_step):
        common = Setup(
            seed=wanted.seed,
            overload_threshold=overload_threshold or DEFAULT_OVERLOAD_THRESHOLD,
            max_prefix_tokens=max_prefix_tokens,
            prefill_pods=prefill_pods,
            split=split or "auto",
            on_progress=on_progress,
        )
        setups = [replace(common, policy=name) for name in names]
        given = {"overload-threshold": overload_threshold, "max-prefix-tokens": max_prefix_tokens}
        notes = [n for flag in given if given[flag] for n in ignored_setting_notes(flag, names)]
        scenario = build_scenario(wanted)
        scenario.notes.extend(notes)
        result = compare_policies(
            scenario, setups, on_step, find_goodput, find_pods, tune_hash=not overload_threshold
        )
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        click.echo(f"Simulated: {scenario.caption()}")
        _print(result, with_goodput=find_goodput, with_pods=find_pods)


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
