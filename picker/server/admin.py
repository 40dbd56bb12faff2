"""The read-only routes on the metrics port."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from picker.doctor import Status, render_status

_STATUS_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    "x-content-type-options": "nosniff",
}


@asynccontextmanager
async def serve_admin_routes(
    listener: socket.socket,
    metrics_page: Callable[[], Awaitable[bytes]],
    why_not_ready: Callable[[], Awaitable[str | None]],
    status: Callable[[], Awaitable[Status | None]],
) -> AsyncIterator[None]:
    async def metrics(_: web.Request) -> web.Response:
        headers = {"content-type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=await metrics_page(), headers=headers)

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        cause = await why_not_ready()
        return web.Response(status=503 if cause else 200, text=f"{cause or 'ok'}\n")

    async def known_status() -> Status:
        if (known := await status()) is None:
            raise web.HTTPServiceUnavailable(text="no worker answers\n", headers={"refresh": "2"})
        return known

    async def status_page(request: web.Request) -> web.Response:
        page = render_status(await known_status(), paused="paused" in request.query)
        return web.Response(text=page, content_type="text/html", headers=_STATUS_HEADERS)

    async def status_json(_: web.Request) -> web.Response:
        body = msgspec.json.encode(await known_status())
        return web.Response(body=body, content_type="application/json", headers=_STATUS_HEADERS)

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)]
    )
    app.add_routes([web.get("/status", status_page), web.get("/status.json", status_json)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


@dataclass(frozen=True, slots=True)
class _Alone(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


async def render_page(families: Iterable[Metric]) -> bytes:
    """The metrics page, one family at a time, so that a large pool's holds up no request."""
    parts = []
    for family in families:
        parts.append(generate_latest(_Alone(family)))
        await asyncio.sleep(0)
    return b"".join(parts)
