"""Servers on a loop of their own, so that a test can block while they answer."""

import asyncio
import contextlib
import gzip
import hashlib
import threading

from aiohttp import web


@contextlib.contextmanager
def in_background(*servers):
    """Yields a function that runs a coroutine beside the servers."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(120)

    try:
        for server in servers:
            run(server.start())
        yield run
    finally:
        for server in servers:
            run(server.stop())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def endpoints(pods):
    return ",".join(pod.endpoint for pod in pods)


class MirrorPod:
    """No vLLM: it returns the body that it got, in the way that `x-behave` asks."""

    def __init__(self, ssl_context=None):
        self.requests = []
        self.release = threading.Event()
        self._ssl_context = ssl_context

    async def start(self):
        app = web.Application(client_max_size=1 << 27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, auto_decompress=False, shutdown_timeout=0.05
        )
        await self._runner.setup()
        site = web.TCPSite(
            self._runner, "127.0.0.1", 0, backlog=4096, ssl_context=self._ssl_context
        )
        await site.start()
        self.endpoint = f"127.0.0.1:{self._runner.addresses[0][1]}"

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        if "x-request-id" not in request.headers:  # the picker's own probes
            return web.Response(status=404)
        self.requests.append(request.headers)
        if request.headers.get("upgrade") == "websocket":
            socket = web.WebSocketResponse()
            await socket.prepare(request)
            async for message in socket:
                await socket.send_str(message.data)
            return socket
        body = await request.read()
        headers = {"x-pod": self.endpoint, "x-sha256": hashlib.sha256(body).hexdigest()}
        match request.headers.get("x-behave"):
            case "fail":
                return web.Response(status=500)
            case "reset":
                request.transport.abort()
            case "gzip":
                body, headers["content-encoding"] = gzip.compress(body), "gzip"
            case "stream":
                return await self._stream(request, headers)
        return web.Response(body=body, headers=headers)

    async def _stream(self, request, headers):
        response = web.StreamResponse(headers=headers | {"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: first\n\n")
        while not self.release.is_set():
            await asyncio.sleep(0.1)
        await response.write(b"data: [DONE]\n\n")
        return response
