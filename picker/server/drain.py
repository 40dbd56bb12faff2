"""Stopping without cutting an answer."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from picker.envoy import EnvoyAdmin
from picker.extproc import OWN_ENVOY_HEALTH
from picker.extproc.transports import READINESS_NAMES, Transport
from picker.tasks import spawn

_log = logging.getLogger(__name__)

_TICK_S = 0.1
# A gateway goes on sending for a moment after we turn unready.
_QUIET_S = 1.0
# After this long new requests are refused, or steady traffic would keep a drain going.
_TAKING_S = 5.0


class Activity(NamedTuple):
    idle_s: float  # Since an ext-proc stream was last open.
    open_answers: int | None  # That stopping would cut. None if Envoy does not say.


class Serving(Protocol):
    """What is drained: one picker, or the workers and their Envoy."""

    async def turn_unready(self) -> None: ...

    async def activity(self) -> Activity: ...

    async def refuse_new_requests(self, grace_s: float) -> bool:
        """Called again and again. Says whether the ports are closed."""

    async def stop(self) -> None: ...


async def drain(serving: Serving, timeout_s: float, is_hurried: Callable[[], bool]) -> bool:
    """Takes new requests for a few seconds, and then returns whether the open ones ended."""
    await serving.turn_unready()
    _log.info("draining for up to %g s; signal again to stop at once", timeout_s)
    started_s = time.monotonic()
    closing = closed = False
    while not is_hurried() and (waited_s := time.monotonic() - started_s) < timeout_s:
        idle_s, open_answers = await serving.activity()
        idle = min(waited_s, idle_s) >= _QUIET_S and open_answers == 0
        # Only once the ports are closed, or a request could arrive as we stop.
        if idle and closed:
            break
        if closing := closing or idle or waited_s >= min(_TAKING_S, timeout_s / 2):
            closed = await serving.refuse_new_requests(timeout_s)
        await asyncio.sleep(_TICK_S)
    else:
        if (cut := (await serving.activity()).open_answers) != 0:
            _log.error(
                "answers cut by %s: %s",
                "a second signal" if is_hurried() else "--drain-timeout",
                cut or "an unknown number, as Envoy does not say",
            )
        idle = cut == 0
    await serving.stop()
    return idle


class ServingPicker:
    """One picker's transport, and the admin socket of a sidecar Envoy if it has one."""

    def __init__(self, transport: Transport, envoy: EnvoyAdmin | None = None) -> None:
        self._transport, self._envoy = transport, envoy
        self._closing: asyncio.Task[None] | None = None

    async def turn_unready(self) -> None:
        await self._transport.set_health(READINESS_NAMES, False)

    async def activity(self) -> Activity:
        # Our Envoy can hold requests that have no ext-proc stream.
        in_envoy = await self._envoy.open_answers() if self._envoy else 0
        return Activity(self._transport.idle_s, max(in_envoy or 0, self._transport.open_streams))

    def close_port(self, grace_s: float) -> None:
        self._closing = self._closing or spawn(self._transport.refuse_new_streams(grace_s))

    async def refuse_new_requests(self, grace_s: float) -> bool:
        self.close_port(grace_s)
        # Our Envoy then sends new requests on without us, or to another worker.
        await self._transport.set_health([OWN_ENVOY_HEALTH], False)
        return True

    async def stop(self) -> None:
        await self._transport.stop()
        if self._closing:
            await asyncio.wait([self._closing], timeout=_QUIET_S)
