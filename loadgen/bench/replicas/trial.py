"""One arrangement of replicas, on new pods with empty caches."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack

import msgspec
import uvloop

from loadgen.bench.replicas.stack import ReplicaSet
from loadgen.bench.routing import Measurement, Plan, measure
from loadgen.client import Result, play
from loadgen.stack import own_cpu_s, running_pods, scratch_folder


class Arrangement(msgspec.Struct, frozen=True):
    title: str
    replicas: int
    linked: bool = False
    rolled: bool = False


class Trial(msgspec.Struct, frozen=True):
    measured: Measurement
    replaced_under_load: int


def run_trial(
    arrangement: Arrangement, plan: Plan, events: bool, on_result: Callable[[Result], None]
) -> Trial:
    flags = [*plan.pod_flags, "--events" if events else "--no-events"]
    start_s, start_cpu_s = time.monotonic(), own_cpu_s()
    with scratch_folder() as folder, ExitStack() as running:
        pods = running.enter_context(running_pods(folder, len(plan.traffic.pods), flags))
        replicas = ReplicaSet(folder, pods, arrangement.replicas, arrangement.linked, running)
        rolls = arrangement.replicas * arrangement.rolled
        results, replaced = uvloop.run(_play_and_roll(replicas, rolls, plan, on_result))
    cores_used = (own_cpu_s() - start_cpu_s) / (time.monotonic() - start_s)
    return Trial(measure(results, plan, cores_used), replaced)


async def _play_and_roll(
    replicas: ReplicaSet, rolls: int, plan: Plan, on_result: Callable[[Result], None]
) -> tuple[list[Result], int]:
    traffic, scale = plan.traffic, plan.time_scale
    last_request_s = time.monotonic() + traffic.requests[-1].arrival_s / scale
    playing = asyncio.create_task(play(replicas.url, traffic.requests, plan.client, on_result))
    await asyncio.sleep(traffic.scored_from_s / scale)
    replaced = 0
    for _ in range(rolls):
        await asyncio.to_thread(replicas.replace_oldest)
        replaced += time.monotonic() < last_request_s
    return await playing, replaced
