"""One arrangement of replicas, on new pods with empty caches."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import uvloop

from loadgen._client import ClientSettings, Result, play
from loadgen._stack import running_pods
from loadgen.bench._replicas_stack import ReplicaSet
from loadgen.bench._routing_trial import Measurement, Plan, measure
from loadgen.pod._settings import DEFAULT_MODEL

_CHUNK_TOKENS = 32  # the client, the replicas and every pod share one machine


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
    flags = [
        f"--profile={plan.profile}",
        f"--cache-tokens={plan.cache_tokens}",
        f"--time-scale={plan.time_scale}",
        f"--chunk-tokens={_CHUNK_TOKENS}",
        "--events" if events else "--no-events",
    ]
    start_s, start_cpu_s = time.monotonic(), sum(os.times()[:4])
    with TemporaryDirectory(prefix="picker-") as name, ExitStack() as running:
        folder = Path(name)
        pods = running.enter_context(running_pods(folder, len(plan.traffic.pods), flags))
        replicas = ReplicaSet(folder, pods, arrangement.replicas, arrangement.linked, running)
        rolls = arrangement.replicas * arrangement.rolled
        results, replaced = uvloop.run(_play_and_roll(replicas, rolls, plan, on_result))
    cores_used = (sum(os.times()[:4]) - start_cpu_s) / (time.monotonic() - start_s)
    return Trial(measure(results, plan, cores_used), replaced)


async def _play_and_roll(
    replicas: ReplicaSet, rolls: int, plan: Plan, on_result: Callable[[Result], None]
) -> tuple[list[Result], int]:
    traffic, scale = plan.traffic, plan.time_scale
    client = ClientSettings(
        model=DEFAULT_MODEL,
        api="chat",
        time_scale=scale,
        seed=plan.seed,
        timeout_s=plan.give_up_s / scale,
    )
    last_request_s = time.monotonic() + traffic.requests[-1].arrival_s / scale
    playing = asyncio.create_task(play(replicas.url, traffic.requests, client, on_result))
    await asyncio.sleep(traffic.scored_from_s / scale)
    replaced = 0
    for _ in range(rolls):
        await asyncio.to_thread(replicas.replace_oldest)
        replaced += time.monotonic() < last_request_s
    return await playing, replaced
