"""The read-only routes on the metrics port."""

from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4


def admin_app(
    metrics_page: Callable[[], bytes], why_not_ready: Callable[[], str | None]
) -> web.Application:
    async def metrics(_: web.Request) -> web.Response:
        headers = {"content-type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=metrics_page(), headers=headers)

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        cause = why_not_ready()
        return web.Response(status=503 if cause else 200, text=f"{cause or 'ok'}\n")

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)]
    )
    return app
