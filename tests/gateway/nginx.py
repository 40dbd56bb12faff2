"""A proxy that talks to the picker as NGINX Gateway Fabric 2.6 does, going by its source.

Each request gets a new gRPC connection. The headers are in `value`, with no pseudo-header and no
body modes. One message holds the body, and then the stream is half-closed. Of the replies only the
destination header is read, and the request goes there as the client sent it.
"""

import aiohttp
import grpc
from aiohttp import web

from picker.extproc import messages_pb2 as wire
from tests.support.protocol import extproc as proxy

_PROCESS = "/envoy.service.ext_proc.v3.ExternalProcessor/Process"


def messages(body=b"", headers=None):
    message = wire.ProxyMessage()
    message.request_headers.end_of_stream = not body
    for name, value in {"content-length": str(len(body)), **(headers or {})}.items():
        message.request_headers.headers.headers.add(key=name.lower().encode(), value=value.encode())
    return [message.SerializeToString(), *([proxy.body(body)] if body else [])]


class Nginx:
    """`fail_open_to` is the pod that serves when the picker names none. None is FailClose."""

    def __init__(self, picker, fail_open_to=None):
        """`picker` is its ext-proc address, which must be without TLS."""
        self._picker, self._fail_open_to = picker, fail_open_to

    async def start(self):
        app = web.Application(client_max_size=1 << 27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._session = aiohttp.ClientSession()
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def stop(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _handle(self, request):
        body, headers = await request.read(), dict(request.headers)
        pod = await self._ask(body, headers) or self._fail_open_to
        if pod in (None, "invalid-backend-ref"):
            return web.Response(status=500)
        url = f"http://{pod}{request.path_qs}"
        async with self._session.request(request.method, url, data=body, headers=headers) as answer:
            kind = {"content-type": answer.content_type}
            response = web.StreamResponse(status=answer.status, headers=kind)
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
        return response

    async def _ask(self, body, headers):
        host, _, port = self._picker.partition(":")
        sent = messages(body, headers | {"X-EPP-Host": host, "X-EPP-Port": port})
        pod, own_connection = None, [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(self._picker, own_connection) as channel:
            async for raw in channel.stream_stream(_PROCESS)(iter(sent)):
                reply = proxy.parse(raw)
                if proxy.phase_of(reply) == "immediate_response":
                    return None
                if proxy.phase_of(reply) == "request_headers":
                    pod = proxy.set_headers(reply).get("x-gateway-destination-endpoint", pod)
        return pod
