"""`picker-loadgen bench report`."""

from functools import partial

import click
import msgspec

from loadgen.stack import scratch_folder
from picker.cli import json_option, progress_bar


@click.command()
@click.option(
    "--decisions",
    type=click.IntRange(100, 20_000_000),
    default=1_000_000,
    help="Length of the log, at 2 KB of temporary disk each.",
)
@json_option
def report(decisions: int, as_json: bool) -> None:
    """Time and memory of `picker report` on a long log."""
    from loadgen.bench.report.scale import time_report, write_long_log

    with scratch_folder() as folder:
        with progress_bar() as progress:
            task = progress.add_task("Writing the log", total=decisions)
            write_long_log(folder, decisions, partial(progress.advance, task))
        timing = time_report(folder)
    if as_json:
        click.echo(msgspec.json.encode(timing))
    else:
        click.echo(
            f"{timing.decisions:,} decisions, {timing.log_mib:,.0f} MiB: {timing.wall_s:.1f} s, "
            f"{timing.cpu_s:.1f} s of CPU, {timing.peak_mib:,.0f} MiB of memory at most"
        )
