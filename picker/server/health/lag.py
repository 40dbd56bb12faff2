"""How far behind the event loop runs, as it does under a CPU limit or a flood."""

import asyncio
import math
import time
from collections.abc import Callable

_TICK_S = 0.1
# Past this delay, reading a prompt would cost the requests behind it more than its hit saves.
_BEHIND_S = 0.25
# Past this twice in a row, even picking by load is more than the CPU can do. Once is only a pause.
_SWAMPED_S = 1.0


class LoopLag:
    """Measured by how late a steady timer fires."""

    def __init__(self, observe: Callable[[float], None] = lambda _: None) -> None:
        self._observe = observe
        self._due_s = math.inf
        self._last_late_s = -math.inf
        self._lags_s = (0.0, 0.0)  # The last two, the newer first.

    async def run(self) -> None:
        while True:
            self._due_s = time.monotonic() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self.note(max(0.0, time.monotonic() - self._due_s))

    def note(self, lag_s: float) -> None:
        self._observe(lag_s)
        self._lags_s = lag_s, self._lags_s[0]
        if lag_s > _BEHIND_S:
            self._last_late_s = time.monotonic()

    @property
    def is_behind(self) -> bool:
        return max(self._lags_s[0], time.monotonic() - self._due_s) > _BEHIND_S

    @property
    def is_swamped(self) -> bool:
        return min(self._lags_s) > _SWAMPED_S

    def was_behind_since(self, moment_s: float) -> bool:
        return self.is_behind or self._last_late_s >= moment_s
