"""Background tasks that cannot die unseen: each fault is logged and counted."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeAlias

from picker.faults import note_fault, surviving

MIN_BACKOFF_S = 0.1
MAX_BACKOFF_S = 5.0

Work: TypeAlias = Callable[[], Awaitable[None]]


def supervise(work: Work) -> asyncio.Task[None]:
    """Runs a loop until it returns or is cancelled, and starts it again after each fault."""
    name = getattr(work.func if isinstance(work, partial) else work, "__qualname__", "a loop")
    return asyncio.create_task(_keep_running(work, f"running {name}"))


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Runs a job once. Its fault is noted at once, and not only when the task is collected."""
    task = asyncio.create_task(work)
    name = getattr(work, "__qualname__", "a job")
    task.add_done_callback(partial(_note_ending, f"running {name}"))
    return task


async def _keep_running(work: Work, step: str) -> None:
    backoff_s = MIN_BACKOFF_S
    task = asyncio.current_task()
    assert task is not None
    while True:
        started_s = time.monotonic()
        try:
            with surviving(step):
                return await work()
        except asyncio.CancelledError:
            if task.cancelling():
                raise
            note_fault(RuntimeError(), f"{step}, which awaited something that was cancelled")
        if task.cancelling():  # The fault came as it unwound.
            return None
        if time.monotonic() - started_s > MAX_BACKOFF_S:
            backoff_s = MIN_BACKOFF_S
        await asyncio.sleep(backoff_s)
        backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)


def _note_ending(step: str, task: asyncio.Task[None]) -> None:
    if not task.cancelled() and isinstance(error := task.exception(), Exception):
        note_fault(error, step)
