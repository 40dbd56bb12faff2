"""llm-d's published load: the `stream` shape at a steady rate, on a pool that holds its prompt.

That load is 99,000 chunks a second, which a small machine cannot drive. So the clock is slowed:
arrivals and chunks are further apart by one factor, and as many streams stay open.

The steady state is reached without waiting for a whole answer. The streams that it would have open
are started first, in a quick ramp, each with only the part of its answer that would be left:

    ramp    |--|               Each line is a stream, and time runs to the right.
             |-----|           Those of the ramp end as often as whole ones arrive,
              |--------|       so the number that are open does not change.
    steady     |-----------|
                   |-----------|
                  [ window ]

Only the window is measured. The streams still open at its end are dropped.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from statistics import fmean

import msgspec
import uvloop

from loadgen.bench.overhead.figures import Figures, Use, count_errors, figures, machine_use
from loadgen.bench.overhead.load import SETTLE_S, Client, Meter, Prepared, idle_meters, open_client
from loadgen.bench.overhead.pods import SteadyPods, running_steady_pods
from loadgen.bench.overhead.rounds import CHUNK_GAP_S, SHAPES, Plan
from loadgen.bench.overhead.routers import (
    GATEWAY,
    STANDALONE,
    Running,
    running_contestant,
    straight_to,
)
from loadgen.bench.overhead.shapes import Shape
from loadgen.client import Result
from loadgen.peers import SETUPS, Router
from loadgen.stack import scratch_folder
from loadgen.vocabulary import Vocabulary, load_vocabulary

PUBLISHED_REQUESTS_PER_S = 99

_SHAPE = SHAPES["stream"]
# Beside the shared prompt, a pod has room for this many times its even share of the streams.
_ROOM = 3
_RAMP_SPEED = 6  # times the steady rate
_WINDOW_S = 30.0
_IDLE_S = 6.0
_TIMEOUT_S = 300.0
_SAMPLE_S = 0.25
_KEPT_UP_WITHIN = 0.05
# A picker has taken in the events of the pods' filling once it uses less than this.
_QUIET_CORES = 0.3
_MAX_QUIET_WAITS = 100


@dataclass(frozen=True, slots=True)
class FleetLoad:
    pods: int
    replicas: int
    full_speed_rate: float  # requests a second, before the clock is slowed
    slowdown: float

    @property
    def requests_per_s(self) -> float:
        return self.full_speed_rate / self.slowdown

    @property
    def chunk_gap_s(self) -> float:
        return CHUNK_GAP_S * self.slowdown

    @property
    def streams(self) -> int:
        return round(self.full_speed_rate * _SHAPE.chunks * CHUNK_GAP_S)

    @property
    def ramp_s(self) -> float:
        return self.streams / (_RAMP_SPEED * self.requests_per_s)

    def arrivals(self) -> Iterator[tuple[float, int]]:
        """When each request is due, and how many chunks it asks for. There is no last one."""
        for number in range(self.streams):
            due_s = self.ramp_s * number / self.streams
            end_s = self.ramp_s + number / self.requests_per_s
            yield due_s, max(1, round((end_s - due_s) / self.chunk_gap_s))
        for number in count():
            yield self.ramp_s + number / self.requests_per_s, _SHAPE.chunks


class Window(msgspec.Struct, frozen=True):
    """What the client and the machine did while one router was measured."""

    seconds: float
    open_streams: float  # the mean, of those whose first chunk had come
    requests_per_s: float  # that were answered in full
    chunks_per_s: float
    pods_used: int
    use: dict[str, Use]
    kept_up: bool  # streams, requests and chunks were all within 5% of the load asked for


class FleetReport(msgspec.Struct, frozen=True):
    pods: int
    replicas: int  # behind the gateway; their figures are added up
    routers: dict[str, Figures]
    idle_cores: dict[str, float]  # of one picker with its default timers, without Envoy
    windows: dict[str, Window]
    slowdown: float
    streams: int  # This and the next are what was asked for.
    requests_per_s: float
    machine_cores: int


def measure_fleet(load: FleetLoad, plan: Plan) -> FleetReport:
    """One router at a time, each on new pods."""
    routers, windows, idle_cores = {}, {}, {}
    for router in plan.routers:
        if router.name in (GATEWAY, STANDALONE, *SETUPS):
            name = router.name
            routers[name], windows[name], idle_cores[name] = _measure_router(router, load, plan)
    return FleetReport(
        pods=load.pods,
        replicas=load.replicas,
        routers=routers,
        idle_cores=idle_cores,
        windows=windows,
        slowdown=load.slowdown,
        streams=load.streams,
        requests_per_s=load.requests_per_s,
        machine_cores=len(os.sched_getaffinity(0)),
    )


def _measure_router(router: Router, load: FleetLoad, plan: Plan) -> tuple[Figures, Window, float]:
    """Also returns the cores that one such picker uses when idle."""
    copies = load.replicas if router.name == GATEWAY else 1
    idle_s = _IDLE_S * min(1, max(plan.scale, 1 / 6))
    room = _ROOM * -(-load.streams // load.pods) * (_SHAPE.new_tokens + _SHAPE.chunks)
    cache_tokens = _SHAPE.shared_tokens + room
    wanted = SteadyPods(load.pods, load.chunk_gap_s, cache_tokens, plan.tokenizer, True)

    async def measure(running: Running) -> tuple[Figures, Window]:
        async with open_client(_TIMEOUT_S * load.slowdown) as client:
            await _fill(client, running, room, load_vocabulary(plan.tokenizer))
            idle = (await idle_meters([running], idle_s))[running.name]
            plan.say(f"fleet: {router.name}, {load.streams} streams")
            return await _hold_load(client, running, pods.pid, idle, load, plan)

    plan.say(f"fleet: {router.name}, filling {load.pods} pods")
    with scratch_folder() as folder, running_steady_pods(wanted, folder) as pods:
        idle_cores = None
        if router.name in SETUPS:  # Under load, its timers are slowed with the clock.
            with running_contestant(router, pods, folder) as unslowed:
                idle = uvloop.run(idle_meters([unslowed], idle_s))[router.name]
            idle_cores = idle.router_s / idle.wall_s
        with running_contestant(
            router, pods, folder, copies=copies, slowdown=load.slowdown
        ) as running:
            found, window = uvloop.run(measure(running))
    pace = "kept up" if window.kept_up else "did not keep up"
    plan.say(f"fleet: {router.name} {pace}, at {found.router.cpu_ms:.1f} ms a request")
    return found, window, idle_cores or found.router.idle_cores / copies


async def _fill(client: Client, router: Running, tokens: int, vocabulary: Vocabulary) -> None:
    """Leaves each pod with the shared prompt and `tokens` of its own, and the router knowing it.

    A prompt that every pod holds is the most work for a look-up, and a full cache evicts a block
    for each new one.
    """
    pods, direct = range(len(router.pods)), straight_to(router.pods)
    parts = -(-tokens // _SHAPE.prompt_tokens)
    filler = Shape(0, tokens // parts)
    fillers = (
        Prepared(pod, filler.body(vocabulary, f"{pod} {part}"))
        for part in range(parts)
        for pod in pods
    )
    await client.without_fail(direct, fillers, concurrency=len(pods))
    shared = Shape(_SHAPE.shared_tokens, 1).body(vocabulary, "first")
    way_in = replace(router, urls=router.pinned_urls) if router.pinned_urls else direct
    await client.without_fail(way_in, [Prepared(pod, shared) for pod in pods], len(pods))
    await client.without_fail(router, [Prepared(0, shared)] * 8, concurrency=8)
    for _ in range(_MAX_QUIET_WAITS):
        meter = (await idle_meters([router], SETTLE_S))[router.name]
        if meter.router_s < _QUIET_CORES * meter.wall_s:
            break


async def _hold_load(
    client: Client, router: Running, pods_pid: int, idle: Meter, load: FleetLoad, plan: Plan
) -> tuple[Figures, Window]:
    vocabulary, start_s = load_vocabulary(plan.tokenizer), time.monotonic()
    sent: list[Result] = []
    streams: list[asyncio.Task[Result]] = []

    async def keep_arriving() -> None:
        for number, (due_s, chunks) in enumerate(load.arrivals()):
            request = Prepared(0, replace(_SHAPE, chunks=chunks).body(vocabulary, str(number)))
            await asyncio.sleep(start_s + due_s - time.monotonic())
            sent.append(result := Result(due_s))
            streams.append(asyncio.create_task(client.send(router, request, result, streamed=True)))

    def still_open() -> list[Result]:
        return [each for each in sent if each.ttft_s and not (each.duration_s or each.error)]

    def ended() -> list[int]:
        return [number for number, stream in enumerate(streams) if stream.done()]

    arriving, busy, open_counts = asyncio.create_task(keep_arriving()), Meter(), []
    try:
        await asyncio.sleep(1.1 * load.ramp_s + SETTLE_S)  # The machine catches up after the ramp.
        sent_before, ended_before, chunks_before = len(sent), set(ended()), _chunks(sent)
        reads_before, end_s = _reads(sent), time.monotonic() + max(1, _WINDOW_S * plan.scale)
        with busy.reading(router, [pods_pid]):
            while time.monotonic() < end_s:
                await asyncio.sleep(_SAMPLE_S)
                open_counts.append(len(still_open()))
        busy.results = [sent[number] for number in ended() if number not in ended_before]
        chunks_per_s = (_chunks(sent) - chunks_before) / busy.wall_s
        found = msgspec.structs.replace(
            figures(router, busy, idle, timed=sent[sent_before:]),
            errors=count_errors(sent),
            reads_per_answer=(_reads(sent) - reads_before) / (len(busy.results) or 1),
        )
        pods_used = len({each.simulated_pod for each in still_open()})
    finally:
        for task in (arriving, *streams):
            task.cancel()
        await asyncio.wait([arriving, *streams])
    open_streams = fmean(open_counts)
    requests_per_s = sum(not each.error for each in busy.results) / busy.wall_s
    shares = (
        open_streams / load.streams,
        requests_per_s / load.requests_per_s,
        chunks_per_s / (load.requests_per_s * _SHAPE.chunks),
    )
    kept_up = all(abs(share - 1) <= _KEPT_UP_WITHIN for share in shares)
    use = machine_use(busy)
    return found, Window(
        busy.wall_s, open_streams, requests_per_s, chunks_per_s, pods_used, use, kept_up
    )


def _chunks(results: list[Result]) -> int:
    return sum(each.chunks for each in results)


def _reads(results: list[Result]) -> int:
    return sum(each.reads for each in results)
