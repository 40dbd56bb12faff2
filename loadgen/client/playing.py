"""What `run` and `demo` share: choosing the traffic, and playing it with a progress bar."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
import uvloop
from rich.progress import MofNCompleteColumn, Progress

from loadgen import options
from loadgen.client.sender import ClientSettings, play_workload
from loadgen.client.summary import Summary, delivered, summarise
from picker.analysis.sim import RATE_OR_CONCURRENCY
from picker.analysis.traces import (
    MAX_CLIENTS,
    SAMPLE_S,
    WARM_UP_SHARE,
    WORKLOADS,
    ClosedLoop,
    ReadOptions,
    Workload,
    generate,
    in_closed_loop,
    read_trace,
)
from picker.cli import progress_bar
from picker.errors import InputError

DEFAULT_WORKLOAD = "agents"
DEFAULT_DURATION_S = 120.0
# The workloads whose pods are all alike, and all there from the start.
EVEN_FLEETS = [name for name, w in WORKLOADS.items() if not (w.scales_out or w.half_slow)]
_NOTICEABLY_LATE_S = 0.1

_Command = TypeVar("_Command", bound=Callable[..., Any])

concurrency_option = click.option(
    "--concurrency",
    type=click.IntRange(1, MAX_CLIENTS),
    help="In place of a rate: so many conversations at once, each waiting for its answer.",
)


def traffic_options(
    workloads: list[str], default: str = DEFAULT_WORKLOAD
) -> Callable[[_Command], _Command]:
    """The flags that `choose_traffic` takes. `default` is the workload that the help names."""
    flags = [
        click.option(
            "--workload",
            type=click.Choice(workloads),
            help=f"Generated traffic.  [default: {default}]",
        ),
        click.option("--trace", type=click.Path(path_type=Path), help="As for `picker simulate`."),
        click.option("--limit", type=options.COUNT, help="Play only the first N requests."),
        click.option("--rate", type=options.POSITIVE, help="Requests a second, before scaling."),
        click.option(
            "--duration",
            type=options.POSITIVE,
            help="Seconds of generated traffic, or of a closed loop.  "
            f"[default: {DEFAULT_DURATION_S:g}]",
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
    concurrency: int | None = None,
) -> Workload:
    """Tells the user, on standard error, what reading a trace had to assume."""
    if trace and workload:
        raise InputError("give either --workload or --trace")
    if trace and duration and not concurrency:
        raise InputError("--trace takes --duration only with --concurrency; cut it with --limit")
    if rate and concurrency:
        raise InputError(RATE_OR_CONCURRENCY)
    duration_s = duration or DEFAULT_DURATION_S
    if trace:
        read = read_trace(trace, ReadOptions(None, seed, rate, bool(concurrency)))
        for note in read.notes:
            click.echo(f"Note: {note}.", err=True)
        traffic = read.workload.on_pods(pods or len(read.workload.pods))
    else:
        traffic = generate(
            workload or DEFAULT_WORKLOAD,
            rate_rps=rate,
            duration_s=SAMPLE_S if concurrency else duration_s,
            pods=pods,
            seed=seed,
        )
    if limit:
        traffic = traffic.first(limit)
    if trace and rate:
        traffic = traffic.at_rate(rate)
    if concurrency:
        traffic = in_closed_loop(traffic, ClosedLoop(concurrency, duration_s, seed))
    return traffic.warmed_for(warm_up)


def play_and_summarise(url: str, traffic: Workload, client: ClientSettings, label: str) -> Summary:
    with progress_bar(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task(label, total=None if traffic.closed_loop else len(traffic.requests))
        results = uvloop.run(play_workload(url, traffic, client, lambda _: progress.advance(bar)))
    summary = summarise(results, traffic.scored_from_s)
    if traffic.closed_loop:
        return msgspec.structs.replace(summary, **delivered(results, traffic)._asdict())
    return summary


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
