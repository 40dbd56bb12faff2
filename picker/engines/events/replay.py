"""One exchange with a pod's replay socket."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeAlias

from picker.engines.engine import EventReader, Frames
from picker.engines.events.connection import dial
from picker.engines.events.sockets import Sockets

TIMEOUT_S = 1.0
# The timeout is counted in steps, so that a stall of our own loop is not blamed on the pod.
_STEPS = 10

Address: TypeAlias = tuple[str, int]  # A host and a port.
OnBatch: TypeAlias = Callable[[int, bytes], bool]  # Takes a sequence number and a payload.
Ending: TypeAlias = Literal["complete", "cut_short", "unanswered"]


async def replay(
    sockets: Sockets, address: Address, reader: EventReader, first: int, on_batch: OnBatch
) -> Ending:
    """Hands over each batch from `first` on, for as long as `on_batch` returns true."""
    ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
    answered = False
    quiet_steps = 0

    def on_message(frames: Frames) -> None:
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

    async def ask() -> None:
        while not answered:
            # A connection of its own, so that the tail of an abandoned exchange cannot reach it.
            with suppress(OSError):
                async with dial(*address, b"DEALER", reader.replay_request(first)) as connection:
                    await sockets.read(connection, on_message)
            await asyncio.sleep(TIMEOUT_S / _STEPS)

    async with asyncio.TaskGroup() as group:
        asking = group.create_task(ask())
        while not ending.done() and quiet_steps < _STEPS:
            quiet_steps += 1
            await asyncio.wait([ending], timeout=TIMEOUT_S / _STEPS)
        asking.cancel()
    if ending.done():
        return ending.result()
    return "cut_short" if answered else "unanswered"
