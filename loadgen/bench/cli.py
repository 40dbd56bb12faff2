"""`picker-loadgen bench`."""

import click

from loadgen.bench.chaos import chaos
from loadgen.bench.cpu import cpu
from loadgen.bench.forecast import forecast
from loadgen.bench.growth import growth
from loadgen.bench.index import index
from loadgen.bench.overhead import overhead
from loadgen.bench.priorities import priorities
from loadgen.bench.replicas import replicas
from loadgen.bench.report import report
from loadgen.bench.routing import routing
from loadgen.bench.scaling import scaling
from loadgen.bench.soak import soak
from loadgen.bench.throttle import throttle
from loadgen.bench.workers import workers


@click.group(
    commands=[
        cpu,
        overhead,
        index,
        growth,
        routing,
        priorities,
        replicas,
        workers,
        report,
        forecast,
        scaling,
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
