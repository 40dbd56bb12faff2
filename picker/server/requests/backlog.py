"""Work that no client waits for. Done in batches it costs less, as the CPU's caches stay warm."""

import asyncio
from collections.abc import Callable

_DELAY_S = 0.05
# Bounds both the pause that a batch makes and the prompts that wait in it.
_MAX_BATCH = 16


class Backlog:
    def __init__(self) -> None:
        self._jobs: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        if len(self._jobs) >= _MAX_BATCH:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_DELAY_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        jobs, self._jobs, self._timer = self._jobs, [], None
        for job in jobs:
            job()
