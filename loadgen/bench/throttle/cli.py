"""`picker-loadgen bench throttle`."""

import click
import msgspec
from rich.console import Console
from rich.table import Table

from loadgen.bench.chaos import MAX_FIRST_BYTE_S
from loadgen.bench.throttle.measure import ThrottleResult, measure
from loadgen.stack import THROTTLED_CORES, require_linux
from picker.cli import json_option, progress_bar
from picker.envoy import find_envoy


@click.command()
@click.option("--requests", type=click.IntRange(3, 10_000), default=1500, help="For each Envoy.")
@click.option("--rate", "rate_rps", type=click.IntRange(1, 1000), default=25, help="Per second.")
@json_option
def throttle(requests: int, rate_rps: int, as_json: bool) -> None:
    """Stream through a picker that has 5% of a core.

    Exits 1 if a request fails, if requests pile up behind a gateway, or if a first byte takes over
    2 s behind the built-in Envoy.
    """
    require_linux()
    find_envoy()  # say that it is missing before starting anything
    with progress_bar() as progress:
        ours, gateway = (
            measure(requests, rate_rps, behind_gateway=each)
            for each in progress.track((False, True), description="Throttling")
        )
    keeps_up = not (ours.failed or gateway.failed or gateway.backlog_grows)
    result = ThrottleResult(
        ok=keeps_up and ours.worst_first_byte_s <= MAX_FIRST_BYTE_S,
        requests=requests,
        rate_rps=rate_rps,
        our_envoy=ours,
        gateway=gateway,
    )
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        _show(result)
    click.get_current_context().exit(0 if result.ok else 1)


def _show(result: ThrottleResult) -> None:
    table = Table(
        title=f"{result.requests:,} streams, {result.rate_rps:g} a second, at simulated pods",
        caption=f"The picker is limited to {THROTTLED_CORES:.0%} of a core.",
    )
    table.add_column("Behind")
    for title in (
        "Failed",
        "Worst first byte",
        "Worst gap",
        "Wait, first to last third",
        "Backlog",
    ):
        table.add_column(title, justify="right")
    for name, each in (("Our Envoy", result.our_envoy), ("A gateway", result.gateway)):
        table.add_row(
            name,
            f"{each.failed:,}",
            f"{each.worst_first_byte_s:.2f} s",
            f"{each.worst_gap_s:.2f} s",
            f"{each.first_third_wait_s:.2f} to {each.last_third_wait_s:.2f} s",
            "GROWS" if each.backlog_grows else "steady",
        )
    console = Console(highlight=False)
    console.print(table)
    claim = f"No failure, no wait over {MAX_FIRST_BYTE_S:g} s at our Envoy, no growth at a gateway"
    console.print(f"{claim}: {'holds' if result.ok else 'FAILS'}")
