"""`picker simulate` and `picker sweep`, which share their traffic flags and their tables."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn

from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES
from picker.analysis.sim import (
    COMPARED_POLICIES,
    DEFAULT_TPOT_SLO_S,
    MAX_PODS,
    POLICY_NAMES,
    SEEDS,
    SWEEPS,
    Description,
    Setup,
    build_scenario,
    compare_goodputs,
    compare_policies,
    ignored_setting_notes,
    sweep_setting,
)
from picker.analysis.traces import MAX_CLIENTS, WORKLOADS
from picker.cli.durations import seconds
from picker.cli.help import Command
from picker.cli.options import OUTPUT_FILE, stacked
from picker.cli.output import json_option, print_notes, print_table, progress_bar, write_file
from picker.core import Split
from picker.errors import InputError


class Number(click.FloatRange):
    """A range that also refuses NaN, which passes every comparison."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("nan is not a number.", param, ctx)
        return number


class Seconds(Number):
    """A time, which may have a unit as it may for `picker serve`."""

    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(ValueError):
            value = seconds(value)
        return super().convert(value, param, ctx)


POSITIVE = Number(1e-6, 1e9)
COUNT = click.IntRange(1, 1 << 40)

_SECTIONS = {
    "The sweep": "--values --chart",
    "Traffic": "--workload --trace --rate --concurrency --duration --warm-up --tokenizer "
    "--unstreamed --seed",
    "Pods": "--pods --profile --cache-tokens --block-size --prefill-pods",
    "Routing": "--policy --admission-wait --pacing --overload-threshold --max-prefix-tokens "
    "--split",
    "Latency targets": "--ttft-slo --tpot-slo --goodput --fewest-pods",
}

# The fields of a `Description`, and --json.
_scenario_options = stacked(
    click.option("--workload", metavar="NAME", help=f"Generated traffic: {', '.join(WORKLOADS)}."),
    click.option(
        "--trace",
        type=click.Path(exists=True, path_type=Path),
        help="A decision log, OpenAI requests, or a trace of Mooncake, WEKA, Bailian or Azure.",
    ),
    click.option(
        "--pods",
        type=click.IntRange(1, MAX_PODS),
        help="Number of pods. [default: the traffic's own]",
    ),
    click.option("--rate", "rate_rps", type=POSITIVE, help="Requests a second."),
    click.option(
        "--concurrency",
        type=click.IntRange(1, MAX_CLIENTS),
        help="In place of a rate: so many conversations at once, each waiting for its answer.",
    ),
    click.option(
        "--duration",
        "duration_s",
        type=POSITIVE,
        help="Seconds of traffic. [default: 300, a whole trace, or 3600 with --concurrency]",
    ),
    click.option(
        "--warm-up",
        "warm_up_share",
        type=Number(0, 0.9),
        help="Share of the run that is not scored. [default: 0.2, but none of a trace at a rate]",
    ),
    click.option(
        "--profile",
        metavar="NAME_OR_PATH",
        help=f"The pods' speed: {', '.join(PROFILES)}, a YAML file, or a log to fit it to. "
        f"[default: fitted if the trace is a log, else {DEFAULT_PROFILE}]",
    ),
    click.option("--cache-tokens", type=COUNT, help="Tokens that each pod can cache."),
    click.option("--block-size", type=COUNT, help="Tokens in a cache block."),
    click.option("--tokenizer", metavar="NAME_OR_DIR", help="Counts a request file's tokens."),
    click.option("--unstreamed", is_flag=True, help="Hide first tokens from the router."),
    click.option(
        "--seed", type=int, default=0, show_default=True, help="Seeds the random choices."
    ),
    click.option(
        "--ttft-slo",
        "ttft_slo_s",
        type=Seconds(1e-6, 1e9),
        help="Target P90 seconds to first token; P99 gets three times that. "
        "[default: 2; burst 3; Mooncake 6; WEKA 10]",
    ),
    click.option(
        "--tpot-slo",
        "tpot_slo_s",
        type=Seconds(1e-6, 1e9),
        default=DEFAULT_TPOT_SLO_S,
        show_default=True,
        help="Target P90 seconds per output token.",
    ),
    json_option,
)


_lever_options = stacked(
    click.option(
        "--admission-wait",
        "admission_wait_s",
        type=Seconds(0, 1e6),
        help="The longest that `cost` or `thunderagent` holds a conversation for cache space.",
    ),
    click.option(
        "--pacing/--no-pacing",
        "paces",
        default=True,
        help="Whether `cost` delays prefills, as `picker serve` does when given both targets.",
    ),
)


def _policy_names(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    return list(POLICY_NAMES if names == ["all"] else dict.fromkeys(names))


_FIGURE_HEADINGS = (
    "hits",
    "first token, s\nP50 / P90 / P99",
    "ms/token\nP90",
    "whole, s\nP50 / P90",
)
_LOOP_HEADINGS = ("turns\na second", "longest\nwait, s", "starved\nclients")


@contextmanager
def _simulation_progress() -> Iterator[tuple[Callable[[int], None], Callable[[str, int], None]]]:
    """Yields one function that counts simulated requests, and one that starts the next step."""
    with progress_bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[requests]:,} requests simulated"),
        TimeElapsedColumn(),
    ) as bar:
        task = bar.add_task("reading the traffic", total=None, completed=-1, requests=0)

        def count(requests: int) -> None:
            bar.update(task, requests=bar.tasks[task].fields["requests"] + requests)

        yield count, lambda name, steps: bar.update(task, description=name, total=steps, advance=1)


def _goodput_cell(rate_rps: float | None, *, bounded: bool | None) -> str:
    return _three_digits(rate_rps) if bounded else f">{_three_digits(rate_rps)}"


def _figure_cells(summary: Mapping[str, Any]) -> list[str]:
    tpot_s = summary["tpot_p90_s"]
    return [
        percent(summary["hit_rate"]),
        " / ".join(_three_digits(summary[f"ttft_p{rank}_s"]) for rank in (50, 90, 99)),
        _three_digits(None if tpot_s is None else tpot_s * 1000),
        " / ".join(_three_digits(summary[f"e2e_p{rank}_s"]) for rank in (50, 90)),
    ]


def _loop_cells(row: Mapping[str, Any]) -> list[str]:
    figures = (row["delivered_rps"], row["ttft_max_s"])
    return [*map(_three_digits, figures), str(row["starved_clients"])]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _three_digits(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


@click.command(
    cls=Command,
    example="picker simulate --workload agents --rate 15 --policy all\n"
    "picker simulate --trace log --fewest-pods",
    sections=_SECTIONS,
)
@_scenario_options
@click.option(
    "--policy",
    "policies",
    metavar="A,B",
    default="cost,round-robin",
    show_default=True,
    help=f"`all`, or any of {', '.join(POLICY_NAMES)}.",
)
@_lever_options
@click.option("--overload-threshold", type=COUNT, help="As for `picker serve`.")
@click.option("--max-prefix-tokens", type=COUNT, help="As for `picker serve`.")
@click.option(
    "--prefill-pods", type=click.IntRange(0), default=0, help="Of --pods, those that only prefill."
)
@click.option(
    "--split", type=click.Choice(get_args(Split)), help="As for `picker serve`. [default: auto]"
)
@click.option(
    "--goodput", "find_goodput", is_flag=True, help="Find the highest rate that meets the targets."
)
@click.option(
    "--fewest-pods", "find_pods", is_flag=True, help="Find the fewest pods that meet the targets."
)
def simulate(
    policies: str,
    admission_wait_s: float | None,
    paces: bool,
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
    names = _policy_names(policies)
    with _simulation_progress() as (on_progress, on_step):
        common = Setup(
            seed=wanted.seed,
            overload_threshold=overload_threshold,
            max_prefix_tokens=max_prefix_tokens,
            admission_wait_s=admission_wait_s,
            paces=paces,
            prefill_pods=prefill_pods,
            split=split or "auto",
            on_progress=on_progress,
        )
        setups = [replace(common, policy=name) for name in names]
        given = {
            "overload-threshold": overload_threshold,
            "max-prefix-tokens": max_prefix_tokens,
            "admission-wait": admission_wait_s,
        }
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
        _print_policies(result, with_goodput=find_goodput, with_pods=find_pods)


def _print_policies(result: dict[str, Any], *, with_goodput: bool, with_pods: bool) -> None:
    with_split = bool(result["prefill_pods"])
    closed = bool(result["concurrency"])
    headings = ["policy", *_FIGURE_HEADINGS, *_LOOP_HEADINGS * closed, *["split"] * with_split]
    headings += ["goodput\nreq/s"] * with_goodput + ["fewest\npods"] * with_pods
    rows = [
        [
            name,
            *_figure_cells(row),
            *_loop_cells(row) * closed,
            *[percent(row["split_share"])] * with_split,
            *[_goodput_cell(row["goodput_rps"], bounded=row["goodput_bounded"])] * with_goodput,
            *[str(row["fewest_pods"] or "none")] * with_pods,
        ]
        for name, row in result["policies"].items()
    ]
    print_table(headings, rows)
    ceiling, target = result["ceiling"], result["target"]
    if closed:
        click.echo(f"Ceiling: {percent(ceiling['infinite'])} hits with an unlimited cache.")
    else:
        click.echo(
            f"Ceilings: {percent(ceiling['pooled'])} hits with one pooled cache, "
            f"{percent(ceiling['infinite'])} with an unlimited one."
        )
    missed = [name for name, row in result["policies"].items() if not row["holds_target"]]
    load = "concurrency" if closed else "rate"
    click.echo(
        f"Target: P90 within {target['ttft_s']:g} s to first token and {target['tpot_s'] * 1000:g} "
        f"ms a token. " + (f"Missed at this {load} by {', '.join(missed)}." if missed else "Held.")
    )
    print_notes(result["notes"])


@click.command(
    cls=Command,
    example="picker sweep pods --workload zipf --rate 7 --chart pods.svg",
    sections=_SECTIONS,
)
@click.argument(
    "what", type=click.Choice([*SWEEPS, "workloads"], case_sensitive=False), metavar="WHAT"
)
@click.option("--values", metavar="A,B", help="The steps to try. [default: a spread]")
@click.option("--policy", "policies", metavar="A,B", help="As for `picker simulate`.")
@click.option("--chart", type=OUTPUT_FILE, help="Write an SVG here.")
@_scenario_options
@_lever_options
def sweep(
    what: str,
    values: str | None,
    policies: str | None,
    chart: Path | None,
    admission_wait_s: float | None,
    paces: bool,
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
    names = _policy_names(policies) if policies else default_policies
    svg: str | None
    with _simulation_progress() as (on_progress, on_step):
        common = Setup(
            seed=wanted.seed,
            admission_wait_s=admission_wait_s,
            paces=paces,
            on_progress=on_progress,
        )
        setups = [replace(common, policy=name) for name in names]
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
    rows, closed = [], bool(result["concurrency"])
    for step in result["steps"]:
        verdict = "held" if step["holds_target"] else "missed"
        cells = _figure_cells(step) + _loop_cells(step) * closed
        rows.append([step["policy"], str(step["value"]), *cells, verdict])
    print_table(["policy", what, *_FIGURE_HEADINGS, *_LOOP_HEADINGS * closed, "target"], rows)
    print_notes(result["notes"])


def _print_goodputs(result: dict[str, Any]) -> None:
    table, ratios = result["goodput_rps"], result["cost"]
    policies = list(next(iter(table.values())))
    headings = ["workload", *policies]
    rows = [
        [name, *(_goodput_cell(table[name][each], bounded=bounded[each]) for each in policies)]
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
