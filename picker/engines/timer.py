"""A timer that a polling loop sleeps on, and that others can bring forward."""

import asyncio
import math
import time


class Timer:
    """A sleep with a movable end. It costs one event-loop timer however often that is moved."""

    def __init__(self) -> None:
        self._due = math.inf
        self._handle: asyncio.TimerHandle | None = None
        self._fired = asyncio.Event()

    def fire_by(self, due: float) -> None:
        """Ends the current wait, or else the next, no later than `due` on the monotonic clock."""
        if due < self._due:
            if self._handle:
                self._handle.cancel()
            self._due, delay_s = due, max(0.0, due - time.monotonic())
            self._handle = asyncio.get_running_loop().call_later(delay_s, self._fired.set)

    async def wait(self, due: float = math.inf) -> None:
        self.fire_by(due)
        await self._fired.wait()
        self._fired.clear()
        self._due = math.inf
