"""Stopping without cutting an answer."""

import asyncio
import logging
import time
from collections.abc import Callable

from picker.envoy import ManagedEnvoy
from picker.extproc import OWN_ENVOY_HEALTH
from picker.extproc.transports import READINESS_NAMES, Transport
from picker.tasks import spawn

_log = logging.getLogger(__name__)

_TICK_S = 0.1
# A gateway goes on sending for a moment after we turn unready.
_QUIET_S = 1.0
# After this long new requests are refused, or steady traffic would keep a drain going.
_TAKING_S = 5.0


async def drain(
    transport: Transport,
    envoy: ManagedEnvoy | None,
    timeout_s: float,
    is_hurried: Callable[[], bool],
) -> bool:
    """Takes new requests for a few seconds, and then returns whether the open ones ended."""
    await transport.set_health(READINESS_NAMES, False)
    _log.info("draining for up to %g s; signal again to stop at once", timeout_s)
    started_s = time.monotonic()
    closing: asyncio.Task[None] | None = None
    while not is_hurried() and (waited_s := time.monotonic() - started_s) < timeout_s:
        quiet = min(waited_s, transport.idle_s) >= _QUIET_S
        idle = quiet and await _open_answers(transport, envoy) == 0
        # Only once the ports are closed, or a request could arrive as we stop.
        if idle and closing:
            break
        if closing is None and (idle or waited_s >= min(_TAKING_S, timeout_s / 2)):
            closing = spawn(transport.refuse_new_streams(timeout_s))
        if closing and not (envoy and await envoy.refuse_new_clients()):
            # An Envoy that runs apart then sends new requests on without us.
            await transport.set_health([OWN_ENVOY_HEALTH], False)
        await asyncio.sleep(_TICK_S)
    else:
        if (cut := await _open_answers(transport, envoy)) != 0:
            _log.error(
                "answers cut by %s: %s",
                "a second signal" if is_hurried() else "--drain-timeout",
                cut or "an unknown number, as Envoy does not say",
            )
        idle = cut == 0
    await transport.stop()
    if closing:
        await asyncio.wait([closing], timeout=_QUIET_S)
    return idle


async def _open_answers(transport: Transport, envoy: ManagedEnvoy | None) -> int | None:
    """Our Envoy can hold requests that have no ext-proc stream. None if it does not say."""
    in_envoy = await envoy.open_answers() if envoy else 0
    streams = transport.open_streams
    return (streams or None) if in_envoy is None else max(in_envoy, streams)
