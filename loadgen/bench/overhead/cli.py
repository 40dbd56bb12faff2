"""`picker-loadgen bench overhead`."""

from pathlib import Path

import click
import msgspec
from rich.console import Console

from loadgen import options
from loadgen.bench.overhead.fleet import PUBLISHED_REQUESTS_PER_S, FleetLoad
from loadgen.bench.overhead.rounds import Plan
from loadgen.bench.overhead.routers import BASELINE, BUILT_IN, PROXIES
from loadgen.bench.overhead.runs import PARTS, WORKERS, Run, measure_run, median_run
from loadgen.bench.overhead.table import tables, warnings
from loadgen.bench.overhead.targets import targets
from loadgen.peers import (
    LLM_D,
    PEER_PROGRAMS,
    SETUPS,
    Router,
    choose_routers,
    isolate,
    peer_options,
)
from loadgen.stack import require_linux
from picker.cli import json_option
from picker.envoy import find_envoy
from picker.errors import InputError
from picker.sockets import raise_open_file_limit

_PEERS_BY_DEFAULT = [LLM_D, *PROXIES]


@click.command()
@click.option(
    "--shapes",
    metavar="A,B",
    default=",".join(PARTS),
    help="`fleet` is `stream` at a steady rate on many pods. "
    "`workers` is `short` at the highest rate that one worker reaches, and two.",
)
@click.option(
    "--routers",
    metavar="A,B",
    default="",
    help=f"From {', '.join([*BUILT_IN, *PEER_PROGRAMS])}.  "
    "[default: ours, envoy, and each program found]",
)
@peer_options
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout of the picker, to compare with this one on grpcio.",
)
@click.option(
    "--streams", type=click.IntRange(1, 1000), default=64, help="Open at once in `stream`."
)
@click.option("--fleet-pods", type=options.POD_COUNT, default=100, help="Pods in `fleet`.")
@click.option(
    "--fleet-rate",
    type=options.Finite(0.1, 500),
    default=PUBLISHED_REQUESTS_PER_S,
    help="Requests a second in `fleet`, before the slowdown. Ten times as many streams are open.",
)
@click.option(
    "--slowdown",
    type=options.Finite(1, 100),
    default=20,
    help="How many times further apart requests and chunks are in `fleet`.",
)
@click.option(
    "--replicas", type=click.IntRange(1, 8), default=2, help="Behind the gateway in `fleet`."
)
@click.option(
    "--scale",
    type=click.FloatRange(0.001, 100),
    default=1.0,
    help="Multiplies the unstreamed requests, the rounds of streams, and the time measured.",
)
@click.option("--runs", type=click.IntRange(1, 99), default=1, help="Repeats, and gives medians.")
@options.tokenizer_option
@json_option
def overhead(
    shapes: str,
    routers: str,
    baseline: Path | None,
    streams: int,
    fleet_pods: int,
    fleet_rate: float,
    slowdown: float,
    replicas: int,
    scale: float,
    runs: int,
    tokenizer: str | None,
    as_json: bool,
    **programs: Path | None,
) -> None:
    """CPU per request, added latency and memory: the picker and other routers, in one run.

    All routers are up at once, each on four simulated pods of its own, and take turns at the same
    requests. `short` has 8,000 shared and 50 new tokens, and `long` 95,000 and 5,000. `stream` is
    `long` with an answer of 1,000 chunks. A router that fails a request is in no target.
    """
    require_linux()
    raise_open_file_limit()  # The children inherit it.
    parts = _chosen_parts(shapes)
    chosen, missing = _chosen_routers(routers.replace(",", " ").split(), programs)
    if baseline:
        if not (baseline / "picker" / "__main__.py").is_file():
            raise InputError(f"--baseline: {baseline} is not a checkout of the picker")
        chosen.append(Router(BASELINE, baseline))
    if any(router.name in SETUPS for router in chosen):
        isolate()  # all routers then run in there, on equal terms
    if WORKERS in parts or any(router.name not in PROXIES for router in chosen):
        find_envoy()  # say that it is missing before starting anything
    for name in missing:
        click.echo(f"{name} is not measured: give --{PEER_PROGRAMS[name]} PATH", err=True)

    plan = Plan(chosen, streams, scale, tokenizer, lambda news: click.echo(news, err=True))
    load = FleetLoad(fleet_pods, replicas, fleet_rate, slowdown)
    each_run = []
    try:
        for number in range(runs):
            plan.say(f"run {number + 1} of {runs}")
            each_run.append(measure_run(parts, load, plan))
    finally:
        if each_run:  # A run that fails, or Ctrl-C, does not lose those before it.
            _show(each_run, streams, missing, as_json=as_json)


def _show(each_run: list[Run], streams: int, missing: list[str], *, as_json: bool) -> None:
    runs = len(each_run)
    report, judged = median_run(each_run), targets(each_run)
    if as_json:
        heading = {"simulated": True, "streams": streams, "not_measured": missing, "runs": runs}
        body = msgspec.structs.asdict(report) | {"targets": judged, "each_run": each_run}
        click.echo(msgspec.json.encode(heading | body))
    else:
        console = Console(highlight=False)
        for table in tables(report, judged, streams):
            console.print(table, "")
        console.print("Pods are simulated. CPU is per request, and memory is the peak.")
        if runs > 1:
            console.print(f"Each figure is the median of {runs} runs, and errors are added up.")
    for warning in warnings(report):
        click.echo(warning, err=True)


def _chosen_parts(given: str) -> list[str]:
    parts = list(dict.fromkeys(given.replace(",", " ").split()))
    for part in parts or [given]:
        if part not in PARTS:
            raise InputError(f"unknown shape {part!r}; choose from {', '.join(PARTS)}")
    return parts


def _chosen_routers(
    names: list[str], programs: dict[str, Path | None]
) -> tuple[list[Router], list[str]]:
    """Also the peers that would have run by default, had their programs been found."""
    given = {program.replace("_", "-"): path for program, path in programs.items()}
    if names:
        return choose_routers(names, given, BUILT_IN), []
    found = {router.name: router for router in choose_routers([], given, BUILT_IN, BUILT_IN)}
    routers = [found[name] for name in [*BUILT_IN, *_PEERS_BY_DEFAULT] if name in found]
    return routers, [name for name in _PEERS_BY_DEFAULT if name not in found]
