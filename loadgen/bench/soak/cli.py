"""`picker-loadgen bench soak`."""

from functools import partial

import click
import msgspec
import uvloop
from rich.console import Console
from rich.table import Table

from loadgen import options
from loadgen.bench.soak.memory import MAX_MIB_PER_HOUR
from loadgen.bench.soak.run import SoakResult, run_soak
from loadgen.stack import require_linux, scratch_folder
from picker.cli import json_option, progress_bar
from picker.envoy import find_envoy


@click.command()
@click.option("--minutes", type=options.POSITIVE, default=45.0, help="Length of the run.")
@click.option("--rate", type=click.IntRange(1, 1000), default=20, help="Requests per second.")
@click.option(
    "--churn-seconds", type=options.POSITIVE, default=5.0, help="Replace a pod this often."
)
@json_option
def soak(minutes: float, rate: int, churn_seconds: float, as_json: bool) -> None:
    """Watch the memory of pickers and Envoys while simulated pods come and go.

    Exits 1 if a request fails, or a process gains over 1 MiB an hour in the last half.
    """
    if churn_seconds < 1:
        raise click.BadParameter("at least 1", param_hint="--churn-seconds")
    require_linux()
    find_envoy()  # say that it is missing before starting anything
    with scratch_folder() as folder, progress_bar() as progress:
        advance = partial(progress.advance, progress.add_task("Soaking", total=1))
        result = uvloop.run(run_soak(folder, 60 * minutes, rate, churn_seconds, advance))
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        _show(result)
    click.get_current_context().exit(0 if result.ok else 1)


def _show(result: SoakResult) -> None:
    table = Table(
        title=f"{result.requests:,} requests, {result.pods_replaced:,} simulated pods replaced",
        caption="Heap memory, and its slope over the last half. "
        f"Hit rate {result.hit_rate:.1%}; {result.failed:,} failed.",
    )
    table.add_column("Process")
    for title in ("Start, MiB", "Half time", "End", "MiB an hour", "Bytes a request", ""):
        table.add_column(title, justify="right")
    for each in (*result.pickers, *result.supervisors, *result.envoys):
        levels = each.heap_mib
        shown = (f"{mib:.1f}" for mib in (levels[0], levels[len(levels) // 2 - 1], levels[-1]))
        slopes = f"{each.mib_per_hour:+.2f}", f"{each.bytes_per_request:+,.0f}"
        table.add_row(each.process, *shown, *slopes, "flat" if each.flat else "RISES")
    console = Console(highlight=False)
    console.print(table)
    claim = f"No failure, and no process gains over {MAX_MIB_PER_HOUR:g} MiB an hour"
    console.print(f"{claim}: {'holds' if result.ok else 'FAILS'}")
