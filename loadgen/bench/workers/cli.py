"""`picker-loadgen bench workers`."""

from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Table

from loadgen import options
from loadgen.bench.replicas import busy_plan
from loadgen.bench.workers.trial import Arrangement, Trial, run_trial
from loadgen.client import EVEN_FLEETS, traffic_options
from loadgen.stack import require_linux
from picker.cli import json_option, progress_bar

ARRANGEMENTS = {
    "one": Arrangement("One", 1),
    "two": Arrangement("Two", 2),
    "two_disturbed": Arrangement("Two, killed and restarted", 2, disturbed=True),
}
_MAX_POINTS_LOST = 0.01


@click.command()
@traffic_options(EVEN_FLEETS)
@click.option(
    "--time-scale", type=options.POSITIVE, default=2.5, help="Times faster than real time."
)
@options.profile_option
@options.cache_option
@json_option
def workers(
    time_scale: float, profile: str, cache_tokens: int, as_json: bool, **traffic_flags: Any
) -> None:
    """One worker against two, on simulated pods.

    In the last run a worker gets SIGKILL, and then a new service replaces the old. The client
    retries nothing. The default rate is four times the workload's own. Exits 1 if a target is
    missed.
    """
    require_linux()
    plan = busy_plan(traffic_flags, profile, cache_tokens, time_scale)
    traffic = plan.traffic
    with progress_bar() as progress:
        bar = progress.add_task("Playing", total=len(ARRANGEMENTS) * len(traffic.requests))
        trials = {
            name: run_trial(arrangement, plan, lambda _: progress.advance(bar))
            for name, arrangement in ARRANGEMENTS.items()
        }
    verdicts = {name: holds(name, trials) for name in trials if name != "one"}
    if as_json:
        heading = {"workload": traffic.name, "simulated": True, "pods": len(traffic.pods)}
        figures = {"requests": len(traffic.requests), "trials": trials, "holds": verdicts}
        click.echo(msgspec.json.encode(heading | figures))
    else:
        title = f"{traffic.name}: {len(traffic.requests):,} requests"
        table = _table(f"{title}, {len(traffic.pods)} simulated pods", trials, verdicts)
        Console(highlight=False).print(table)
    if not all(verdicts.values()):
        raise SystemExit(1)


def holds(name: str, trials: dict[str, Trial]) -> bool:
    """No request failed, and the hit rate is within a point of one worker's."""
    trial, one = trials[name], trials["one"].measured
    lost = (one.hit_rate or 0.0) - (trial.measured.hit_rate or 0.0)
    was_under_load = trial.disturbed_s is not None or not ARRANGEMENTS[name].disturbed
    return was_under_load and lost <= _MAX_POINTS_LOST and not trial.measured.errors


def _table(title: str, trials: dict[str, Trial], verdicts: dict[str, bool]) -> Table:
    if (disturbed_s := trials["two_disturbed"].disturbed_s) is None:
        caption = "The traffic ended before the old service did: raise --duration."
    else:
        caption = f"From the kill to the old service's exit: {disturbed_s:.0f} s, all under load."
    table = Table("Workers", title=title, caption=caption)
    for column in ("Hit rate", "TTFT P90", "Errors", "Target"):
        table.add_column(column, justify="right")
    for name, trial in trials.items():
        table.add_row(
            ARRANGEMENTS[name].title,
            f"{trial.measured.hit_rate or 0:.1%}",
            f"{trial.measured.ttft_p90_s:.2f} s",
            f"{trial.measured.errors:,}",
            {True: "met", False: "missed", None: ""}[verdicts.get(name)],
        )
    return table
