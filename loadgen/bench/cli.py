"""`picker-loadgen bench`."""

import click
import msgspec
from rich.console import Console
from rich.table import Table

from loadgen._options import tokenizer_option
from loadgen.bench._chaos import chaos
from loadgen.bench._index import index
from loadgen.bench._overhead import overhead
from loadgen.bench._priorities_cli import priorities
from loadgen.bench._replicas import replicas
from loadgen.bench._report_cli import forecast, report
from loadgen.bench._routing import routing
from loadgen.bench._soak import soak
from loadgen.bench._throttle import throttle
from picker.cli._output import json_option, progress_bar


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
    from loadgen.bench._cpu import measure_cpu, steps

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


@click.group(
    commands=[
        cpu,
        overhead,
        index,
        routing,
        priorities,
        replicas,
        report,
        forecast,
        chaos,
        throttle,
        soak,
    ],
    invoke_without_command=True,
    params=cpu.params,
)
@click.pass_context
def bench(context: click.Context, /, **options: object) -> None:
    """Benchmarks. With no command, runs `cpu`."""
    if context.invoked_subcommand is None:
        context.invoke(cpu, **options)
