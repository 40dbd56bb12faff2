"""A sleep that can be brought forward, and costs one timer however often that is asked."""

import asyncio
import time


class Alarm:
    def __init__(self) -> None:
        self._due: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._ringing: asyncio.Future[None] | None = None

    def ring_by(self, due: float) -> None:
        """On the monotonic clock. With nobody waiting, it holds for the next wait."""
        if self._due is None or due < self._due:
            self._due = due
            self._set_timer()

    async def wait(self, due: float | None = None) -> None:
        if due is not None:
            self.ring_by(due)
        self._ringing = asyncio.get_running_loop().create_future()
        self._set_timer()
        try:
            await self._ringing
        finally:
            self._due = self._ringing = None
            self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._ringing is not None and self._due is not None:
            delay_s = max(0.0, self._due - time.monotonic())
            self._timer = self._ringing.get_loop().call_later(delay_s, self._ring)

    def _ring(self) -> None:
        if self._ringing is not None and not self._ringing.done():
            self._ringing.set_result(None)
