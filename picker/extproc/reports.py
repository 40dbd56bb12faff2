"""Brings our own Envoy's reports to the requests that they are about.

A response's last report comes on another connection than its request's stream, and so can be read
after that stream's end. If none comes, the client left before the response ended.
"""

import asyncio
import math
import time
from typing import Protocol

from picker.extproc.events import Report, ResponseStarted
from picker.extproc.own_envoy import read_report

_GRACE_S = 0.25
_MAX_GRACES = 100
# A report that trails its stream's end by this much shows that others are queueing behind it.
_LATE_REPORT_S = 0.05


class ResponseHandler(Protocol):
    def response_started(self, response: ResponseStarted) -> None: ...

    def response_data(self, data: bytes) -> None: ...

    def close(self, *, completed: bool) -> None:
        """Called at the response's end and again at the stream's; the first call counts."""


class ReportInbox:
    """The requests whose last report has yet to come, by their keys."""

    def __init__(self) -> None:
        self._handlers: dict[bytes, ResponseHandler] = {}
        self._stream_ended_s: dict[bytes, float] = {}
        self._late_report_s = -math.inf  # When the last late one was read.

    def expect(self, key: bytes, handler: ResponseHandler) -> None:
        self._handlers[key] = handler

    def take(self, report: Report) -> None:
        if handler := self._handlers.get(report.key):
            now_s = time.monotonic()
            if now_s - self._stream_ended_s.get(report.key, now_s) > _LATE_REPORT_S:
                self._late_report_s = now_s
            if report.started:
                handler.response_started(report.started)
            handler.response_data(report.excerpt)
            if report.last:
                self._close(report.key, completed=True)

    def await_last(self, key: bytes | None) -> bool:
        """Called at a stream's end. Says whether a report is due, and so closes the handler."""
        if key is None or key not in self._handlers:
            return False
        self._stream_ended_s[key] = time.monotonic()
        self._wait(key, _MAX_GRACES)
        return True

    def _wait(self, key: bytes, graces: int) -> None:
        since_s = time.monotonic()

        def give_up() -> None:
            if key not in self._handlers:
                return
            is_behind = time.monotonic() - since_s > 1.5 * _GRACE_S or self._late_report_s > since_s
            if graces and is_behind:  # The report may lie unread.
                self._wait(key, graces - 1)
            else:
                self._close(key, completed=False)

        asyncio.get_running_loop().call_later(_GRACE_S, give_up)

    def _close(self, key: bytes, *, completed: bool) -> None:
        self._stream_ended_s.pop(key, None)
        self._handlers.pop(key).close(completed=completed)


INBOX = ReportInbox()


def take_report(message: bytes) -> None:
    INBOX.take(read_report(message))
