"""Watches one address of the pool: its metrics, its models, and where its events are."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from picker.core import MetricsScraped, Observation
from picker.discovery import PoolMember, host_of
from picker.engines.timer import Alarm
from picker.engines.complaints import Complaints
from picker.engines.events import PodEvents, Position, Silence, Sockets, read_position
from picker.engines.intervals import Pace
from picker.engines.pod_api import PodApi, PodError
from picker.engines.ranks import Ranks
from picker.engines.scraper import Scraper, is_own_trouble
from picker.engines.status import EventsFault, PodStatus, ReadFault
from picker.engines.vllm import MetricsPage, Source, parse_sources
from picker.tasks import Work, supervise

PROBE_TIMEOUT_S = 5.0

_SILENT = (
    "is storing blocks but sends no KV events, so routing history stands in: "
    "check its --kv-events-config, and the network between it and the picker"
)

_log = logging.getLogger(__name__)


class PodWatcher:
    def __init__(
        self,
        api: PodApi,
        listing: PoolMember,
        sockets: Sockets,
        pace: Pace,
        observe: Callable[[Observation], None],
        *,
        on_layout: Callable[["PodWatcher"], None],
        on_refusal: Callable[[], None],
        hold_events: bool,
    ) -> None:
        """`on_layout` hears of new engines or sources; `on_refusal`, of one starting or ending."""
        self.pod = api.pod
        self.host = host_of(api.pod)
        self.listing = listing
        self.port_rank: int | None = None  # Set if its pod has a port for each rank.
        self.answered = False  # Whether `listed_sources` is the pod's word.
        self.listed_sources: dict[int, Source] | None = None
        self.events_fault: EventsFault | None = None
        self.complaints = Complaints(api.pod)
        self.ranks = Ranks(api.pod, observe)
        self.scraper = Scraper(api, pace)
        self.events = PodEvents(
            self.ranks,
            sockets,
            observe,
            self._spawn,
            on_batch=self.scraper.expect_work,
            on_hang_up=self.hurry,
            on_restart=self._on_restart,
            held=hold_events,
        )
        self._api = api
        self._pace = pace
        self._on_layout = on_layout
        self._on_refusal = on_refusal
        self._tasks: set[asyncio.Task[None]] = set()
        self._models_fault: ReadFault | None = None
        self._silences: dict[str, Silence] = {}
        self._describing = Alarm()
        self._described_at = 0.0
        self._refused_since: float | None = None
        self._sources_are_current = self._takes_adapters = False
        self._was_failing = self._was_refusing = False
        self._shown_engines: frozenset[int] = frozenset()
        self._start_time: float | None = None
        self._start_time_seen_at = 0.0
        self._described = self._probed = False
        self._added_at = time.monotonic()
        self._spawn(partial(self.scraper.run, self._on_scrape))
        self._spawn(self._keep_describing)

    @property
    def probed(self) -> bool:
        self._probed = (
            self._probed
            or (self.scraper.tried and self._described and self.events.settled)
            or time.monotonic() - self._added_at > PROBE_TIMEOUT_S
        )
        return self._probed

    def status(self, pod: str) -> PodStatus:
        error, events = self.scraper.error, self.events
        return PodStatus(
            metrics_fault=error.fault if error else None,
            models_fault=self._models_fault,
            events_fault=self.events_fault,
            refused_event_ports=tuple(events.refused_ports(pod)),
            events_silent=pod in self._silences and self._silences[pod].lasting,
            can_replay=events.can_replay(pod),
            events_connected=events.connected(pod),
            scrape_failures=self.scraper.failures,
            **{str(name): count for name, count in events.tally(pod).items()},
        )

    def hurry(self) -> None:
        """Something suggests that the pod has died or changed."""
        self.scraper.hurry()
        self._describe_soon()

    def position(self, pod: str) -> Position:
        return Position(self.listing.identity, self._start_time, self.events.positions(pod))

    def resume(self, pod: str, packed: bytes | None) -> bool:
        position = None if packed is None else read_position(packed)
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
        self._api.close()
        for task in self._tasks:
            task.cancel()
        return self._tasks

    def _spawn(self, work: Work) -> asyncio.Task[None]:
        task = supervise(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _on_restart(self) -> None:
        _log.info("pod %s restarted", self.pod)
        self.ranks.models = None
        self._describe_afresh()

    def _describe_afresh(self) -> None:
        self._sources_are_current = False
        self._describing.ring_by(0)

    def _describe_soon(self) -> None:
        self._describing.ring_by(self._described_at + self._pace.busy_s)

    def _on_scrape(self) -> None:
        scraper = self.scraper
        if scraper.refusing != self._was_refusing:
            self._was_refusing = scraper.refusing
            self._on_refusal()
        if scraper.error is not None:
            self.complaints.set("metrics", str(scraper.error))
        elif scraper.page is not None:
            if self._was_failing:
                self._describe_afresh()
            self._take_in(scraper.page)
        self._was_failing = scraper.error is not None

    def _take_in(self, page: MetricsPage) -> None:
        if (latest := page.total.process_start_time) is not None:
            if self._start_time is not None and latest != self._start_time:
                self.events.process_replaced(latest, self._start_time_seen_at)
                self._describe_afresh()
            self._start_time, self._start_time_seen_at = latest, self.scraper.asked_at
        if self.scraper.engines != self._shown_engines:
            if self._shown_engines:
                self._describe_afresh()
            self._shown_engines = self.scraper.engines
            self._on_layout(self)
        if page.takes_adapters and not self._takes_adapters:
            self._takes_adapters = True
            self._describe_soon()
        lacking = "/metrics shows no KV-cache usage" if page.total.kv_usage is None else None
        self.complaints.set("metrics", lacking)
        self._listen_for_silence(self.ranks.set_page(page))

    def _listen_for_silence(self, scrapes: list[MetricsScraped]) -> None:
        scrapes = [each for each in scrapes if not self.events.is_held(each.pod)]
        silences = {each.pod: self._silences.get(each.pod) or Silence() for each in scrapes}
        self._silences = silences
        for each in scrapes:
            batches = self.events.batches(each.pod)
            if silences[each.pod].begins(each.metrics, batches, self.scraper.asked_at):
                self.events.catch_up(each.pod)
        is_explained = "events" in self.complaints or "event port" in self.complaints
        is_silent = any(silence.lasting for silence in silences.values())
        self.complaints.set("silence", _SILENT if is_silent and not is_explained else None)

    async def _keep_describing(self) -> None:
        pace = self._pace
        retry_s = None
        self._sources_are_current = False  # A fault may have cut the last read short.
        while True:
            self._described_at = time.monotonic()
            # A publisher that has gone may be back on another port.
            if not self._sources_are_current or (
                self.listed_sources and not self.events.connected()
            ):
                await self._find_sources()
            if await self._list_models() and self._sources_are_current:
                has_adapters = any(model.parent for model in self.ranks.models or ())
                wait_s = pace.models_s(takes_adapters=self._takes_adapters or has_adapters)
                retry_s = None
            else:
                wait_s = retry_s = pace.backed_off_s(retry_s)
            self._check_event_ports()
            is_unheard = not self._described or (
                self.events.refused_ports()
                and (self.listed_sources or "event port" not in self.complaints)
            )
            if is_unheard:
                wait_s = min(wait_s, pace.unheard_s)
            self._described = True
            await self._describing.wait(pace.due(wait_s))

    def _check_event_ports(self) -> None:
        """A pod that has just started answers before its event socket is dialled again."""
        ports, now = self.events.refused_ports(), time.monotonic()
        if not ports:
            self.complaints.set("event port", None)
        if not ports or self.scraper.error is not None:
            self._refused_since = None
        elif self._refused_since is None:
            self._refused_since = now
        elif now - self._refused_since >= self._pace.unheard_s / 2:
            self.complaints.set("event port", _why_unheard(ports[0]))

    async def _find_sources(self) -> None:
        known = self.answered, self.listed_sources
        self._sources_are_current = True  # First, so that news during the read is not lost.
        try:
            self.listed_sources = parse_sources(await self._api.get("/kv_event_sources"), self.host)
            self.answered = True
        except PodError as error:
            # Releases before 0.32 lack the route.
            if error.status is not None and error.status < 500:
                self.listed_sources = None
            else:
                self._sources_are_current = False
            self.answered |= error.status is not None
        if (self.answered, self.listed_sources) != known:
            self._on_layout(self)

    async def _list_models(self) -> bool:
        asked_at = time.monotonic()
        try:
            models = await self._api.models()
        except PodError as error:
            if is_own_trouble(error, asked_at):
                return False
            self._models_fault = error.fault
            if error.status is not None or "metrics" not in self.complaints:
                self.complaints.set("models", str(error))
            return False
        self._models_fault = None
        self.complaints.set("models", None)
        self.ranks.set_models(models)
        return True


def _why_unheard(port: int) -> str:
    return (
        f"no KV events on port {port}, so routing history stands in: "
        "start vLLM with --kv-events-config '{\"enable_kv_cache_events\":true}'"
    )
