"""Long work is done a little at a time, so that requests are served in between."""

import asyncio
import time
from collections.abc import Iterator

TURN_S = 0.002


def in_turns(steps: Iterator[object]) -> None:
    """Takes steps until the turn is used up, and the rest in later turns of the loop."""
    if take_turn(steps):
        asyncio.get_running_loop().call_soon(in_turns, steps)


def take_turn(steps: Iterator[object]) -> bool:
    """Returns whether any may be left."""
    deadline_s = time.perf_counter() + TURN_S
    return any(time.perf_counter() > deadline_s for _ in steps)
