"""A large index and many open requests go from one replica to another, over their real channel.

Both run on one loop, so the longest turn of that loop is an upper bound for each of them.
"""

import asyncio
import gc
import secrets
import socket
import time
from contextlib import AsyncExitStack
from random import Random

import aiohttp
import msgspec
import numpy as np

from loadgen.stack import HOST
from picker.core import KeysStored, MetricsScraped, PodAdded, PodMetrics, Request, Router
from picker.engines import Fleet
from picker.replicas import PeerSettings, Replicas

PODS = 100
OPEN_REQUESTS = 3000
_BLOCK_SIZE = 16
_PROMPT_BLOCKS = 500
_MAX_PAUSE_S = 0.02


class Handover(msgspec.Struct, frozen=True):
    blocks: int
    blocks_taken: int
    seconds: float
    longest_pause_s: float  # CPU time, so that a busy machine adds nothing.
    holds: bool


class _QuietFleet(Fleet):
    """Pods that send no events meanwhile."""

    def event_position(self, pod: str) -> bytes:
        return b""

    def resume_events(self, pod: str, position: bytes | None) -> bool:
        return True


async def measure_handover(blocks: int, seed: int) -> Handover:
    old, new = _router(blocks), _router(blocks)
    rng, secret = np.random.default_rng(abs(seed)), secrets.token_bytes(32)
    async with aiohttp.ClientSession() as session, AsyncExitStack() as running:
        listeners = [running.enter_context(socket.create_server((HOST, 0))) for _ in range(2)]
        port = listeners[0].getsockname()[1]
        settings = PeerSettings(listed=f"{HOST}:{port}", bind_host=HOST, port=port)
        giver, taker = (
            Replicas(settings, secret, router, _QuietFleet(session, lambda _: None))
            for router in (old, new)
        )
        running.push_async_callback(giver.close)
        running.push_async_callback(taker.close)
        giver.start(lambda: listeners[0])
        await giver.inherit(lambda: False)
        for _ in range(OPEN_REQUESTS):
            reservation = old.route(Request(old.prompt(rng.bytes(256)), True), time.monotonic())
            assert reservation is not None
            old.first_token(reservation, time.monotonic())
        for number in range(max(1, blocks // _PROMPT_BLOCKS)):
            keys = rng.integers(1 << 63, size=_PROMPT_BLOCKS).tolist()
            old.observe(KeysStored(f"pod-{number % PODS}", keys, _BLOCK_SIZE), time.monotonic())
        gc.freeze()  # As the older replica did when it turned Ready.
        running.callback(gc.unfreeze)

        started_s = time.monotonic()
        taker.start(lambda: listeners[1])
        pause_s = await _longest_turn_s(asyncio.create_task(taker.inherit(lambda: False)))
        seconds = time.monotonic() - started_s
    given, taken = (sum(pod.indexed_blocks for pod in each.pods.values()) for each in (old, new))
    return Handover(given, taken, seconds, pause_s, taken == given and pause_s <= _MAX_PAUSE_S)


def _router(blocks: int) -> Router:
    room = 2 * (blocks + PODS * _PROMPT_BLOCKS)
    router = Router(Random(0), max_index_blocks=2 * room)
    metrics = PodMetrics(block_size=_BLOCK_SIZE, cache_tokens=room // PODS * _BLOCK_SIZE)
    for number in range(PODS):
        router.observe(PodAdded(f"pod-{number}"), time.monotonic())
        router.observe(MetricsScraped(f"pod-{number}", metrics), time.monotonic())
    return router


async def _longest_turn_s(work: asyncio.Task[None]) -> float:
    longest_s = 0.0
    while not work.done():
        since_s = time.thread_time()
        await asyncio.sleep(0)
        longest_s = max(longest_s, time.thread_time() - since_s)
    await work
    return longest_s
