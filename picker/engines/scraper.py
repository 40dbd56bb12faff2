"""The loop that scrapes one pod's metrics, less often while the pod is idle."""

import logging
import time
from collections.abc import Callable

from picker.core import PodMetrics
from picker.engines.engine import MetricsPage
from picker.engines.intervals import Intervals
from picker.engines.pod_api import LocalError, PodApi, PodError
from picker.engines.timer import Timer

_log = logging.getLogger(__name__)


class Scraper:
    """One pod's scrape loop, and the result of its last scrape."""

    def __init__(self, api: PodApi, intervals: Intervals) -> None:
        self.tried = False
        self.failures = 0
        self.error: PodError | None = None  # Of the last scrape.
        self.page: MetricsPage | None = None  # The last that was read.
        self.asked_at = 0.0
        self._api = api
        self._intervals = intervals
        self._timer = Timer()
        self._is_idle = False

    @property
    def refusing(self) -> bool:
        """Whether the port takes no connection, so that requests would fail too."""
        return self.error is not None and self.error.fault == "refused"

    def scrape_soon(self) -> None:
        if self.error is None:
            self._timer.fire_by(self.asked_at + self._intervals.shortest_s)

    def expect_work(self) -> None:
        if self._is_idle:
            self._is_idle = False
            self._timer.fire_by(self._intervals.due(self._intervals.busy_s))

    async def run(self, on_scrape: Callable[[], None]) -> None:
        intervals = self._intervals
        backoff_s, failed_locally = None, False
        while True:
            self.asked_at = time.monotonic()
            try:
                page = await self._api.metrics()
            except LocalError as error:
                self.failures += 1
                if not failed_locally:
                    _log.warning("pod %s was not scraped, as %s", self._api.pod, error)
                failed_locally = True
                await self._timer.wait(intervals.due(intervals.busy_s))
                continue
            except PodError as error:
                self.failures += 1
                self.error, self._is_idle = error.with_traceback(None), False
                # A refusal costs the pod nothing, and it should be back in use without delay.
                backoff_s = intervals.busy_s if self.refusing else intervals.backed_off_s(backoff_s)
                wait_s = backoff_s
            else:
                self._is_idle = _is_idle(page.total, self.page.total if self.page else page.total)
                self.page = page
                self.error = backoff_s = None
                wait_s = intervals.idle_s if self._is_idle else intervals.busy_s
            self.tried, failed_locally = True, False
            on_scrape()
            await self._timer.wait(intervals.due(wait_s))


def _is_idle(now: PodMetrics, before: PodMetrics) -> bool:
    return not (now.running or now.waiting or now.prompt_tokens_total != before.prompt_tokens_total)
