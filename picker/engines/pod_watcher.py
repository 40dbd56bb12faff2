"""The watch on one address of the pool: its metrics, its models, and where its events are."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import msgspec

from picker.core import MetricsScraped
from picker.discovery import PoolMember, host_of
from picker.engines.engine import MAX_RANKS, Engine, MetricsPage, PodSettings, Sources
from picker.engines.events import Observe, PodEvents, SilenceDetector, Sockets, StreamPosition
from picker.engines.intervals import Intervals
from picker.engines.pod_api import LocalError, PodApi, PodError
from picker.engines.ranks import Ranks
from picker.engines.scraper import Scraper
from picker.engines.status import (
    EVENTS_PROBLEMS,
    UNSUPPORTED_SPLIT,
    EventsFault,
    PodStatus,
    ReadFault,
)
from picker.engines.timer import Timer
from picker.tasks import Work, supervise

PROBE_TIMEOUT_S = 5.0

_log = logging.getLogger(__name__)


class _Position(msgspec.Struct, frozen=True):
    """How far a pod's events have been applied, for a replica that is handed our index."""

    identity: str | None
    process_start_time: float | None
    streams: dict[Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)], StreamPosition]


class PodWatcher:
    """The watcher of one address. It runs the scrape loop, and a loop that describes the pod.

    To describe is to read what seldom changes: the pod's models, engine and event sockets.
    """

    def __init__(
        self,
        api: PodApi,
        listing: PoolMember,
        ranks: Ranks,
        sockets: Sockets,
        intervals: Intervals,
        observe: Observe,
        *,
        on_layout: Callable[["PodWatcher"], None],
        on_refusal: Callable[[], None],
        hold_events: bool,
    ) -> None:
        """`on_layout` hears of new ranks or sources; `on_refusal`, of one starting or ending."""
        self.pod = api.pod
        self.host = host_of(api.pod)
        self.listing = listing
        self.port_rank: int | None = None  # Set if its pod has a port for each rank.
        self.answered = False  # Whether `listed_sources` is the pod's word.
        self.listed_sources: Sources | None = None
        self.scraped_ranks: frozenset[int] = frozenset()  # Of the last page that showed any.
        self.ranks = ranks
        self.scraper = Scraper(api, intervals)
        self.events = PodEvents(
            self.ranks,
            sockets,
            observe,
            self._spawn,
            on_batch=self.scraper.expect_work,
            on_hang_up=self.poll_soon,
            on_restart=self._on_restart,
            held=hold_events,
        )
        self._api = api
        self._settings = PodSettings()
        self._intervals = intervals
        self._on_layout = on_layout
        self._on_refusal = on_refusal
        self._tasks: set[asyncio.Task[None]] = set()
        self._logged: dict[str, str] = {}  # The standing problem on each subject.
        self._events_fault: EventsFault | None = None
        self._models_fault: ReadFault | None = None
        self._silences: dict[str, SilenceDetector] = {}
        self._describe_timer = Timer()
        self._described_at = 0.0
        self._refused_since: float | None = None
        self._sources_are_current = self._takes_adapters = False
        self._was_failing = self._was_refusing = False
        self._start_time: float | None = None
        self._start_time_seen_at = 0.0
        self._described = self._probed = False
        self._added_at = time.monotonic()
        self._spawn(partial(self.scraper.run, self._on_scrape))
        self._spawn(self._keep_describing)

    @property
    def engine(self) -> Engine:
        return self._api.engine

    @property
    def unsupported_split(self) -> bool:
        return self._settings.unsupported_split

    @property
    def refusing(self) -> bool:
        """Whether any request to it would fail."""
        return self.scraper.refusing or self._settings.unsupported_split

    @property
    def probed(self) -> bool:
        """Whether each route has been tried and the events have caught up, or time ran out."""
        self._probed = (
            self._probed
            or (self.scraper.tried and self._described and self.events.settled)
            or time.monotonic() - self._added_at > PROBE_TIMEOUT_S
        )
        return self._probed

    def status(self, pod: str) -> PodStatus:
        error, events = self.scraper.error, self.events
        return PodStatus(
            engine=self.engine.name,
            unsupported_split=self._settings.unsupported_split,
            metrics_fault=error.fault if error else None,
            models_fault=self._models_fault,
            events_fault=self._events_fault,
            refused_event_ports=tuple(events.refused_ports(pod)),
            events_silent=pod in self._silences and self._silences[pod].lasting,
            can_replay=events.can_replay(pod),
            events_connected=events.connected(pod),
            scrape_failures=self.scraper.failures,
            **{str(name): count for name, count in events.counts(pod).items()},
        )

    def set_events_fault(self, fault: EventsFault | None) -> None:
        self._events_fault = fault
        self._log_once("events", self._no_events(EVENTS_PROBLEMS[fault], fault) if fault else None)

    def poll_soon(self) -> None:
        """Reads the pod early, as something suggests that it has died or changed."""
        self.scraper.scrape_soon()
        self._describe_soon()

    def position(self, pod: str) -> bytes:
        streams = self.events.positions(pod)
        return msgspec.msgpack.encode(_Position(self.listing.identity, self._start_time, streams))

    def resume(self, pod: str, packed: bytes | None) -> bool:
        try:
            position = msgspec.msgpack.decode(packed or b"", type=_Position)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            position = None
        if (
            position is not None
            and position.identity == self.listing.identity
            and len({position.process_start_time, self._start_time} - {None}) < 2
            and self.events.can_resume(pod, position.streams)
        ):
            self._start_time = self._start_time or position.process_start_time
            self.events.resume(pod, position.streams)
            return True
        if packed is not None:
            self.events.start_over(pod)
        self.events.resume(pod, {})
        return packed is None

    def stop(self) -> set[asyncio.Task[None]]:
        self.events.close()
        for task in self._tasks:
            task.cancel()
        return self._tasks

    def _spawn(self, work: Work) -> asyncio.Task[None]:
        task = supervise(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _log_once(self, subject: str, problem: str | None) -> None:
        """Logs a problem, and not again until it has changed or gone (None)."""
        if problem is None:
            self._logged.pop(subject, None)
        elif self._logged.get(subject) != problem:
            self._logged[subject] = problem
            _log.warning("pod %s: %s", self.pod, problem)

    def _no_events(self, problem: str, cause: str) -> str:
        return f"{problem}, so routing history stands in. {self.engine.fixes[cause]}"

    def _on_restart(self) -> None:
        _log.info("pod %s restarted", self.pod)
        self.ranks.models = None
        self._silences = {}
        self._describe_afresh()

    def _describe_afresh(self) -> None:
        self._sources_are_current = False
        self._describe_timer.fire_by(0)

    def _describe_soon(self) -> None:
        self._describe_timer.fire_by(self._described_at + self._intervals.busy_s)

    def _on_scrape(self) -> None:
        scraper = self.scraper
        if scraper.refusing != self._was_refusing:
            self._was_refusing = scraper.refusing
            self._on_refusal()
        if scraper.error is not None:
            self._log_once("metrics", str(scraper.error))
        elif scraper.page is not None:
            if self._was_failing:
                self._describe_afresh()
            self._on_page(scraper.page)
        self._was_failing = scraper.error is not None

    def _on_page(self, page: MetricsPage) -> None:
        if (latest := page.total.process_start_time) is not None:
            if self._start_time is not None and latest != self._start_time:
                self.events.process_replaced(latest, self._start_time_seen_at)
                self._describe_afresh()
            self._start_time, self._start_time_seen_at = latest, self.scraper.asked_at
        if page.dp_ranks and page.dp_ranks != self.scraped_ranks:
            if self.scraped_ranks:
                self._describe_afresh()
            self.scraped_ranks = page.dp_ranks
            self._on_layout(self)
        if page.takes_adapters and not self._takes_adapters:
            self._takes_adapters = True
            self._describe_soon()
        lacking = "/metrics shows no KV-cache usage" if page.total.kv_usage is None else None
        self._log_once("metrics", lacking)
        self._listen_for_silence(self.ranks.set_page(page))

    def _listen_for_silence(self, scrapes: list[MetricsScraped]) -> None:
        scrapes = [each for each in scrapes if not self.events.is_held(each.pod)]
        silences = {each.pod: self._silences.get(each.pod) or SilenceDetector() for each in scrapes}
        self._silences = silences
        for each in scrapes:
            batches = self.events.batches(each.pod)
            if silences[each.pod].begins(each.metrics, batches, self.scraper.asked_at):
                self.events.catch_up(each.pod)
        is_explained = "events" in self._logged or "event port" in self._logged
        is_silent = any(silence.lasting for silence in silences.values())
        problem = self._no_events("It is storing blocks but sends no KV events", "silent_events")
        self._log_once("silence", problem if is_silent and not is_explained else None)

    async def _keep_describing(self) -> None:
        intervals = self._intervals
        retry_s = None
        self._sources_are_current = False  # A fault may have cut the last read short.
        while True:
            self._described_at = time.monotonic()
            has_listed = await self._list_models()  # First, as the engine decides all else.
            if self.events.engine is not self.engine:  # What we have read was in the wrong format.
                self.events.engine = self.engine
                self.answered = self._sources_are_current = False
            # A publisher that has gone may be back on another port.
            if not self._sources_are_current or (
                self.listed_sources and not self.events.connected()
            ):
                await self._find_sources()
            if has_listed and self._sources_are_current:
                has_adapters = any(model.parent for model in self.ranks.models or ())
                wait_s = intervals.models_s(takes_adapters=self._takes_adapters or has_adapters)
                retry_s = None
            else:
                wait_s = retry_s = intervals.backed_off_s(retry_s)
            self._check_event_ports()
            awaits_port = not self._described or (
                self.events.refused_ports()
                and (self.listed_sources or "event port" not in self._logged)
            )
            if awaits_port:
                wait_s = min(wait_s, intervals.port_check_s)
            self._described = True
            await self._describe_timer.wait(intervals.due(wait_s))

    def _check_event_ports(self) -> None:
        """Logs a refused event port once it has lasted: a restarted pod refuses for a moment."""
        ports, now = self.events.refused_ports(), time.monotonic()
        if not ports:
            self._log_once("event port", None)
        if not ports or self.scraper.error is not None:
            self._refused_since = None
        elif self._refused_since is None:
            self._refused_since = now
        elif now - self._refused_since >= self._intervals.port_check_s / 2:
            problem = f"There are no KV events on port {ports[0]}"
            self._log_once("event port", self._no_events(problem, "no_events"))

    async def _find_sources(self) -> None:
        known = self.answered, self.listed_sources
        self._sources_are_current = True  # First, so that news during the read is not lost.
        try:
            page = await self._api.get(self.engine.sources_path)
            self.listed_sources = self.engine.parse_sources(page, self.host)
            self.answered = True
            self._set_settings(self.engine.parse_settings(page))
        except PodError as error:
            # An older release lacks the route.
            if error.status is not None and error.status < 500:
                self.listed_sources = None
                self._set_settings(PodSettings())
            else:
                self._sources_are_current = False
            self.answered |= error.status is not None
        if (self.answered, self.listed_sources) != known:
            self._on_layout(self)

    def _set_settings(self, settings: PodSettings) -> None:
        if settings == self._settings:
            return
        self._settings, self.ranks.prefix_caching = settings, settings.prefix_caching
        if self.scraper.page is not None:
            self.ranks.set_page(self.scraper.page)
        problem = None
        if settings.unsupported_split:
            problem = f"{UNSUPPORTED_SPLIT} {self.engine.fixes['unsupported_split']}"
        self._log_once("split", problem)
        self._on_refusal()

    async def _list_models(self) -> bool:
        try:
            models = await self._api.models()
        except LocalError:
            return False
        except PodError as error:
            self._models_fault = error.fault
            if error.status is not None or "metrics" not in self._logged:
                self._log_once("models", str(error))
            return False
        self._models_fault = None
        self._log_once("models", None)
        self.ranks.set_models(models)
        self.events.base_model = models[0].name if models else ""
        return True
