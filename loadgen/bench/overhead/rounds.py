"""One shape: every router up at once on pods of its own, taking turns at the same requests."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import msgspec
import uvloop

from loadgen.bench.overhead.figures import Figures, figures
from loadgen.bench.overhead.load import SETTLE_S, Client, Meter, Prepared, idle_meters, open_client
from loadgen.bench.overhead.pods import SteadyPods, running_steady_pods
from loadgen.bench.overhead.routers import DIRECT, Running, running_contestant, straight_to
from loadgen.bench.overhead.shapes import Shape
from loadgen.client import Result
from loadgen.peers import Router
from loadgen.stack import Pods, running_together, scratch_folder
from loadgen.vocabulary import load_vocabulary

SHAPES = {
    "short": Shape(8000, 50),
    "long": Shape(95_000, 5000),
    "stream": Shape(95_000, 5000, chunks=1000),
}
PODS = 4
# The fleet holds every prefix and no pod does, so a router that ignores them misses.
PREFIXES = 8
CHUNK_GAP_S = 0.01

_CACHE_PROMPTS = 5
_UNSTREAMED_STEP_S = 1e-5
_STREAM_ROUNDS = 2
_UNSTREAMED_ROUNDS = 4
# In each turn: how many are sent four at a time for CPU, and one at a time for latency.
# A target rests on the P99 of `short`, so a dozen of its requests lie beyond that.
_UNSTREAMED_REQUESTS = {"short": (240, 300), "long": (40, 25)}
_IDLE_S = 2.0
_STREAM_SETTLE_S = 0.6  # With no pick to make, the picker leaves events unread for up to 0.5 s.


@dataclass(frozen=True, slots=True)
class Plan:
    routers: Sequence[Router]
    streams: int
    scale: float
    tokenizer: str | None
    say: Callable[[str], None]

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


class ShapeReport(msgspec.Struct, frozen=True):
    shared_tokens: int
    new_tokens: int
    chunks: int
    routers: dict[str, Figures]


def measure_shape(name: str, plan: Plan) -> ShapeReport:
    shape = SHAPES[name]
    plan.say(f"{name}: starting")
    with running_pools(shape, len(plan.routers) + 1, plan) as (folder, (unrouted, *pools)):
        starts = [
            running_contestant(router, pods, folder)
            for router, pods in zip(plan.routers, pools, strict=True)
        ]
        with running_together(starts) as routers:
            found = uvloop.run(_take_turns(name, [straight_to(unrouted.endpoints), *routers], plan))
    found = {router: each.against(found[DIRECT]) for router, each in found.items()}
    return ShapeReport(shape.shared_tokens, shape.new_tokens, shape.chunks, found)


@contextmanager
def running_pools(shape: Shape, count: int, plan: Plan) -> Iterator[tuple[Path, list[Pods]]]:
    """A scratch folder, and the pods for each of `count` routers."""
    wanted = SteadyPods(
        count=PODS * count,
        step_s=CHUNK_GAP_S if shape.chunks else _UNSTREAMED_STEP_S,
        cache_tokens=_CACHE_PROMPTS * shape.prompt_tokens,
        tokenizer=plan.tokenizer,
    )
    with scratch_folder() as folder, running_steady_pods(wanted, folder) as pods:
        pools = [pods.endpoints[first : first + PODS] for first in range(0, wanted.count, PODS)]
        yield folder, [replace(pods, endpoints=pool) for pool in pools]


def prepare(shape: Shape, plan: Plan, label: str, count: int, prefixes: int) -> list[Prepared]:
    vocabulary = load_vocabulary(plan.tokenizer)
    # Shuffled: in a fixed cycle, plain round robin would keep each prefix on one pod.
    order = [index % prefixes for index in range(count)]
    Random(label).shuffle(order)
    return [
        Prepared(prefix, shape.body(vocabulary, f"{label} {index}", str(prefix)))
        for index, prefix in enumerate(order)
    ]


async def _take_turns(name: str, routers: list[Running], plan: Plan) -> dict[str, Figures]:
    shape = SHAPES[name]
    busy = {router.name: Meter() for router in routers}
    timed: dict[str, list[Result]] = {router.name: [] for router in routers}
    async with open_client() as client:
        await warm_up(client, shape, routers, plan)
        if shape.chunks:
            rounds, counts = plan.scaled(_STREAM_ROUNDS), [plan.streams, 0]
        else:
            rounds, counts = _UNSTREAMED_ROUNDS, [*map(plan.scaled, _UNSTREAMED_REQUESTS[name])]
        for number in range(rounds):
            plan.say(f"{name}: round {number + 1} of {rounds}")
            together = prepare(shape, plan, f"together {number}", counts[0], PREFIXES)
            singly = prepare(shape, plan, f"singly {number}", counts[1], PREFIXES)
            # Back and forth, so that a drift in the machine's speed falls on all alike.
            for router in routers[:: -1 if number % 2 else 1]:
                results = await _metered_turn(client, router, shape, together, busy[router.name])
                if not shape.chunks:
                    results = await client.unstreamed(router, singly, concurrency=1)
                timed[router.name] += results
        await asyncio.sleep(SETTLE_S)
        idle = await idle_meters(routers, _IDLE_S)
    return {r.name: figures(r, busy[r.name], idle[r.name], timed[r.name]) for r in routers}


async def _metered_turn(
    client: Client, router: Running, shape: Shape, requests: list[Prepared], meter: Meter
) -> list[Result]:
    with meter.reading(router):
        results = await (client.streamed if shape.chunks else client.unstreamed)(router, requests)
        await asyncio.sleep(_STREAM_SETTLE_S if shape.chunks else SETTLE_S)
    meter.results += results
    return results


async def warm_up(client: Client, shape: Shape, routers: list[Running], plan: Plan) -> None:
    """Fills every cache, so that each new block evicts one, and shows each router each prefix."""
    vocabulary, unshared = load_vocabulary(plan.tokenizer), Shape(0, shape.prompt_tokens)
    filler = [unshared.body(vocabulary, str(index)) for index in range(_CACHE_PROMPTS)]
    pods = [pod for router in routers for pod in router.pods]
    for body in filler:
        await client.without_fail(
            straight_to(pods), [Prepared(pod, body) for pod in range(len(pods))], 16
        )
    for label in ("first", "second", "third"):
        requests = prepare(replace(shape, chunks=0), plan, label, PREFIXES, PREFIXES)
        for router in routers:
            await client.without_fail(router, requests)
