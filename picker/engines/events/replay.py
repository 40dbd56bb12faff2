"""One exchange with a pod's replay socket."""

import asyncio
from collections.abc import Callable
from typing import Literal, TypeAlias

import zmq

from picker.engines.engine import EventReader
from picker.engines.events.sockets import Sockets

TIMEOUT_S = 1.0
# The timeout is counted in steps, so that a stall of our own loop is not blamed on the pod.
_STEPS = 10

OnBatch: TypeAlias = Callable[[int, bytes], bool]  # Takes a sequence number and a payload.
Ending: TypeAlias = Literal["complete", "cut_short", "unanswered"]


async def replay(
    sockets: Sockets, endpoint: str, reader: EventReader, first: int, on_batch: OnBatch
) -> Ending:
    """Hands over each batch from `first` on, for as long as `on_batch` returns true."""
    ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
    answered = False
    quiet_steps = 0

    def on_message(frames: list[bytes]) -> None:
        nonlocal answered, quiet_steps
        if ending.done():
            return
        answered, quiet_steps = True, 0
        if (batch := reader.unframe_replayed(frames)) is None:
            ending.set_result("cut_short")
        elif batch[0] is None:
            ending.set_result("complete")
        elif not on_batch(batch[0], batch[1]):
            ending.set_result("cut_short")

    socket = None
    try:
        # A socket of its own, so that the tail of an abandoned exchange cannot reach this one.
        socket = sockets.open(zmq.DEALER, on_message, ipv6=endpoint.startswith("["))
        socket.connect(f"tcp://{endpoint}")
        socket.send_multipart(reader.replay_request(first), zmq.NOBLOCK)
        while not ending.done() and quiet_steps < _STEPS:
            quiet_steps += 1
            await asyncio.wait([ending], timeout=TIMEOUT_S / _STEPS)
    except zmq.ZMQError:
        return "unanswered"
    finally:
        if socket is not None:
            sockets.close(socket)
    if ending.done():
        return ending.result()
    return "cut_short" if answered else "unanswered"
