"""Sends a router its requests, and reads its CPU clocks around them."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from operator import sub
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
    """The CPU that each part used over some spells, and how long those took."""

    router_s: float = 0.0
    envoy_s: float = 0.0
    pods_s: float = 0.0
    client_s: float = 0.0
    wall_s: float = 0.0
    results: list[Result] = field(default_factory=list)

    @contextmanager
    def reading(self, router: Running, pods_pids: Sequence[int] = ()) -> Iterator[None]:
        def clocks() -> list[float]:
            others = map(cpu_s, (router.router_pids, router.envoy_pids, pods_pids))
            return [*others, time.process_time(), time.monotonic()]

        before = clocks()
        yield
        router_s, envoy_s, pods_s, client_s, wall_s = map(sub, clocks(), before)
        self.router_s += router_s
        self.envoy_s += envoy_s
        self.pods_s += pods_s
        self.client_s += client_s
        self.wall_s += wall_s


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def unstreamed(
        self, router: Running, requests: Iterable[Prepared], concurrency: int = CONCURRENCY
    ) -> list[Result]:
        unsent, results = iter(requests), []

        async def keep_sending() -> None:
            for request in unsent:
                results.append(await self.send(router, request, Result(0), streamed=False))

        await asyncio.gather(*(keep_sending() for _ in range(concurrency)))
        return results

    async def without_fail(
        self, router: Running, requests: Iterable[Prepared], concurrency: int = CONCURRENCY
    ) -> None:
        for result in await self.unstreamed(router, requests, concurrency):
            if result.error:
                raise InputError(f"{router.name} failed a request: {result.error}")

    async def streamed(self, router: Running, requests: Sequence[Prepared]) -> list[Result]:
        """They start one after another, and then all run at once."""
        async with asyncio.TaskGroup() as group:
            streams = []
            for request in requests:
                sending = self.send(router, request, Result(0), streamed=True)
                streams.append(group.create_task(sending))
                await asyncio.sleep(_STREAM_GAP_S)
        return [stream.result() for stream in streams]

    async def send(
        self, router: Running, request: Prepared, result: Result, *, streamed: bool
    ) -> Result:
        """Fills in `result` as the answer comes."""
        url = router.urls[request.prefix % len(router.urls)] + PATHS["chat"]
        sender = Sender(self._session, url, ClientSettings(streamed=streamed), lambda _: None)
        await sender.send(request.body, time.monotonic(), result)
        return result


@asynccontextmanager
async def open_client(timeout_s: float = 300) -> AsyncIterator[Client]:
    async with client_session(ClientSettings(timeout_s=timeout_s)) as session:
        yield Client(session)


async def idle_meters(routers: Sequence[Running], wait_s: float) -> dict[str, Meter]:
    meters = {router.name: Meter() for router in routers}

    async def watch(router: Running) -> None:
        with meters[router.name].reading(router):
            await asyncio.sleep(wait_s)

    await asyncio.gather(*map(watch, routers))
    return meters
