"""Routes under /simulated/, by which a test breaks a pod that runs in another process.

Each takes a POST with a JSON body. None has access control.

    faults         sets any of the `Switches` in faults.py, as in {"events": "drop"}
    forget         empties the cache, and sends no event
    evict-window   evicts so many `blocks` of a sliding-window group, and no others
    refuse         takes no connections for so many `seconds`
    restart        does the same, and loses the cache

A request with `"vllm_xargs": {"simulated_error": 1}` fails on any pod, with no switch set.
"""

from collections.abc import Callable
from typing import Annotated

import msgspec
from aiohttp import web

from loadgen.pod.api.chat import Json
from loadgen.pod.api.requests import refusing_malformed
from loadgen.pod.api.state import PodState


class _Outage(msgspec.Struct, forbid_unknown_fields=True):
    seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 0


class _Eviction(msgspec.Struct, forbid_unknown_fields=True):
    blocks: Annotated[int, msgspec.Meta(ge=1)] = 1


def control_routes(
    state: PodState, restart: Callable[[float], None], refuse: Callable[[float], None]
) -> list[web.RouteDef]:
    """`restart` and `refuse` begin an outage of so many seconds, once the answer has left."""

    async def faults(request: web.Request) -> web.Response:
        with refusing_malformed():
            state.switch(msgspec.json.decode(await request.read() or b"{}", type=Json))
        return web.json_response(msgspec.structs.asdict(state.faults.switches))

    async def forget(request: web.Request) -> web.Response:
        emptied = [runner.engine.reset(announced=False) for runner in state.runners]
        return web.json_response({"success": all(emptied)})

    async def evict_window(request: web.Request) -> web.Response:
        with refusing_malformed():
            eviction = msgspec.json.decode(await request.read() or b"{}", type=_Eviction)
        for runner in state.runners:
            runner.evict_window_blocks(eviction.blocks)
        return web.json_response({"success": True})

    async def outage(request: web.Request) -> web.Response:
        with refusing_malformed():
            seconds = msgspec.json.decode(await request.read() or b"{}", type=_Outage).seconds
        response = web.json_response({"success": True})
        response.force_close()
        await response.prepare(request)
        await response.write_eof()
        (restart if request.path.endswith("restart") else refuse)(seconds)
        return response

    return [
        web.post("/simulated/faults", faults),
        web.post("/simulated/forget", forget),
        web.post("/simulated/evict-window", evict_window),
        web.post("/simulated/restart", outage),
        web.post("/simulated/refuse", outage),
    ]
