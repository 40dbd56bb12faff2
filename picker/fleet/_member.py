"""Watches one pod of the pool: its metrics, its models, and where its events are."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from picker.core._observations import MetricsScraped, ModelsListed, Observation, ServedModel
from picker.fleet._endpoints import host_of
from picker.fleet._pod_api import PodApi, PodError, UnreachableError
from picker.fleet._pod_events import PodEvents
from picker.fleet._sockets import Sockets
from picker.fleet._sources import Source, parse_sources
from picker.fleet._status import EventsFault, PodStatus, ReadFault, Tally

SCRAPE_S = 0.5
DESCRIBE_S = 5.0
MAX_BACKOFF_S = 4.0
PROBE_TIMEOUT_S = 5.0

_log = logging.getLogger(__name__)


class Member:
    def __init__(
        self,
        pod: str,
        api: PodApi,
        sockets: Sockets,
        observe: Callable[[Observation], None],
        on_sources: Callable[["Member"], None],
    ) -> None:
        self.pod = pod
        self.host = host_of(pod)
        self.answered = False  # Whether `listed_sources` is the pod's word.
        self.listed_sources: dict[int, Source] | None = None
        self.refusing = False
        self.events_fault: EventsFault | None = None
        self._metrics_fault: ReadFault | None = None
        self._models_fault: ReadFault | None = None
        self._api = api
        self._observe = observe
        self._on_sources = on_sources
        self._tally: Tally = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._complaints: dict[str, str] = {}
        self._models: tuple[ServedModel, ...] | None = None
        self._may_have_changed = asyncio.Event()
        self._scraped = self._described = self._probed = False
        self._added_at = time.monotonic()
        self.events = PodEvents(pod, sockets, self._tally, observe, self._spawn, self._on_restart)
        self._spawn(self._keep_scraping())
        self._spawn(self._keep_describing())

    @property
    def probed(self) -> bool:
        self._probed = (
            self._probed
            or (self._scraped and self._described and self.events.settled)
            or time.monotonic() - self._added_at > PROBE_TIMEOUT_S
        )
        return self._probed

    def status(self) -> PodStatus:
        counts = {str(name): count for name, count in self._tally.items()}
        return PodStatus(
            metrics_fault=self._metrics_fault,
            models_fault=self._models_fault,
            events_fault=self.events_fault,
            refused_event_ports=tuple(self.events.refused_ports),
            can_replay=self.events.can_replay,
            events_connected=self.events.connected,
            **counts,
        )

    def stop(self) -> set[asyncio.Task[None]]:
        for task in self._tasks:
            task.cancel()
        return self._tasks

    def complain(self, subject: str, problem: str | None) -> None:
        """Logs a problem once, until it has gone or changed."""
        if problem is None:
            self._complaints.pop(subject, None)
        elif self._complaints.get(subject) != problem:
            self._complaints[subject] = problem
            _log.warning("pod %s: %s", self.pod, problem)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _on_restart(self) -> None:
        _log.info("pod %s restarted", self.pod)
        self._models = None
        self._may_have_changed.set()

    async def _keep_scraping(self) -> None:
        start_time: float | None = None
        start_time_seen_at = 0.0
        wait_s = SCRAPE_S
        failing = False
        while True:
            asked_at = time.monotonic()
            try:
                metrics = await self._api.metrics()
            except PodError as error:
                self._tally["scrape_failures"] += 1
                self.refusing = isinstance(error, UnreachableError)
                self._metrics_fault = error.fault
                self.complain("metrics", str(error))
                # A refusal costs the pod nothing, and it should be back in use without delay.
                backs_off = failing and not self.refusing
                wait_s = min(2 * wait_s, MAX_BACKOFF_S) if backs_off else SCRAPE_S
                failing = True
            else:
                self._metrics_fault = None
                if failing:
                    self._may_have_changed.set()
                wait_s, failing, self.refusing = SCRAPE_S, False, False
                if (latest := metrics.process_start_time) is not None:
                    if start_time is not None and latest != start_time:
                        self.events.process_replaced(latest, start_time_seen_at)
                        self._may_have_changed.set()
                    start_time, start_time_seen_at = latest, asked_at
                lacking = "/metrics shows no KV-cache usage" if metrics.kv_usage is None else None
                self.complain("metrics", lacking)
                self._observe(MetricsScraped(self.pod, metrics))
            self._scraped = True
            await asyncio.sleep(_jittered(wait_s))

    async def _keep_describing(self) -> None:
        sources_are_current = False
        retry_s = SCRAPE_S
        while True:
            # A publisher that has gone may be back on another port.
            if not sources_are_current or (self.listed_sources and not self.events.connected):
                sources_are_current = await self._find_sources()
            if await self._list_models() and sources_are_current:
                wait_s, retry_s = DESCRIBE_S, SCRAPE_S
            else:
                wait_s, retry_s = retry_s, min(2 * retry_s, MAX_BACKOFF_S)
            if self._described and "metrics" not in self._complaints:
                self.complain("event port", _why_unheard(self.events.refused_ports))
            self._described = True
            with suppress(TimeoutError):
                async with asyncio.timeout(_jittered(wait_s)):
                    await self._may_have_changed.wait()
                self._may_have_changed.clear()
                sources_are_current = False

    async def _find_sources(self) -> bool:
        try:
            self.listed_sources = parse_sources(await self._api.get("/kv_event_sources"), self.host)
            self.answered = is_current = True
        except PodError as error:
            # Releases before 0.32 lack the route.
            is_current = error.status is not None and error.status < 500
            if is_current:
                self.listed_sources = None
            self.answered |= error.status is not None
        self._on_sources(self)
        return is_current

    async def _list_models(self) -> bool:
        try:
            models = await self._api.models()
        except PodError as error:
            self._models_fault = error.fault
            if error.status is not None or "metrics" not in self._complaints:
                self.complain("models", str(error))
            return False
        self._models_fault = None
        self.complain("models", None)
        if models != self._models:
            self._models = models
            self._observe(ModelsListed(self.pod, models))
        return True


def _why_unheard(ports: list[int]) -> str | None:
    if not ports:
        return None
    return (
        f"no KV events on port {ports[0]}, so routing history stands in: "
        "start vLLM with --kv-events-config '{\"enable_kv_cache_events\":true}'"
    )


def _jittered(wait_s: float) -> float:
    return wait_s * random.uniform(0.8, 1.2)
