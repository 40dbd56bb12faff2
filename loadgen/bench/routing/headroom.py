"""Whether the machine kept up with a run. If not, the run measured the machine."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import aiohttp
import numpy as np

_PROBE_GAP_S = 0.1

_Result = TypeVar("_Result")


class Headroom(NamedTuple):
    pods_late_p99_s: float | None = None  # how long the pods' process took to answer, by the wall
    machine_busy: float | None = None  # the share of all cores' time, whoever used it


async def watched(run: Coroutine[Any, Any, _Result], pod: str) -> tuple[_Result, Headroom]:
    """Awaits `run`, and meanwhile times a pod's health check. All pods share one process."""
    delays_s: list[float] = []
    before = _busy_and_all_ticks()
    async with aiohttp.ClientSession() as session:
        probing = asyncio.create_task(_probe(session, f"http://{pod}/health", delays_s))
        try:
            result = await run
        finally:
            probing.cancel()
            await asyncio.wait([probing])
    busy, ticks = (now - then for now, then in zip(_busy_and_all_ticks(), before, strict=True))
    late_s = float(np.percentile(delays_s, 99)) if delays_s else None
    return result, Headroom(late_s, busy / ticks if ticks else None)


async def _probe(session: aiohttp.ClientSession, url: str, delays_s: list[float]) -> None:
    while True:
        await asyncio.sleep(_PROBE_GAP_S)
        start_s = time.monotonic()
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.get(url) as response:
                await response.read()
        delays_s.append(time.monotonic() - start_s)


def _busy_and_all_ticks() -> tuple[int, int]:
    """Zeros on a system other than Linux."""
    try:
        ticks = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    except OSError:
        return 0, 0
    idle, waiting_for_disk = ticks[3:5]
    return sum(ticks) - idle - waiting_for_disk, sum(ticks)
