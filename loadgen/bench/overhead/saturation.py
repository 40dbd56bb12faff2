"""The most requests a second that `picker serve --listen` answers, with one worker and with two.

Clients send the `short` shape in a closed loop. They, the pods and Envoy share the machine with the
picker, so each part's CPU is reported, and bare Envoy shows the rate that the rest could reach.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import msgspec
import uvloop

from loadgen.bench.overhead.figures import Use, count_errors, hit_rate, machine_use
from loadgen.bench.overhead.load import SETTLE_S, Meter, Prepared, open_client
from loadgen.bench.overhead.rounds import PREFIXES, SHAPES, Plan, running_pools, warm_up
from loadgen.bench.overhead.routers import ENVOY, STANDALONE, Running, running_contestant
from loadgen.peers import Router
from loadgen.stack import running_together
from loadgen.vocabulary import load_vocabulary

_SHAPE = SHAPES["short"]
_ARRANGEMENTS = {"1 worker": (STANDALONE, 1), "2 workers": (STANDALONE, 2), ENVOY: (ENVOY, 1)}
_CLIENTS = 32
_ROUNDS = 4
_TURN_S = 2.0


class Throughput(msgspec.Struct, frozen=True):
    requests_per_s: float  # that were answered without error
    use: dict[str, Use]
    hit_rate: float | None
    errors: dict[str, int]


class SaturationReport(msgspec.Struct, frozen=True):
    clients: int
    machine_cores: int
    routers: dict[str, Throughput]


def measure_saturation(plan: Plan) -> SaturationReport:
    plan.say("workers: starting")
    with running_pools(_SHAPE, len(_ARRANGEMENTS), plan) as (folder, pools):
        starts = [
            running_contestant(Router(name), pods, folder, copies=workers)
            for (name, workers), pods in zip(_ARRANGEMENTS.values(), pools, strict=True)
        ]
        with running_together(starts) as started:
            routers = [_titled(*each) for each in zip(started, _ARRANGEMENTS, strict=True)]
            meters = uvloop.run(_take_turns(routers, pools[0].pid, plan))
    found = {name: _throughput(meter) for name, meter in meters.items()}
    return SaturationReport(_CLIENTS, len(os.sched_getaffinity(0)), found)


def _titled(router: Running, title: str) -> Running:
    if router.name == ENVOY:  # Its CPU goes beside that of the others' Envoy.
        return replace(router, router_pids=[], envoy_pids=router.router_pids)
    return replace(router, name=title)


async def _take_turns(routers: list[Running], pods_pid: int, plan: Plan) -> dict[str, Meter]:
    vocabulary, numbers = load_vocabulary(plan.tokenizer), count()

    def requests_for(seconds: float) -> Iterator[Prepared]:
        end_s = time.monotonic() + seconds
        while time.monotonic() < end_s:
            prefix = (number := next(numbers)) % PREFIXES
            yield Prepared(prefix, _SHAPE.body(vocabulary, str(number), str(prefix)))

    meters, turn_s = {router.name: Meter() for router in routers}, _TURN_S * plan.scale
    async with open_client() as client:
        await warm_up(client, _SHAPE, routers, plan)
        for router in routers:  # opens the connections
            await client.without_fail(router, requests_for(turn_s / 4), _CLIENTS)
        for number in range(_ROUNDS):
            plan.say(f"workers: round {number + 1} of {_ROUNDS}")
            for router in routers[:: -1 if number % 2 else 1]:
                await asyncio.sleep(SETTLE_S * min(1, plan.scale))
                meter = meters[router.name]
                with meter.reading(router, [pods_pid]):
                    meter.results += await client.unstreamed(router, requests_for(turn_s), _CLIENTS)
    return meters


def _throughput(meter: Meter) -> Throughput:
    results = meter.results
    answered = sum(not each.error for each in results)
    use = machine_use(meter)
    return Throughput(answered / meter.wall_s, use, hit_rate(results), count_errors(results))
