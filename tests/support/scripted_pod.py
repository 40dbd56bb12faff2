"""A pod whose answers a test spells out."""

import asyncio
import json

from aiohttp import web

from tests.support.background import MirrorPod


def script(*, cuts=(), hold_at=None, status=200, streamed=False, **headers):
    """The request headers that have the body come back cut at these offsets."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers["content-type"] = "text/event-stream" if streamed else "application/json"
    plan = {"cuts": sorted({0, *cuts, hold_at or 0}), "hold_at": hold_at, "status": status}
    return {"x-script": json.dumps(plan | {"headers": headers})}


class ScriptedPod(MirrorPod):
    """At `hold_at` it waits for `release`."""

    answer = None  # In place of the request's body.
    _waiting = None

    async def _released(self):
        """Thousands of streams share one poll."""

        async def poll():
            while not self.release.is_set():
                await asyncio.sleep(0.02)

        if self._waiting is None or self._waiting.done():
            self._waiting = asyncio.create_task(poll())
        await asyncio.shield(self._waiting)

    async def _handle(self, request):
        if "x-script" not in request.headers:
            return await super()._handle(request)
        self.requests.append(request.headers)
        plan, body = json.loads(request.headers["x-script"]), await request.read()
        body = self.answer or body
        response = web.StreamResponse(status=plan["status"], headers=plan["headers"])
        await response.prepare(request)
        for start, end in zip(plan["cuts"], [*plan["cuts"][1:], len(body)], strict=True):
            if start == plan["hold_at"]:
                await self._released()
            await response.write(body[start:end])
            await asyncio.sleep(0.002)  # Or Envoy would read two pieces as one.
        return response
