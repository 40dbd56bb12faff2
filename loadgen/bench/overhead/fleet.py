"""A large pool that all serves one long prompt: CPU when idle, and under the streaming shape."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import msgspec
import uvloop

from loadgen.bench.overhead.figures import Figures, figures
from loadgen.bench.overhead.load import SETTLE_S, Meter, Prepared, idle_meters, open_client
from loadgen.bench.overhead.pods import SteadyPods, running_steady_pods
from loadgen.bench.overhead.rounds import CHUNK_GAP_S, SHAPES, Plan, metered_turn, prepare
from loadgen.bench.overhead.routers import (
    GATEWAY,
    STANDALONE,
    Running,
    running_contestant,
    straight_to,
)
from loadgen.peers import SETUPS
from loadgen.stack import scratch_folder

_SHAPE = SHAPES["stream"]
# Beside the shared prompt, a pod has room for four streams.
_FILLER = replace(_SHAPE, new_tokens=25_000, chunks=0)
_SPARE_TOKENS = 64  # for the chat template
_IDLE_S = 6.0


class FleetReport(msgspec.Struct, frozen=True):
    pods: int
    replicas: int  # behind the gateway; their figures are added up
    routers: dict[str, Figures]
    idle_cores: dict[str, float]  # of one picker, without Envoy


def measure_fleet(count: int, replicas: int, plan: Plan) -> FleetReport:
    wanted = SteadyPods(count, CHUNK_GAP_S, _FILLER.prompt_tokens + _SPARE_TOKENS, plan.tokenizer)
    copies = {GATEWAY: replicas, STANDALONE: 1}
    idle_s = _IDLE_S * min(1, max(plan.scale, 1 / 3))
    plan.say(f"{count} pods: starting")
    with (
        scratch_folder() as folder,
        running_steady_pods(wanted, folder) as pods,
    ):
        with ExitStack() as started:
            ours = [
                started.enter_context(running_contestant(r, pods, folder, copies[r.name]))
                for r in plan.routers
                if r.name in copies
            ]
            found = uvloop.run(_measure_ours(ours, plan, idle_s)) if ours else {}
        idle_cores = {name: each.router.idle_cores / copies[name] for name, each in found.items()}
        # By itself, because its scrapes keep the pods busy.
        for router in plan.routers:
            if router.name in SETUPS:
                plan.say(f"{count} pods: {router.name}, idle")
                with running_contestant(router, pods, folder) as peer:
                    idle = uvloop.run(idle_meters([peer], idle_s))[peer.name]
                idle_cores[peer.name] = idle.router_s / idle.wall_s
    return FleetReport(count, replicas, found, idle_cores)


async def _measure_ours(routers: list[Running], plan: Plan, idle_s: float) -> dict[str, Figures]:
    busy = {router.name: Meter() for router in routers}
    pods = routers[0].pods
    async with open_client() as client:
        # Every pod holds the prompt, which is the most work for a look-up, and is full.
        (filler,) = prepare(_FILLER, plan, "filler", 1, prefixes=1)
        fillers = [Prepared(pod, filler.body) for pod in range(len(pods))]
        await client.without_fail(straight_to(pods), fillers, concurrency=16)
        for router in routers:
            plan.say(f"{len(pods)} pods: {router.name}")
            first = prepare(replace(_SHAPE, chunks=0), plan, f"first {router.name}", 8, prefixes=1)
            await client.without_fail(router, first)
            await asyncio.sleep(SETTLE_S)
            requests = prepare(_SHAPE, plan, router.name, plan.streams, prefixes=1)
            await metered_turn(client, router, _SHAPE, requests, busy[router.name])
        idle = await idle_meters(routers, idle_s)
    return {r.name: figures(r, busy[r.name], idle[r.name], busy[r.name].results) for r in routers}
