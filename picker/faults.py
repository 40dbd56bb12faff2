"""Logs each kind of fault of ours once, and without its message, which could quote a prompt."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_log = logging.getLogger(__name__)
_logged: set[tuple[str, type]] = set()
_counters: list[Callable[[], None]] = []


def note_fault(error: Exception, step: str) -> None:
    """Logs a fault, and counts it within `counting_faults`. `step` is one of a fixed few."""
    for count in _counters:
        count()
    if (step, type(error)) not in _logged:
        _logged.add((step, type(error)))
        where = "".join(traceback.format_tb(error.__traceback__))
        _log.error("%s while %s\n%s", type(error).__name__, step, where)


class surviving:
    """Notes a fault in the block, and carries on after it.

    A class, as a request enters several of these and `contextmanager` costs thrice as much.
    """

    def __init__(self, step: str) -> None:
        self._step = step

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, Exception):
            note_fault(error, self._step)
        return isinstance(error, Exception)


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
