"""Logs each kind of fault of ours once, and without its message, which could quote a prompt."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any


class FaultLog:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged: set[tuple[str, type]] = set()

    def note(self, error: Exception, step: str) -> None:
        """`step` is one of a fixed few, such as "picking a pod"."""
        if (step, type(error)) not in self._logged:
            self._logged.add((step, type(error)))
            where = "".join(traceback.format_tb(error.__traceback__))
            self._log.error("%s while %s\n%s", type(error).__name__, step, where)


_process_log = FaultLog(logging.getLogger(__name__))
_counters: list[Callable[[], None]] = []


def note_fault(error: Exception, step: str) -> None:
    """Logs a fault from anywhere in the process, and counts it within `counting_faults`."""
    for count in _counters:
        count()
    _process_log.note(error, step)


@contextlib.contextmanager
def surviving(step: str) -> Iterator[None]:
    """Notes a fault in the block, and carries on after it."""
    try:
        yield
    except Exception as error:
        note_fault(error, step)


@contextlib.contextmanager
def counting_faults(count: Callable[[], None]) -> Iterator[None]:
    """Calls `count` for each noted fault, and notes those that reach the running event loop.

    Those come from timers, callbacks and tasks that nobody awaits. The loop's own handler would
    log their messages, and the callback's arguments too.
    """
    loop = asyncio.get_running_loop()
    usual_handler = loop.get_exception_handler()
    loop.set_exception_handler(_note_uncaught)
    _counters.append(count)
    try:
        yield
    finally:
        _counters.remove(count)
        loop.set_exception_handler(usual_handler)


def _note_uncaught(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    if not isinstance(error, Exception):
        loop.default_exception_handler(context)
        return
    names = (frame.f_code.co_qualname for frame, _ in traceback.walk_tb(error.__traceback__))
    callback = next((name for name in names if not name.endswith("Handle._run")), "a callback")
    note_fault(error, f"running {callback}")
