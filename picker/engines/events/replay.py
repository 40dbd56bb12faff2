"""One exchange with a pod's replay socket."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto

import zmq

from picker.engines.events.sockets import Sockets

PATIENCE_S = 1.0
# Patience is spent in steps, so that a stall of our own loop is not blamed on the pod.
_STEPS = 10
_END = b"\xff" * 8


class Ending(Enum):
    COMPLETE = auto()
    CUT_SHORT = auto()
    UNANSWERED = auto()


async def replay(
    sockets: Sockets, endpoint: str, first: int, on_batch: Callable[[int, bytes], bool]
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
        # Newer releases put the topic first; the last two frames are the same in all.
        if len(frames) < 2 or len(frames[-2]) != 8:
            ending.set_result(Ending.CUT_SHORT)
        elif frames[-2] == _END:
            ending.set_result(Ending.COMPLETE)
        elif not on_batch(int.from_bytes(frames[-2]), frames[-1]):
            ending.set_result(Ending.CUT_SHORT)

    socket = None
    try:
        # A socket of its own, so that the tail of an abandoned exchange cannot reach this one.
        socket = sockets.open(zmq.DEALER, on_message, ipv6=endpoint.startswith("["))
        socket.connect(f"tcp://{endpoint}")
        socket.send_multipart([b"", first.to_bytes(8)], zmq.NOBLOCK)
        while not ending.done() and quiet_steps < _STEPS:
            quiet_steps += 1
            await asyncio.wait([ending], timeout=PATIENCE_S / _STEPS)
    except zmq.ZMQError:
        return Ending.UNANSWERED
    finally:
        if socket is not None:
            sockets.close(socket)
    if ending.done():
        return ending.result()
    return Ending.CUT_SHORT if answered else Ending.UNANSWERED
