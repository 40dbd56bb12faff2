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
_DURATION_S = 60.0
_BURSTS_DURATION_S = 30.0
_MAX_POINTS_LOST = 0.01
_MAX_POINTS_LOST_ROLLING = 0.02
_MAX_TTFT_RATIO = 1.1


class Comparison(msgspec.Struct, frozen=True):
    """Against one replica."""

    hit_rate_lost: float
    ttft_p90_ratio: float
    holds: bool | None  # None where there is no target


class Results(msgspec.Struct, frozen=True):
    """Of one workload."""

    workload: str
    pods: int
    requests: int
    trials: dict[str, Trial]
    against_one: dict[str, Comparison]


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

    The default is 60 s of traffic, at four times the workload's own rate. Bursts follow, on which
    sharing picks matters most. Last, a new replica takes a large index.
    """
    if traffic_flags["trace"] is None:
        traffic_flags["duration"] = traffic_flags["duration"] or _DURATION_S
    plan = busy_plan(traffic_flags, profile, cache_tokens, time_scale)
    of_bursts = {"workload": "burst", "trace": None, "rate": None, "duration": _BURSTS_DURATION_S}
    bursts_plan = busy_plan(traffic_flags | of_bursts, profile, cache_tokens, time_scale)
    main = _play(plan, list(_ARRANGEMENTS), events)
    bursts = _play(bursts_plan, ["one", "three", "three_apart"], events)
    handover = uvloop.run(measure_handover(handover_blocks, plan.seed))
    if as_json:
        heading = {"simulated": True, "time_scale": time_scale, "events": events}
        figures = msgspec.structs.asdict(main) | {"bursts": bursts, "handover": handover}
        click.echo(msgspec.json.encode(heading | figures))
    else:
        Console(highlight=False).print(_table(main, bursts), _sentence(handover))


def busy_plan(
    traffic_flags: dict[str, Any], profile: str, cache_tokens: int, time_scale: float
) -> Plan:
    """Unless the flags give a rate, it is one at which routing matters."""
    if traffic_flags["rate"] is None and traffic_flags["trace"] is None:
        workload = traffic_flags["workload"] or DEFAULT_WORKLOAD
        rate = _LOAD * default_rate_rps(workload, traffic_flags["pods"])
        traffic_flags = traffic_flags | {"rate": rate}
    traffic = choose_traffic(**traffic_flags)
    if cache_tokens < traffic.block_size:
        raise InputError(f"--cache-tokens must be at least {traffic.block_size}")
    find_envoy()  # say that it is missing before starting anything
    return Plan(traffic, profile, cache_tokens, time_scale, traffic_flags["seed"])


def _play(plan: Plan, names: list[str], events: bool) -> Results:
    traffic = plan.traffic
    with progress_bar() as progress:
        bar = progress.add_task(traffic.name, total=len(names) * len(traffic.requests))
        trials = {
            name: run_trial(_ARRANGEMENTS[name], plan, events, lambda _: progress.advance(bar))
            for name in names
        }
    against_one = {name: compare(name, trials) for name in trials if name != "one"}
    return Results(traffic.name, len(traffic.pods), len(traffic.requests), trials, against_one)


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


def _table(main: Results, bursts: Results) -> Table:
    trials = [*main.trials.values(), *bursts.trials.values()]
    late_s = max(trial.measured.client_late_p99_s or 0.0 for trial in trials)
    table = Table(
        title=f"{main.requests:,} requests of {main.workload} and {bursts.requests:,} of "
        f"{bursts.workload}, on {main.pods} simulated pods",
        caption="Replaced before the last request: "
        f"{main.trials['three_rolled'].replaced_under_load} of 3. "
        f"The client's own lateness was up to {late_s:.2f} s at P99.",
    )
    table.add_column("Workload")
    table.add_column("Replicas")
    for title in ("Hit rate", "Points lost", "TTFT P90", "Errors", "Target"):
        table.add_column(title, justify="right")
    for results in (main, bursts):
        for name, trial in results.trials.items():
            measured, versus = trial.measured, results.against_one.get(name)
            table.add_row(
                "" if versus else results.workload,
                _ARRANGEMENTS[name].title,
                f"{measured.hit_rate or 0:.1%}",
                f"{100 * versus.hit_rate_lost:.1f}" if versus else "",
                f"{measured.ttft_p90_s:.2f} s",
                f"{measured.errors:,}",
                {True: "met", False: "missed", None: ""}[versus.holds if versus else None],
            )
        table.add_section()
    return table
