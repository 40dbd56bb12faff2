"""`picker-loadgen bench routing`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console

from loadgen import options
from loadgen.bench.routing.rounds import Trial, compare
from loadgen.bench.routing.table import (
    goodput_table,
    load_of,
    measured_table,
    predicted_table,
    run_line,
    turns_table,
    warnings,
)
from loadgen.bench.routing.trial import Measurement, Plan, run_once
from loadgen.client import EVEN_FLEETS, choose_traffic, concurrency_option, traffic_options
from loadgen.peers import (
    LLM_D,
    PEER_PROGRAMS,
    PLAIN_COST,
    SETUPS,
    Router,
    choose_routers,
    isolate,
    peer_options,
)
from picker.analysis.sim import DEFAULT_TPOT_SLO_S
from picker.analysis.traces import Workload
from picker.cli import json_option, progress_bar
from picker.envoy import find_envoy
from picker.errors import InputError

_ADMISSION_WAIT_S = 300.0


@click.command()
@traffic_options(EVEN_FLEETS)
@concurrency_option
@click.option(
    "--routers",
    metavar="A,B",
    default="",
    help=f"Our policies, {PLAIN_COST}, or {', '.join(PEER_PROGRAMS)}.  "
    "[default: cost, round-robin and every peer that is found]",
)
@peer_options
@click.option(
    "--time-scale", type=options.POSITIVE, default=2.0, help="Times faster than real time."
)
@click.option("--runs", type=click.IntRange(1, 100), default=1, help="For each router, in turn.")
@click.option("--goodput", is_flag=True, help="Make each run a search for the top rate on target.")
@click.option(
    "--ttft-slo",
    type=options.POSITIVE,
    help="Target P90 seconds to first token.  [default: the traffic's]",
)
@click.option(
    "--tpot-slo",
    type=options.POSITIVE,
    default=DEFAULT_TPOT_SLO_S,
    help="Target P90 seconds per output token.",
)
@click.option(
    "--admission-wait",
    type=options.Finite(min=0),
    default=_ADMISSION_WAIT_S,
    help="As for `picker serve`, before scaling. For `cost`.",
)
@options.profile_option
@options.cache_option
@options.block_option
@json_option
def routing(
    routers: str,
    sglang_router: Path | None,
    smg: Path | None,
    vllm_router: Path | None,
    llm_d: Path | None,
    time_scale: float,
    runs: int,
    goodput: bool,
    ttft_slo: float | None,
    tpot_slo: float,
    admission_wait: float,
    profile: str,
    cache_tokens: int,
    block_size: int,
    as_json: bool,
    **traffic_flags: Any,
) -> int:
    """The picker and other routers in turn, on the same simulated pods and requests.

    `cost` gets the latency targets and the admission wait, and `cost-plain` gets neither. A run has
    not kept up if the cores were over 85% busy, or the client or the pods were late. Such a run
    measures the machine.

    Exits 1 if a peer is left out because it does not send a prefix back to its pod.
    """
    if goodput and traffic_flags["concurrency"]:
        raise InputError("--goodput searches for a rate, which --concurrency leaves to the answers")
    chosen = choose_routers(
        routers.replace(",", " ").split(),
        {"sglang-router": sglang_router, "smg": smg, "vllm-router": vllm_router, LLM_D: llm_d},
    )
    if any(router.name in SETUPS for router in chosen):
        isolate()  # all routers then run in there, on equal terms
    traffic = choose_traffic(**traffic_flags)
    traffic = replace(traffic, ttft_slo_s=ttft_slo or traffic.ttft_slo_s)
    if len(traffic.pods) < 2:
        raise InputError("routers can only differ on two pods or more")
    if cache_tokens < (least := max(block_size, traffic.block_size)):
        raise InputError(f"--cache-tokens must be at least {least}")
    if any(router.program is None or router.name in SETUPS for router in chosen):
        find_envoy()  # say that it is missing before starting anything

    seed = traffic_flags["seed"]
    plan = Plan(
        traffic, profile, cache_tokens, time_scale, seed, block_size, tpot_slo, admission_wait
    )
    at_rate = partial(_at_rate, traffic, traffic_flags) if goodput else None
    trials = compare(chosen, plan, runs, at_rate, _with_progress)
    if as_json:
        click.echo(msgspec.json.encode(_heading(plan) | {"runs": runs, "routers": trials}))
    else:
        _print(plan, trials, goodput=goodput)
    for warning in warnings(trials):
        click.echo(warning, err=True)
    return 0 if all(trial.measured for trial in trials.values()) else 1


def _at_rate(traffic: Workload, traffic_flags: dict[str, Any], rate_rps: float) -> Workload:
    if traffic_flags["trace"]:
        return traffic.at_rate(rate_rps)
    flags: dict[str, Any] = traffic_flags | {"rate": rate_rps}
    return replace(choose_traffic(**flags), ttft_slo_s=traffic.ttft_slo_s)


def _with_progress(router: Router, plan: Plan) -> Measurement:
    traffic = plan.traffic
    span_s = traffic.duration_s / plan.time_scale
    click.echo(f"{router.name}: {load_of(plan)} for {span_s:.0f} s", err=True)
    with progress_bar() as progress:
        total = None if traffic.closed_loop else len(traffic.requests)
        bar = progress.add_task(router.name, total=total)
        measured = run_once(router, plan, lambda _: progress.advance(bar))
    click.echo(run_line(measured), err=True)
    return measured


def _print(plan: Plan, trials: dict[str, Trial], *, goodput: bool) -> None:
    console = Console(highlight=False)
    console.print(measured_table(plan, trials))
    if goodput:
        console.print("Each router's row above is from its runs nearest to its goodput.\n")
    console.print(goodput_table(trials) if goodput else predicted_table(trials))
    if plan.traffic.closed_loop:
        console.print(turns_table(trials))
    console.print("The pods are simulated: these figures compare routers, and measure no GPU.")
    if plan.time_scale != 1:
        console.print(f"The time scale counts each router's own delay {plan.time_scale:g} times.")


def _heading(plan: Plan) -> dict[str, object]:
    loop = plan.traffic.closed_loop
    return {
        "workload": plan.traffic.name,
        "simulated": True,
        "pods": len(plan.traffic.pods),
        "profile": plan.profile,
        "requests": len(plan.traffic.requests),
        "concurrency": loop.clients if loop else None,
        "block_size": plan.block_size,
        "time_scale": plan.time_scale,
        "ttft_slo_s": plan.traffic.ttft_slo_s,
        "tpot_slo_s": plan.tpot_slo_s,
        "admission_wait_s": plan.admission_wait_s,
        "give_up_s": plan.give_up_s,
    }
