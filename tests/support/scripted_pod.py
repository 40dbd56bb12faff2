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

    async def _handle(self, request):
        if "x-script" not in request.headers:
            return await super()._handle(request)
        self.requests.append(request.headers)
        plan, body = json.loads(request.headers["x-script"]), await request.read()
        response = web.StreamResponse(status=plan["status"], headers=plan["headers"])
        await response.prepare(request)
        for start, end in zip(plan["cuts"], [*plan["cuts"][1:], len(body)], strict=True):
            while start == plan["hold_at"] and not self.release.is_set():
                await asyncio.sleep(0.02)
            await response.write(body[start:end])
            await asyncio.sleep(0.002)  # Or Envoy would read two pieces as one.
        return response
