"""`picker-loadgen bench cpu`."""

import click
import msgspec
from rich.console import Console
from rich.table import Table

from loadgen.options import tokenizer_option
from picker.cli import json_option, progress_bar


@click.command()
@click.option(
    "--scale",
    type=click.FloatRange(0.001, 100),
    default=1.0,
    help="Multiplies the number of requests.",
)
@tokenizer_option
@json_option
def cpu(scale: float, tokenizer: str | None, as_json: bool) -> None:
    """The picker's CPU per request, beside a bare grpc.aio echo behind the same Envoy."""
    from loadgen.bench.cpu.measure import measure_cpu, steps

    with progress_bar() as progress:
        task = progress.add_task("Measuring", total=steps())
        result = measure_cpu(scale, tokenizer, lambda: progress.advance(task))
    if as_json:
        click.echo(msgspec.json.encode(result))
        return
    table = Table(
        title="CPU per request, in front of simulated pods",
        caption=f"Token source: {', '.join(result.token_sources)}. Events, scrapes and log are on.",
    )
    for name in (
        "Shared + new tokens",
        "Requests",
        "Picker, ms",
        "Bare echo, ms",
        "Ratio",
        "Gauges",
    ):
        table.add_column(name, justify="right")
    for row in result.shapes:
        figures = (f"{each:.2f}" for each in (row.picker_cpu_ms, row.echo_cpu_ms, row.ratio))
        shape = f"{row.shared_tokens:,} + {row.new_tokens:,}"
        gauges = f"{row.gauges_cpu_ms / row.picker_cpu_ms:.1%}"
        table.add_row(shape, str(row.requests), *figures, gauges)
    Console().print(table)
