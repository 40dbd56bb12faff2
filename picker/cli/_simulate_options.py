"""The flags that describe a simulated fleet and its traffic, for `simulate` and `sweep`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from picker.sim._profiles import DEFAULT_PROFILE, PROFILES
from picker.sim._search import MAX_PODS
from picker.sim._workloads import WORKLOADS

_Command = TypeVar("_Command", bound=Callable[..., Any])


class Number(click.FloatRange):
    """A range that also refuses NaN, which passes every comparison."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("nan is not a number.", param, ctx)
        return number


POSITIVE = Number(1e-6, 1e9)
COUNT = click.IntRange(1, 1 << 40)

_SCENARIO_OPTIONS = (
    click.option("--workload", metavar="NAME", help=f"One of {', '.join(WORKLOADS)}."),
    click.option(
        "--trace",
        type=click.Path(exists=True, path_type=Path),
        help="A decision log, a Mooncake trace, or OpenAI requests as JSON Lines.",
    ),
    click.option("--pods", type=click.IntRange(1, MAX_PODS), help="[default: the traffic's own]"),
    click.option("--rate", "rate_rps", type=POSITIVE, help="Requests a second."),
    click.option("--duration", "duration_s", type=POSITIVE, help="Seconds of traffic."),
    click.option(
        "--warm-up",
        "warm_up_share",
        type=Number(0, 0.9),
        help="Share of the run that is not scored. [default: 0.2 of a workload, none of a trace]",
    ),
    click.option(
        "--profile",
        metavar="NAME_OR_PATH",
        help=f"Pod constants: {', '.join(PROFILES)}, a YAML file, or a log folder to fit them to. "
        f"[default: fitted if the trace is a log, else {DEFAULT_PROFILE}]",
    ),
    click.option("--cache-tokens", type=COUNT, help="Each pod's KV cache."),
    click.option("--block-size", type=COUNT, help="Tokens in a cache block."),
    click.option("--tokenizer", metavar="NAME_OR_DIR", help="Counts a request file's tokens."),
    click.option("--unstreamed", is_flag=True, help="Hide first tokens from the router."),
    click.option("--seed", type=int, default=0, show_default=True),
)


def scenario_options(command: _Command) -> _Command:
    """Their values are the fields of a `Description`."""
    for option in reversed(_SCENARIO_OPTIONS):
        command = option(command)
    return command


@contextmanager
def progress_bar(steps: int) -> Iterator[tuple[Callable[[int], None], Callable[[str], None]]]:
    """Yields one function that counts simulated requests, and one that starts the next step."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[requests]:,} requests simulated"),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=steps, completed=-1, requests=0)

        def count(requests: int) -> None:
            bar.update(task, requests=bar.tasks[task].fields["requests"] + requests)

        yield count, lambda name: bar.update(task, description=name, advance=1)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def seconds(*values: float | None, scale: int = 1) -> str:
    return " / ".join("-" if value is None else _three_digits(value * scale) for value in values)


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
