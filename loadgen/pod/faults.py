"""What can be made to go wrong in a running pod."""

import asyncio
from typing import Literal

import msgspec

# fail: 500. refuse: 401. garble: 200, with a body that means nothing. hang: until switched off.
RouteFault = Literal["ok", "fail", "refuse", "garble", "hang"]
# drop: not sent, but kept for replay. lose: not kept either. cut: the sockets are closed.
EventFault = Literal["ok", "drop", "lose", "corrupt", "cut"]


class Switches(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    requests: RouteFault = "ok"
    metrics: RouteFault = "ok"
    tokenize: RouteFault = "ok"
    models: RouteFault = "ok"
    health: RouteFault = "ok"
    events: EventFault = "ok"
    cached_tokens: Literal["ok", "omit"] = "ok"
    streams: Literal["ok", "error"] = "ok"  # error: status 200, and then an error event
    queue: Literal["ok", "full"] = "ok"  # full: 503, as past `max_num_queued_reqs`


_SWITCH_OF_PATH = {
    "/v1/completions": "requests",
    "/v1/chat/completions": "requests",
    "/v1/responses": "requests",
    "/v1/messages": "requests",
    "/v1/embeddings": "requests",
    "/metrics": "metrics",
    "/tokenize": "tokenize",
    "/v1/chat/completions/render": "tokenize",
    "/v1/models": "models",
    "/health": "health",
}


class Faults:
    def __init__(self) -> None:
        self.switches = Switches()
        self._changed = asyncio.Event()

    def switch(self, changes: dict[str, object]) -> None:
        self.switches = msgspec.convert(msgspec.structs.asdict(self.switches) | changes, Switches)
        self._changed.set()
        self._changed.clear()

    async def meet(self, path: str) -> RouteFault:
        """The fault on this route, once it has stopped hanging."""
        if not (name := _SWITCH_OF_PATH.get(path)):
            return "ok"
        fault: RouteFault
        while (fault := getattr(self.switches, name)) == "hang":
            await self._changed.wait()
        return fault
