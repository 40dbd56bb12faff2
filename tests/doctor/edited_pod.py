"""A simulated pod behind a proxy that rewrites what passes, for flags that the pod lacks."""

import contextlib

import aiohttp
from aiohttp import web

from tests.support.chats import pod


class EditedPod:
    """`request` and `reply` take a path and a body, and return the body to pass on."""

    def __init__(self, *, request=None, reply=None, ssl_context=None, **settings):
        self.pod = pod(**settings)
        self._edit_request = request or (lambda _, body: body)
        self._edit_reply = reply or (lambda _, body: body)
        self._ssl_context = ssl_context
        self._open = contextlib.AsyncExitStack()

    async def start(self):
        await self._open.enter_async_context(self.pod)
        self._session = await self._open.enter_async_context(aiohttp.ClientSession())
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await runner.setup()
        self._open.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=self._ssl_context).start()
        self.endpoint = f"127.0.0.1:{runner.addresses[0][1]}"

    async def stop(self):
        await self._open.aclose()

    async def _handle(self, request):
        body = self._edit_request(request.path, await request.read())
        url = self.pod.url + request.path
        async with self._session.request(request.method, url, data=body) as reply:
            body = self._edit_reply(request.path, await reply.read())
            return web.Response(body=body, status=reply.status, content_type=reply.content_type)


def replacing(old, new):
    return lambda _, body: body.replace(old, new)
