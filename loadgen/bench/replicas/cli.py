"""`picker-loadgen bench replicas`."""

from typing import Any

import click
import msgspec
import uvloop
from rich.console import Console
from rich.table import Table

from loadgen import options
from loadgen.bench.replicas.handover import OPEN_REQUESTS, PODS, Handover, measure_handover
from loadgen.bench.replicas.trial import Arrangement, Trial, run_trial
from loadgen.bench.routing import Plan
from loadgen.client import DEFAULT_WORKLOAD, EVEN_FLEETS, choose_traffic, traffic_options
from picker.analysis.traces import default_rate_rps
from picker.cli import json_option, progress_bar
from picker.envoy import find_envoy
from picker.errors import InputError

_ARRANGEMENTS = {
    "one": Arrangement("One", 1),
    "three": Arrangement("Three", 3, linked=True),
    "three_apart": Arrangement("Three, no --peers", 3),
    "three_rolled": Arrangement("Three, all rolled", 3, linked=True, rolled=True),
}
# Of a rate that round robin can hold. At a light load any routing would do.
_LOAD = 4.0
_MAX_POINTS_LOST = 0.01
_MAX_POINTS_LOST_ROLLING = 0.02
_MAX_TTFT_RATIO = 1.1


class Comparison(msgspec.Struct, frozen=True):
    """Against one replica."""

    hit_rate_lost: float
    ttft_p90_ratio: float
    holds: bool | None  # None where there is no target


@click.command()
@traffic_options(EVEN_FLEETS)
@click.option(
    "--time-scale", type=options.POSITIVE, default=2.5, help="Times faster than real time."
)
@click.option("--events/--no-events", default=True, help="Whether the pods publish KV events.")
@click.option(
    "--handover-blocks",
    type=click.IntRange(1, 50_000_000),
    default=10_000_000,
    help="Size of the index whose handover is timed.",
)
@options.profile_option
@options.cache_option
@json_option
def replicas(
    time_scale: float,
    events: bool,
    handover_blocks: int,
    profile: str,
    cache_tokens: int,
    as_json: bool,
    **traffic_flags: Any,
) -> None:
    """One picker against three that take requests in turn, on simulated pods.

    The default rate is four times the workload's own. Last, a new replica takes a large index.
    """
    if traffic_flags["rate"] is None and traffic_flags["trace"] is None:
        workload = traffic_flags["workload"] or DEFAULT_WORKLOAD
        traffic_flags["rate"] = _LOAD * default_rate_rps(workload, traffic_flags["pods"])
    traffic = choose_traffic(**traffic_flags)
    if cache_tokens < traffic.block_size:
        raise InputError(f"--cache-tokens must be at least {traffic.block_size}")
    find_envoy()  # say that it is missing before starting anything

    plan = Plan(traffic, profile, cache_tokens, time_scale, traffic_flags["seed"])
    with progress_bar() as progress:
        bar = progress.add_task("Playing", total=len(_ARRANGEMENTS) * len(traffic.requests))
        trials = {
            name: run_trial(arrangement, plan, events, lambda _: progress.advance(bar))
            for name, arrangement in _ARRANGEMENTS.items()
        }
    against_one = {name: compare(name, trials) for name in trials if name != "one"}
    handover = uvloop.run(measure_handover(handover_blocks, plan.seed))
    if as_json:
        heading = {
            "workload": traffic.name,
            "simulated": True,
            "pods": len(traffic.pods),
            "requests": len(traffic.requests),
            "time_scale": time_scale,
            "events": events,
        }
        figures = {"trials": trials, "against_one": against_one, "handover": handover}
        click.echo(msgspec.json.encode(heading | figures))
    else:
        Console(highlight=False).print(_table(plan, trials, against_one), _sentence(handover))


def compare(name: str, trials: dict[str, Trial]) -> Comparison:
    arrangement, trial, one = _ARRANGEMENTS[name], trials[name], trials["one"].measured
    lost = (one.hit_rate or 0.0) - (trial.measured.hit_rate or 0.0)
    ratio = trial.measured.ttft_p90_s / one.ttft_p90_s
    if arrangement.rolled:
        all_rolled = trial.replaced_under_load == arrangement.replicas
        holds = all_rolled and lost <= _MAX_POINTS_LOST_ROLLING
    else:
        holds = lost <= _MAX_POINTS_LOST and ratio <= _MAX_TTFT_RATIO
    holds &= not (trial.measured.errors or one.errors)
    return Comparison(lost, ratio, holds if arrangement.linked else None)


def _sentence(handover: Handover) -> str:
    return (
        f"A new replica took {handover.blocks_taken:,} of {handover.blocks:,} blocks on {PODS} "
        f"pods, and {OPEN_REQUESTS:,} open requests, in {handover.seconds:.1f} s. The longest "
        f"pause was {1000 * handover.longest_pause_s:.1f} ms of CPU: "
        f"target {'met' if handover.holds else 'missed'}."
    )


def _table(plan: Plan, trials: dict[str, Trial], against_one: dict[str, Comparison]) -> Table:
    traffic = plan.traffic
    late_s = max(trial.measured.client_late_p99_s or 0.0 for trial in trials.values())
    table = Table(
        title=f"{traffic.name}: {len(traffic.requests):,} requests, "
        f"{len(traffic.pods)} simulated pods",
        caption=f"Replaced before the last request: {trials['three_rolled'].replaced_under_load} "
        f"of 3. The client's own lateness was up to {late_s:.2f} s at P99.",
    )
    table.add_column("Replicas")
    for title in (
        "Hit rate",
        "Points lost",
        "TTFT P90",
        "Ratio",
        "Busiest pod",
        "Errors",
        "Target",
    ):
        table.add_column(title, justify="right")
    for name, trial in trials.items():
        measured, versus = trial.measured, against_one.get(name)
        table.add_row(
            _ARRANGEMENTS[name].title,
            f"{measured.hit_rate or 0:.1%}",
            f"{100 * versus.hit_rate_lost:.1f}" if versus else "",
            f"{measured.ttft_p90_s:.2f} s",
            f"{versus.ttft_p90_ratio:.2f}" if versus else "",
            f"{measured.busiest_pod_share or 0:.0%}",
            f"{measured.errors:,}",
            {True: "met", False: "missed", None: ""}[versus.holds if versus else None],
        )
    return table
