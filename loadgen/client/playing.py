"""What `run` and `demo` share: choosing the traffic, and playing it with a progress bar."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click
import uvloop
from rich.progress import MofNCompleteColumn, Progress

from loadgen import options
from loadgen.client.sender import ClientSettings, play
from loadgen.client.summary import Summary, summarise
from picker.analysis.traces import WARM_UP_SHARE, WORKLOADS, Workload, generate, read_mooncake
from picker.cli import progress_bar
from picker.errors import InputError

DEFAULT_WORKLOAD = "agents"
DEFAULT_DURATION_S = 120.0
# The workloads whose pods are all alike, and all there from the start.
EVEN_FLEETS = [name for name, w in WORKLOADS.items() if not (w.scales_out or w.half_slow)]
_TRACE_PODS = 8
_NOTICEABLY_LATE_S = 0.1

_Command = TypeVar("_Command", bound=Callable[..., Any])


def traffic_options(workloads: list[str]) -> Callable[[_Command], _Command]:
    """The flags that `choose_traffic` takes."""
    flags = [
        click.option(
            "--workload",
            type=click.Choice(workloads),
            help=f"Generated traffic.  [default: {DEFAULT_WORKLOAD}]",
        ),
        click.option("--trace", type=click.Path(path_type=Path), help="A Mooncake trace instead."),
        click.option("--limit", type=options.COUNT, help="Play only the first N requests."),
        click.option("--rate", type=options.POSITIVE, help="Requests a second, before scaling."),
        click.option(
            "--duration",
            type=options.POSITIVE,
            help=f"Seconds of generated traffic.  [default: {DEFAULT_DURATION_S:g}]",
        ),
        click.option(
            "--warm-up",
            type=click.FloatRange(0, 1, max_open=True),
            default=WARM_UP_SHARE,
            help="Share of the run that is not scored.",
        ),
        click.option("--pods", type=options.POD_COUNT, help="Fleet size.  [default: 7 or 8]"),
        click.option("--seed", type=int, default=0, help="Seeds arrivals and text."),
    ]

    def decorate(command: _Command) -> _Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def choose_traffic(
    *,
    workload: str | None,
    trace: Path | None,
    limit: int | None,
    rate: float | None,
    duration: float | None,
    warm_up: float,
    pods: int | None,
    seed: int,
) -> Workload:
    if trace and (workload or duration):
        raise InputError("--trace goes with neither --workload nor --duration; cut it with --limit")
    if trace:
        traffic = read_mooncake(trace, pods=pods or _TRACE_PODS)
    else:
        traffic = generate(
            workload or DEFAULT_WORKLOAD,
            rate_rps=rate,
            duration_s=duration or DEFAULT_DURATION_S,
            pods=pods,
            seed=seed,
        )
    if limit:
        traffic = traffic.first(limit)
    if trace and rate:
        traffic = traffic.at_rate(rate)
    return replace(traffic, scored_from_s=warm_up * traffic.requests[-1].arrival_s)


def play_and_summarise(url: str, traffic: Workload, client: ClientSettings, label: str) -> Summary:
    with progress_bar(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task(label, total=len(traffic.requests))
        results = uvloop.run(play(url, traffic.requests, client, lambda _: progress.advance(bar)))
    return summarise(results, traffic.scored_from_s)


def timing_notes(time_scale: float, summaries: Iterable[Summary]) -> list[str]:
    """What a reader must know before trusting the latencies."""
    notes = []
    if time_scale != 1:
        notes.append(
            f"The clock ran {time_scale:g} times faster and times are scaled back, so real "
            f"overheads count {time_scale:g} times over."
        )
    late_s = max(summary.client_late_p99_s or 0 for summary in summaries)
    if late_s > _NOTICEABLY_LATE_S:
        notes.append(
            f"This machine fell behind (requests left {late_s:.2f} s late at P99), which inflates "
            "the times. Try a lower --time-scale or --rate."
        )
    return notes
