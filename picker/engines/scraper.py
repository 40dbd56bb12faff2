"""Reads one pod's metrics, one scrape at a time, and less often while it is idle."""

import errno
import logging
import time
from collections.abc import Callable

from picker.core import PodMetrics
from picker.engines import pod_api as _pod_api
from picker.engines.timer import Alarm
from picker.engines.intervals import Pace
from picker.engines.pod_api import PodApi, PodError, UnreachableError
from picker.engines.vllm import MetricsPage

# This process or its host is out of descriptors, local ports or memory.
_SHORTAGES = frozenset(
    {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.ENOBUFS, errno.ENOMEM}
)
# A timeout that fires this late shows that our event loop stood still, so the answer may be here.
_STALL_S = 0.25

_log = logging.getLogger(__name__)


def is_own_trouble(error: PodError, asked_at: float) -> bool:
    """Whether a read failed for a cause on our side, which says nothing about the pod."""
    if error.fault == "timeout":
        return time.monotonic() - asked_at > _pod_api.TIMEOUT_S + _STALL_S
    return isinstance(cause := error.__context__, OSError) and cause.errno in _SHORTAGES


class Scraper:
    def __init__(self, api: PodApi, pace: Pace) -> None:
        self.tried = False
        self.failures = 0
        self.error: PodError | None = None  # Of the last scrape.
        self.page: MetricsPage | None = None  # The last that was read.
        self.engines: frozenset[int] = frozenset()  # Of the last page that showed any.
        self.asked_at = 0.0
        self._api = api
        self._pace = pace
        self._alarm = Alarm()
        self._is_idle = False
        self._in_own_trouble = False

    @property
    def refusing(self) -> bool:
        return isinstance(self.error, UnreachableError)

    def hurry(self) -> None:
        if self.error is None:
            self._alarm.ring_by(self.asked_at + self._pace.hurried_s)

    def expect_work(self) -> None:
        if self._is_idle:
            self._is_idle = False
            self._alarm.ring_by(self._pace.due(self._pace.busy_s))

    async def run(self, on_scrape: Callable[[], None]) -> None:
        pace = self._pace
        backoff_s = None
        while True:
            self.asked_at = time.monotonic()
            try:
                page = await self._api.metrics()
            except PodError as error:
                self.failures += 1
                if is_own_trouble(error, self.asked_at):
                    self._note_own_trouble(error)
                    await self._alarm.wait(pace.due(pace.busy_s))
                    continue
                self.error, self._is_idle = error.with_traceback(None), False
                # A refusal costs the pod nothing, and it should be back in use without delay.
                wait_s = backoff_s = pace.busy_s if self.refusing else pace.backed_off_s(backoff_s)
            else:
                self._is_idle = _is_idle(page.total, self.page.total if self.page else page.total)
                self.page, self.engines = page, page.engines or self.engines
                self.error = backoff_s = None
                wait_s = pace.idle_s if self._is_idle else pace.busy_s
            self.tried, self._in_own_trouble = True, False
            on_scrape()
            await self._alarm.wait(pace.due(wait_s))

    def _note_own_trouble(self, error: PodError) -> None:
        if not self._in_own_trouble:
            self._in_own_trouble = True
            cause = "was stalled" if error.fault == "timeout" else "is out of sockets or memory"
            _log.warning("pod %s was not scraped, as the picker %s", self._api.pod, cause)


def _is_idle(now: PodMetrics, before: PodMetrics) -> bool:
    return not (now.running or now.waiting or now.prompt_tokens_total != before.prompt_tokens_total)
