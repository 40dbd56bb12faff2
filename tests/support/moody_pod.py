"""A pod whose mood a test sets. It guards the same paths with its key as vLLM does."""

import asyncio
import json

from aiohttp import web

from tests.support.background import MirrorPod

FIRST, LAST = b'data: {"choices":[{"text":"a"}]}\n\n', b"data: [DONE]\n\n"
ERROR = {"error": {"message": "a private prompt", "type": "InternalServerError", "code": 500}}


class MoodyPod(MirrorPod):
    """`mood` is ok, full or stream-error. A body that holds `poison` fails on any pod."""

    def __init__(self, key=None, models=(), max_model_len=None):
        super().__init__()
        self.models, self.max_model_len, self.metrics = models, max_model_len, None
        self.key, self.mood, self.bodies, self.stored, self.schema = key, "ok", [], set(), None

    async def _handle(self, request):
        is_guarded = self.key and request.path.startswith(("/v1", "/v2"))
        if is_guarded and request.headers.get("authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        body = await request.read()
        if "x-request-id" in request.headers and request.path != "/v1/models":
            self.requests.append(request.headers)
            self.bodies.append(body)
        if request.path == "/openapi.json" and self.schema:
            return web.json_response(self.schema)
        if request.path.startswith("/v1/responses"):
            return self._responses(request, body)
        if request.path == "/metrics" and self.metrics:
            return web.Response(text=self.metrics)
        if request.method == "GET":
            is_known = request.path in ("/health", "/version", "/v1/models")
            listed = [{"id": name, "max_model_len": self.max_model_len} for name in self.models]
            return web.json_response({"data": listed}, status=200 if is_known else 404)
        if self.models and not any(
            name.encode() in body.replace(b"\0", b"") for name in self.models
        ):
            return web.json_response({}, status=404)
        if self.mood == "full" or b"too many" in body:
            return web.json_response(ERROR, status=503)
        if b'"stream": true' in body:
            return await self._events(request, body)
        status = 500 if b"poison" in body else 200
        return web.json_response({}, status=status, headers={"x-pod": self.endpoint})

    def _responses(self, request, body):
        wanted = json.loads(body).get("previous_response_id") if body else request.path[14:]
        if wanted and wanted not in self.stored:
            return web.json_response({}, status=404)
        self.stored.add(new := f"resp_{self.endpoint[10:]}_{len(self.stored)}")
        return web.json_response({"id": new})

    async def _events(self, request, body):
        headers = {"content-type": "text/event-stream", "x-pod": self.endpoint}
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        if self.mood == "stream-error" or b"poison" in body:
            await response.write(b"data: %s\n\n" % json.dumps(ERROR).encode())
        else:
            await response.write(FIRST)
            while b"held" in body and not self.release.is_set():
                await asyncio.sleep(0.02)
        await response.write(LAST)
        return response
