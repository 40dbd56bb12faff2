"""Tables and progress for `simulate` and `sweep`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from picker.analysis.sim.scenario import Scenario
from picker.analysis.sim.simulation import Progress
from picker.cli.output import progress_bar

NOTHING_FITS = "no request fits in a pod's cache: raise --cache-tokens"
FIGURE_HEADINGS = (
    "hits",
    "first token, s\nP50 / P90 / P99",
    "ms/token\nP90",
    "whole, s\nP50 / P90",
)


@contextmanager
def simulation_progress(steps: int) -> Iterator[tuple[Progress, Callable[[str], None]]]:
    """Yields one function that counts simulated requests, and one that starts the next step."""
    with progress_bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[requests]:,} requests simulated"),
        TimeElapsedColumn(),
    ) as bar:
        task = bar.add_task("", total=steps, completed=-1, requests=0)

        def count(requests: int) -> None:
            bar.update(task, requests=bar.tasks[task].fields["requests"] + requests)

        yield count, lambda name: bar.update(task, description=name, advance=1)


def setting(scenario: Scenario, *, with_pods: bool = True) -> str:
    workload = scenario.workload
    rate = f" at {scenario.rate_rps:.3g} a second" if scenario.rate_rps else ""
    pods = f"{len(workload.pods)} pods" if with_pods else "pods"
    return (
        f"{workload.name}, {len(workload.requests):,} requests{rate}, "
        f"{pods} of {scenario.profile.cache_tokens:,} tokens"
    )


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    # A narrow terminal should wrap a line, and never cut a figure short.
    Console(highlight=False, markup=False, width=400).print(table)


def print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        click.echo(f"Note: {note}.")


def goodput_cell(rate_rps: float | None, *, bounded: bool | None) -> str:
    return three_digits(rate_rps) if bounded else f">{three_digits(rate_rps)}"


def figure_cells(summary: Mapping[str, Any]) -> list[str]:
    tpot_s = summary["tpot_p90_s"]
    return [
        percent(summary["hit_rate"]),
        " / ".join(three_digits(summary[f"ttft_p{rank}_s"]) for rank in (50, 90, 99)),
        three_digits(None if tpot_s is None else tpot_s * 1000),
        " / ".join(three_digits(summary[f"e2e_p{rank}_s"]) for rank in (50, 90)),
    ]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def three_digits(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
