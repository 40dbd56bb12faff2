"""Threads and a bounded queue for the requests of one size."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Final, TypeVar

_T = TypeVar("_T")

_MAX_REQUESTS: Final = 1024


class Lane:
    def __init__(self, name: str, *, threads: int, at_once: int = _MAX_REQUESTS) -> None:
        """`at_once` bounds the requests that are held decoded, as while a pod tokenises them."""
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=f"prompts-{name}")
        self._turns = asyncio.Semaphore(at_once)
        self._requests = 0

    @asynccontextmanager
    async def turn(self, wait_s: float) -> AsyncIterator[None]:
        """Raises `TimeoutError` if the wait and the block pass `wait_s`, or the queue is full."""
        if self._requests >= _MAX_REQUESTS:
            raise TimeoutError
        self._requests += 1
        try:
            async with asyncio.timeout(wait_s), self._turns:
                yield
        finally:
            self._requests -= 1

    async def run(self, work: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
