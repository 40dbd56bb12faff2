"""`picker savings`."""

from typing import Any

import click
from rich.table import Table

from picker.analysis.calculators import (
    COUNT,
    DEFAULTS,
    POSITIVE,
    Assumptions,
    Hardware,
    Savings,
    counted,
    estimate_savings,
    number,
    percent,
    replica_cost,
    times,
    usd,
)
from picker.cli.analysis.calculator import assumed, show
from picker.cli.analysis.hardware import PRICE_FLAGS, hardware_options
from picker.cli.analysis.tables import table
from picker.cli.help import Command
from picker.cli.options import ASSUMPTIONS_SECTION, Shortcut, assumption_options, number_option
from picker.cli.output import json_option

_USED = (
    *("headroom", "reference_tokens", "hours_per_year"),
    *("hit_rate", "output_tokens", "prefill_tokens_per_s", "decode_tokens_per_s"),
)


@click.command(
    cls=Command,
    example="picker savings --gpu H100 --model-size 70B --rps 100 --workload agentic",
    sections={
        "Your traffic": "--workload --rps --replicas --tokens",
        "Prices": PRICE_FLAGS,
        "Common assumptions": "--replica-rps --factor --headroom --hit-rate --output-tokens",
        **ASSUMPTIONS_SECTION,
    },
)
@hardware_options(model_size="70B")
@click.option(
    "--workload",
    default="chat",
    show_default=True,
    help=f"The kind of traffic: {', '.join(DEFAULTS.workloads)}.",
)
@number_option("--rps", POSITIVE, "Requests a second at the peak.")
@number_option("--replicas", COUNT, "Today's replicas, in place of --rps.")
@number_option("--tokens", POSITIVE, "Tokens in a request.  [default: 1024]")
@json_option
@assumption_options(
    Shortcut(
        "--replica-rps", "model_sizes.{model_size}.replica_rps", "Requests a second per replica."
    ),
    Shortcut("--factor", "workloads.{workload}.factor", "Share of all compute saved."),
    Shortcut("--headroom", "headroom", "Capacity kept for bursts."),
    Shortcut("--hit-rate", "hit_rate", "Share of requests that routing turns into hits."),
    Shortcut("--output-tokens", "output_tokens", "Tokens in an answer."),
)
def savings(as_json: bool, hardware: Hardware, assumptions: Assumptions, **fleet: Any) -> None:
    """Estimate the replicas, dollars and CO₂ that cache-aware routing frees.

    This is a planning model. `picker report` checks its assumptions against a real log. Dollars
    need --gpu or a price.
    """
    only_saving = click.get_current_context().params["save_to"] and not as_json
    if only_saving and fleet["rps"] is None and fleet["replicas"] is None:
        return
    cost = replica_cost(hardware, assumptions)
    result = estimate_savings(cost=cost, assumptions=assumptions, **fleet)
    used = assumed(
        assumptions,
        *([f"gpu_hourly_usd.{result.gpu}"] if cost.hourly_usd else []),
        *(["co2_tonnes_per_gpu"] if result.co2_tonnes is not None else []),
        f"model_sizes.{result.model_size}",
        f"workloads.{result.workload}",
        *_USED,
    )
    parts = (
        result.why_nothing,
        _fleet_table(result),
        _inputs(result),
        _speed_table(result, assumptions),
    )
    show(result, as_json, _headline(result), parts, used)


def _headline(result: Savings) -> str:
    fleet = f"{result.model_size}{f' on {result.gpu}' if result.gpu else ''}, {result.workload}"
    if not result.gpus_freed:
        return f"{fleet}: no replica can go."
    worth = f"{number(result.annual_gpu_hours or 0)} GPU-hours"
    if result.annual_savings_usd is not None:
        worth = usd(result.annual_savings_usd)
    if result.co2_tonnes is not None:
        worth += f" and {number(result.co2_tonnes)} t of CO₂"
    return (
        f"{fleet}: an estimated {counted(result.gpus_freed, 'GPU')} freed.\nThat is {worth} a year."
    )


def _inputs(result: Savings) -> str:
    if inputs := result.cost.price_inputs:
        return f"At {inputs}."
    return (
        f"For dollars, give {'--hourly' if result.gpu else '--gpu, --hourly'} or --replica-hourly."
    )


def _fleet_table(result: Savings) -> Table:
    before, after = result.replicas_before, result.replicas_after
    replicas = (before, after, before - after)
    years = [result.cost.of_year(count) for count in replicas]
    rows = [
        ("Replicas", *map(number, replicas)),
        ("GPUs", *(number(count * (result.gpus_per_replica or 0)) for count in replicas)),
        ("GPU-hours a year", *(number(year.gpu_hours or 0) for year in years)),
    ]
    if result.annual_savings_usd is not None:
        rows.append(("Cost a year", *(usd(year.usd or 0) for year in years)))
    if watts := result.cost.gpu_watts:
        rows.append((f"kWh a year, at {number(watts)} W", *(number(y.kwh or 0) for y in years)))
    return table(("", "Before", "After", "Freed"), rows)


def _speed_table(result: Savings, assumptions: Assumptions) -> Table:
    hits = f"{percent(assumptions.hit_rate)} hits"
    rows = [
        ("Prefill, on a hit only", times(result.ttft_multiplier)),
        (f"Prefill, on average at {hits}", times(result.mean_prefill_multiplier)),
    ]
    rows += [
        (f"End to end at {hits}, {gain.output_tokens:,}-token answer", times(gain.multiplier))
        for gain in result.end_to_end_by_output
    ]
    return table(("Speed, leaving queues aside", "Faster by"), rows)
