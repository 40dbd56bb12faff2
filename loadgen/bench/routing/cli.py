"""`picker-loadgen bench routing`."""

from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console

from loadgen import options
from loadgen.bench.routing.table import measured_table, predicted_table, warnings
from loadgen.bench.routing.trial import Plan, Trial, run_trial
from loadgen.client import EVEN_FLEETS, choose_traffic, traffic_options
from loadgen.peers import (
    LLM_D,
    PEER_PROGRAMS,
    SETUPS,
    Router,
    choose_routers,
    isolate,
    peer_options,
)
from picker.cli import json_option, progress_bar
from picker.envoy import find_envoy
from picker.errors import InputError


@click.command()
@traffic_options(EVEN_FLEETS)
@click.option(
    "--routers",
    metavar="A,B",
    default="",
    help=f"Our policies, or {', '.join(PEER_PROGRAMS)}.  "
    "[default: cost, round-robin and every peer that is found]",
)
@peer_options
@click.option(
    "--time-scale", type=options.POSITIVE, default=2.0, help="Times faster than real time."
)
@options.profile_option
@options.cache_option
@json_option
def routing(
    routers: str,
    sglang_router: Path | None,
    smg: Path | None,
    vllm_router: Path | None,
    llm_d: Path | None,
    time_scale: float,
    profile: str,
    cache_tokens: int,
    as_json: bool,
    **traffic_flags: Any,
) -> int:
    """The picker and other routers in turn, on the same simulated pods and requests.

    Exits 1 if a peer is left out because it does not send a prefix back to its pod.
    """
    chosen = choose_routers(
        routers.replace(",", " ").split(),
        {"sglang-router": sglang_router, "smg": smg, "vllm-router": vllm_router, LLM_D: llm_d},
    )
    if any(router.name in SETUPS for router in chosen):
        isolate()  # all routers then run in there, on equal terms
    traffic = choose_traffic(**traffic_flags)
    if len(traffic.pods) < 2:
        raise InputError("routers can only differ on two pods or more")
    if cache_tokens < traffic.block_size:
        raise InputError(f"--cache-tokens must be at least {traffic.block_size}")
    if any(router.program is None or router.name in SETUPS for router in chosen):
        find_envoy()  # say that it is missing before starting anything

    plan = Plan(traffic, profile, cache_tokens, time_scale, traffic_flags["seed"])
    trials = {router.name: _with_progress(router, plan) for router in chosen}
    if as_json:
        click.echo(msgspec.json.encode(_heading(plan) | {"routers": trials}))
    else:
        console = Console(highlight=False)
        console.print(measured_table(plan, trials), predicted_table(trials))
        console.print("Pod speeds are estimates, not GPU measurements.")
        if time_scale != 1:
            console.print(f"The time scale counts each router's own delay {time_scale:g} times.")
    for warning in warnings(trials):
        click.echo(warning, err=True)
    return 0 if all(trial.measured for trial in trials.values()) else 1


def _with_progress(router: Router, plan: Plan) -> Trial:
    requests = plan.traffic.requests
    span_s = requests[-1].arrival_s / plan.time_scale
    click.echo(
        f"{router.name}: affinity, then {len(requests):,} requests in {span_s:.0f} s", err=True
    )
    with progress_bar() as progress:
        bar = progress.add_task(router.name, total=len(requests))
        return run_trial(router, plan, lambda _: progress.advance(bar))


def _heading(plan: Plan) -> dict[str, object]:
    return {
        "workload": plan.traffic.name,
        "simulated": True,
        "pods": len(plan.traffic.pods),
        "profile": plan.profile,
        "requests": len(plan.traffic.requests),
        "time_scale": plan.time_scale,
        "ttft_slo_s": plan.traffic.ttft_slo_s,
        "give_up_s": plan.give_up_s,
    }
