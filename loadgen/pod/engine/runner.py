"""Drives one rank's engine by the wall clock."""

import asyncio
import time
from collections import deque

from loadgen.pod.engine.adapters import Adapters
from loadgen.pod.engine.events import Event
from loadgen.pod.engine.generation import Generation
from loadgen.pod.engine.metrics import Metrics
from loadgen.pod.engine.publisher import Publisher
from loadgen.pod.engine.scheduler import PodEngine
from loadgen.pod.settings import PodSettings
from picker.analysis.sim import Stored

_TIMER_RESOLUTION_S = 0.001


class Runner:
    def __init__(
        self, settings: PodSettings, rank: int, adapters: Adapters, publisher: Publisher | None
    ) -> None:
        self.rank = rank
        self.engine = PodEngine(settings, adapters)
        self.metrics = Metrics(settings, rank, self.engine.pool.capacity)
        self.live: set[Generation] = set()
        self._publisher = publisher
        self._chunk_tokens = settings.chunk_tokens
        self._queued: deque[Generation] = deque()
        self._streaming: set[Generation] = set()
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, generation: Generation) -> None:
        now_s = generation.arrived_s = self._catch_up()
        self.engine.submit(generation.job, now_s)
        self.live.add(generation)
        self._queued.append(generation)
        if self.engine.busy_until_s is None:
            self._start(now_s)
        self._set_timer()

    def abort(self, generation: Generation) -> None:
        if generation not in self.live:
            return
        self.engine.abort(generation.job, self._catch_up())
        if generation in self.live:
            self.metrics.output_tokens += generation.released
            self._forget(generation)
        self._set_timer()

    def evict_window_blocks(self, count: int) -> None:
        """The oldest of the sliding-window group, and none of the full-attention one."""
        if self.engine.window:
            self._publish(list(self.engine.window.evict(count)))

    def close(self) -> None:
        self.live.clear()
        if self._timer:
            self._timer.cancel()

    def _start(self, now_s: float) -> None:
        self.engine.start(now_s, self._chunk_tokens if self._streaming else None)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (end_s := self.engine.busy_until_s) is not None:
            wait_s = max(_TIMER_RESOLUTION_S, end_s - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._wake)

    def _wake(self) -> None:
        self._catch_up()
        self._set_timer()

    def _catch_up(self) -> float:
        """Each run starts when the last was due to end, so a late timer never slows the pod."""
        now_s = time.monotonic()
        while (end_s := self.engine.busy_until_s) is not None and end_s <= now_s:
            self._finish(end_s)
            self._start(end_s)
        for generation in self._streaming:
            generated = self.engine.generated(generation.job)
            if generated - generation.released >= self._chunk_tokens:
                generation.release(generated)
        return now_s

    def _finish(self, end_s: float) -> None:
        engine, metrics = self.engine, self.metrics
        first_tokens, finished, changes = engine.finish()
        events: list[Event] = []
        for change in changes:
            events.append(change)
            if engine.tiers and isinstance(change, Stored):
                events += [event for tier in engine.tiers for event in tier.store(change)]
        while self._queued and (
            (job := self._queued[0].job).admitted_s is not None or job.ended
        ):  # admission is in order of arrival, but for adapters
            self._queued.popleft()
            if job.admitted_s is not None:
                metrics.count_lookup(job.tag)
        for job in first_tokens:
            metrics.count_first_token(job.tag, end_s)
            if job.tag.sampling.reports_hits and job.cached_tokens:
                events.insert(0, Stored(job, 0, job.keys[: job.cached_tokens // engine.block_size]))
            if job.tag.sampling.streamed:
                self._streaming.add(job.tag)
                job.tag.release(1)
        for job in finished:
            metrics.count_finish(job.tag, end_s)
            self._forget(job.tag)
            job.tag.release(job.output_tokens)
        self._publish(events)
        metrics.running, metrics.waiting = engine.running, engine.waiting
        metrics.kv_usage, metrics.preemptions = engine.kv_usage, engine.preemptions

    def _publish(self, events: list[Event]) -> None:
        if events and self._publisher:
            self._publisher.publish(events)

    def _forget(self, generation: Generation) -> None:
        self.live.discard(generation)
        self._streaming.discard(generation)
