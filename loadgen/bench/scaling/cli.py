"""`picker-loadgen bench scaling`."""

import gc

import click
import msgspec

from loadgen import options
from loadgen.client import EVEN_FLEETS
from picker.analysis.calculators import DEFAULT_PROFILE, PROFILES
from picker.cli import json_option

_HELD_SHARE = 0.99
_EXCESS = 0.15


@click.command()
@click.option("--workload", type=click.Choice(EVEN_FLEETS), default="zipf", help="Traffic.")
@click.option("--peak-rate", type=options.POSITIVE, default=9.0, help="Requests a second.")
@click.option("--hours", type=click.FloatRange(0.5, 168), default=24.0, help="The day's length.")
@click.option("--profile", type=click.Choice(list(PROFILES)), default=DEFAULT_PROFILE, help="Pods.")
@click.option("--pods", type=options.POD_COUNT, default=4, help="Pods, 20 minutes before the day.")
@click.option(
    "--hindsight-every",
    type=options.COUNT,
    default=6,
    help="Size one ten-minute window in so many.",
)
@click.option("--seed", type=int, default=0, help="Seeds the traffic.")
@json_option
def scaling(
    workload: str,
    peak_rate: float,
    hours: float,
    profile: str,
    pods: int,
    hindsight_every: int,
    seed: int,
    as_json: bool,
) -> int:
    """Autoscale simulated pods by picker_desired_replicas, through a day with a threefold swing.

    Exits 1 if under 99% of minutes hold the targets, or on over 15% more than hindsight needs.
    """
    from loadgen.bench.scaling.day import WINDOW_MINUTES, make_day, measure
    from picker.analysis.sim import Setup

    day = make_day(workload, peak_rate, hours, Setup(profile=PROFILES[profile], seed=seed))
    gc.freeze()  # Or the collector walks the whole day's requests, again and again.
    found = measure(day, pods, min(hindsight_every, len(day.minutes) // WINDOW_MINUTES))
    if as_json:
        click.echo(msgspec.json.encode(found))
    else:
        click.echo(
            f"Simulated pods, `{workload}`, {found.requests:,} requests in {hours:g} hours\n"
            f"Held the targets in {found.held_share:.2%} of minutes "
            f"({len(found.missed_minutes)} of {found.minutes:,} missed)\n"
            f"{found.replica_hours:.1f} replica-hours, on {found.fewest_pods} to "
            f"{found.most_pods} pods, of which {found.pods_started} were started\n"
            f"{found.excess:+.1%} against hindsight: {found.window_replica_hours:.1f} "
            f"replica-hours for {found.hindsight_replica_hours:.1f}, in {found.windows} windows"
        )
    return int(found.held_share < _HELD_SHARE or found.excess > _EXCESS)
