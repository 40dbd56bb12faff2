"""A steady flow of streamed requests at a picker that is short of CPU."""

import asyncio
import time
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

import aiohttp
import msgspec
import uvloop

from loadgen.client import PATHS, ClientSettings, client_session
from loadgen.pod import DEFAULT_MODEL
from loadgen.stack import (
    HOST,
    ReplicaSlots,
    picking_pids,
    process_cpu_s,
    running_gateway,
    running_pods,
    scaled_pod_flags,
    scratch_folder,
    throttled,
)
from loadgen.vocabulary import load_vocabulary

_PODS = 4
_TIME_SCALE = 5
_PROMPTS = 100
_PROMPT_TOKENS = 2000
_OUTPUT_TOKENS = 256
_TIMEOUT_S = 120
_MAX_GROWTH_S = 0.5


class Timing(msgspec.Struct, frozen=True):
    """One request. If it got no byte, `first_byte_s` is how long it waited in vain."""

    first_byte_s: float
    worst_gap_s: float
    failed: bool


class Waits(msgspec.Struct, frozen=True, kw_only=True):
    failed: int
    worst_first_byte_s: float
    worst_gap_s: float
    first_third_wait_s: float  # The median time to first byte.
    last_third_wait_s: float
    backlog_grows: bool
    picker_cores: float


class ThrottleResult(msgspec.Struct, frozen=True, kw_only=True):
    simulated: bool = True
    ok: bool
    requests: int
    rate_rps: float
    our_envoy: Waits
    gateway: Waits


def waits(timings: list[Timing], picker_cores: float) -> Waits:
    """`timings` are in the order of sending."""
    first_bytes_s, third = [each.first_byte_s for each in timings], len(timings) // 3
    first_s, last_s = median(first_bytes_s[:third]), median(first_bytes_s[-third:])
    return Waits(
        failed=sum(each.failed for each in timings),
        worst_first_byte_s=round(max(first_bytes_s), 3),
        worst_gap_s=round(max(each.worst_gap_s for each in timings), 3),
        first_third_wait_s=round(first_s, 3),
        last_third_wait_s=round(last_s, 3),
        backlog_grows=last_s - first_s > _MAX_GROWTH_S,
        picker_cores=round(picker_cores, 3),
    )


def measure(requests: int, rate_rps: float, *, behind_gateway: bool) -> Waits:
    with scratch_folder() as folder, ExitStack() as running:
        pods = running.enter_context(running_pods(folder, _PODS, scaled_pod_flags(_TIME_SCALE)))
        slots = ReplicaSlots(folder, 1, pods.picker_flags, linked=False)
        (slot,) = slots.slots
        picker = running.enter_context(slots.running(slot, [] if behind_gateway else None))
        slots.wait_until_ready(slot, picker)
        port = slot.listen
        if behind_gateway:
            port = running.enter_context(running_gateway([slot.grpc], folder)).port
        url = f"http://{HOST}:{port}{PATHS['chat']}"
        uvloop.run(_play(url, 1, rate_rps))  # What only a first request costs is not measured.
        (pid,) = picking_pids(picker.pid)
        with throttled(pid):
            start_s, start_cpu_s = time.monotonic(), process_cpu_s(pid)
            timings = uvloop.run(_play(url, requests, rate_rps))
            cores = (process_cpu_s(pid) - start_cpu_s) / (time.monotonic() - start_s)
    return waits(timings, cores)


async def _play(url: str, requests: int, rate_rps: float) -> list[Timing]:
    vocabulary, asking = load_vocabulary(None), []
    async with client_session(ClientSettings(timeout_s=_TIMEOUT_S)) as session:
        start_s = time.monotonic()
        for number in range(requests):
            shared = vocabulary.text(vocabulary.draw(str(number % _PROMPTS), _PROMPT_TOKENS))
            body = {
                "model": DEFAULT_MODEL,
                "messages": [{"role": "user", "content": f"{shared} {number}"}],
                "max_tokens": _OUTPUT_TOKENS,
                "stream": True,
            }
            await asyncio.sleep(start_s + number / rate_rps - time.monotonic())
            asking.append(asyncio.create_task(_ask(session, url, msgspec.json.encode(body))))
        return await asyncio.gather(*asking)


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes) -> Timing:
    moments_s, answer = [time.monotonic()], b""
    try:
        async with session.post(url, data=body) as response:
            async for data in response.content.iter_any():
                moments_s.append(time.monotonic())
                answer += data
    except (aiohttp.ClientError, TimeoutError):
        answer = b""
    moments_s.append(time.monotonic())
    first_byte_s, *gaps_s = (after - before for before, after in pairwise(moments_s))
    return Timing(first_byte_s, max(gaps_s, default=0), not answer.endswith(b"data: [DONE]\n\n"))
