"""`picker-loadgen bench overhead`."""

from pathlib import Path

import click
import msgspec
from rich.console import Console

from loadgen import options
from loadgen.bench.overhead.fleet import measure_fleet
from loadgen.bench.overhead.rounds import SHAPES, Plan, measure_shape
from loadgen.bench.overhead.routers import BASELINE, OURS, PROXIES
from loadgen.bench.overhead.table import fleet_table, shape_table, targets_table, warnings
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

_FLEET = "fleet"
_PARTS = [*SHAPES, _FLEET]
_PEERS_BY_DEFAULT = [LLM_D, *PROXIES]


@click.command()
@click.option(
    "--shapes", metavar="A,B", default=",".join(_PARTS), help="`fleet` is `stream` on many pods."
)
@click.option(
    "--routers",
    metavar="A,B",
    default="",
    help=f"From {', '.join([*OURS, *PEER_PROGRAMS])}.  [default: ours, and each program found]",
)
@peer_options
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout of the picker, to compare with this one on grpcio.",
)
@click.option("--streams", type=click.IntRange(1, 1000), default=64, help="Open at once.")
@click.option("--fleet-pods", type=options.POD_COUNT, default=100, help="Pods in `fleet`.")
@click.option(
    "--replicas", type=click.IntRange(1, 8), default=2, help="Behind the gateway in `fleet`."
)
@click.option(
    "--scale",
    type=click.FloatRange(0.001, 100),
    default=1.0,
    help="Multiplies the unstreamed requests, and the rounds of streams.",
)
@options.tokenizer_option
@json_option
def overhead(
    shapes: str,
    routers: str,
    baseline: Path | None,
    streams: int,
    fleet_pods: int,
    replicas: int,
    scale: float,
    tokenizer: str | None,
    as_json: bool,
    **programs: Path | None,
) -> None:
    """CPU per request, added latency and memory: the picker and other routers, in one run."""
    require_linux()
    parts = _chosen_parts(shapes)
    chosen, missing = _chosen_routers(routers.replace(",", " ").split(), programs)
    if baseline:
        if not (baseline / "picker" / "__main__.py").is_file():
            raise InputError(f"--baseline: {baseline} is not a checkout of the picker")
        chosen.append(Router(BASELINE, baseline))
    if any(router.name in SETUPS for router in chosen):
        isolate()  # all routers then run in there, on equal terms
    if any(router.name not in PROXIES for router in chosen):
        find_envoy()  # say that it is missing before starting anything
    for name in missing:
        click.echo(f"{name} is not measured: give --{PEER_PROGRAMS[name]} PATH", err=True)

    plan = Plan(chosen, streams, scale, tokenizer, lambda news: click.echo(news, err=True))
    reports = {name: measure_shape(name, plan) for name in parts if name in SHAPES}
    fleet = measure_fleet(fleet_pods, replicas, plan) if _FLEET in parts else None
    judged = targets(reports, fleet)
    if as_json:
        heading = {"simulated": True, "streams": streams, "not_measured": missing}
        body = {"shapes": reports, "fleet": fleet, "targets": judged}
        click.echo(msgspec.json.encode(heading | body))
    else:
        tables = [shape_table(name, report, streams) for name, report in reports.items()]
        tables += [fleet_table(fleet)] if fleet else []
        tables += [targets_table(judged)] if judged else []
        console = Console(highlight=False)
        for table in tables:
            console.print(table, "")
        console.print("Pods are simulated. CPU is per request, and memory is the peak.")
    for warning in warnings(reports, fleet):
        click.echo(warning, err=True)


def _chosen_parts(given: str) -> list[str]:
    parts = list(dict.fromkeys(given.replace(",", " ").split()))
    for part in parts or [given]:
        if part not in _PARTS:
            raise InputError(f"unknown shape {part!r}; choose from {', '.join(_PARTS)}")
    return parts


def _chosen_routers(
    names: list[str], programs: dict[str, Path | None]
) -> tuple[list[Router], list[str]]:
    """Also the peers that would have run by default, had their programs been found."""
    given = {program.replace("_", "-"): path for program, path in programs.items()}
    if names:
        return choose_routers(names, given, OURS), []
    found = {router.name: router for router in choose_routers([], given, OURS, OURS)}
    routers = [found[name] for name in [*OURS, *_PEERS_BY_DEFAULT] if name in found]
    return routers, [name for name in _PEERS_BY_DEFAULT if name not in found]
