"""Sends a router its requests, and reads its CPU clocks around them."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp

from loadgen.bench.overhead.routers import Running
from loadgen.client import PATHS, ClientSettings, Result, Sender, client_session
from loadgen.stack import cpu_s
from picker.errors import InputError

CONCURRENCY = 4
# Covers a router's late work: the last events, and the log's next flush.
SETTLE_S = 0.3
_STREAM_GAP_S = 0.03


class Prepared(NamedTuple):
    prefix: int
    body: bytes


@dataclass(slots=True)
class Meter:
    """The CPU that a router and its Envoy used over some spells, and how long those took."""

    router_s: float = 0.0
    envoy_s: float = 0.0
    wall_s: float = 0.0
    results: list[Result] = field(default_factory=list)

    @contextmanager
    def reading(self, router: Running) -> Iterator[None]:
        before = cpu_s(router.router_pids), cpu_s(router.envoy_pids), time.monotonic()
        yield
        self.router_s += cpu_s(router.router_pids) - before[0]
        self.envoy_s += cpu_s(router.envoy_pids) - before[1]
        self.wall_s += time.monotonic() - before[2]


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def unstreamed(
        self, router: Running, requests: Sequence[Prepared], concurrency: int = CONCURRENCY
    ) -> list[Result]:
        unsent, results = iter(requests), []

        async def keep_sending() -> None:
            results.extend([await self._send(router, each, streamed=False) for each in unsent])

        await asyncio.gather(*(keep_sending() for _ in range(concurrency)))
        return results

    async def without_fail(
        self, router: Running, requests: Sequence[Prepared], concurrency: int = CONCURRENCY
    ) -> None:
        for result in await self.unstreamed(router, requests, concurrency):
            if result.error:
                raise InputError(f"{router.name} failed a request: {result.error}")

    async def streamed(self, router: Running, requests: Sequence[Prepared]) -> list[Result]:
        """They start one after another, and then all run at once."""
        async with asyncio.TaskGroup() as group:
            streams = []
            for request in requests:
                streams.append(group.create_task(self._send(router, request, streamed=True)))
                await asyncio.sleep(_STREAM_GAP_S)
        return [stream.result() for stream in streams]

    async def _send(self, router: Running, request: Prepared, *, streamed: bool) -> Result:
        url = router.urls[request.prefix % len(router.urls)] + PATHS["chat"]
        result = Result(0)
        sender = Sender(self._session, url, ClientSettings(streamed=streamed), lambda _: None)
        await sender.send(request.body, time.monotonic(), result)
        return result


@asynccontextmanager
async def open_client() -> AsyncIterator[Client]:
    async with client_session(ClientSettings(timeout_s=300)) as session:
        yield Client(session)


async def idle_meters(routers: Sequence[Running], wait_s: float) -> dict[str, Meter]:
    meters = {router.name: Meter() for router in routers}

    async def watch(router: Running) -> None:
        with meters[router.name].reading(router):
            await asyncio.sleep(wait_s)

    await asyncio.gather(*map(watch, routers))
    return meters
