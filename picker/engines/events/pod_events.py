"""All of one pod's event streams, and the restarts that end them together."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from picker.core import CacheCleared, EventsLost
from picker.discovery import host_of
from picker.engines.engine import Frames, Sources
from picker.engines.events.replay import Address
from picker.engines.events.sockets import Sockets
from picker.engines.events.stream import EventStream, Observe, StreamPosition, deliver
from picker.engines.events.subscription import Subscription
from picker.engines.ranks import Ranks
from picker.engines.registry import DEFAULT_ENGINE
from picker.engines.status import Counts
from picker.tasks import Work


class PodEvents:
    """The event streams of one address, one for each rank, and their subscriptions."""

    def __init__(
        self,
        ranks: Ranks,
        sockets: Sockets,
        observe: Observe,
        spawn: Callable[[Work], asyncio.Task[None]],
        *,
        on_batch: Callable[[], None],
        on_hang_up: Callable[[], None],
        on_restart: Callable[[], None],
        held: bool,
    ) -> None:
        self.engine = DEFAULT_ENGINE  # A change takes effect at the next `follow`.
        self.base_model = ""
        self._ranks = ranks
        self._host = host_of(ranks.names[0])
        self._sockets = sockets
        self._counts: Counts = Counter()
        self._observe = observe
        self._spawn = spawn
        self._on_batch = on_batch
        self._on_hang_up = on_hang_up
        self._on_restart = on_restart
        self._sources: Sources | None = None
        self._streams: dict[int, EventStream] = {}
        self._running: dict[int, asyncio.Task[None]] = {}
        self._dialled: dict[int, tuple[Subscription, asyncio.Task[None]]] = {}
        self._dialled_us: set[int] = set()
        self._restarted_at: float | None = None
        self._holding = held
        self._resumed: set[str] = set()

    def connected(self, pod: str | None = None) -> bool:
        """Whether events can arrive from the rank of this name, or from all."""
        if dialled := list(self._subscriptions(pod)):
            return all(subscription.connected for subscription in dialled)
        return any(pod in (None, self._ranks.name_of(dp_rank)) for dp_rank in self._dialled_us)

    def can_replay(self, pod: str) -> bool:
        streams = self._streams_of(pod).values()
        return bool(streams) and all(stream.can_replay for stream in streams)

    def refused_ports(self, pod: str | None = None) -> list[int]:
        return [each.port for each in self._subscriptions(pod) if each.tried and not each.connected]

    def counts(self, pod: str) -> Counts:
        streams = self._streams_of(pod).values()
        return sum((stream.counts for stream in streams), self._counts.copy())

    def batches(self, pod: str) -> int:
        return sum(stream.counts["event_batches"] for stream in self._streams_of(pod).values())

    @property
    def settled(self) -> bool:
        """Each subscription is live and caught up, or has been refused."""
        tried = all(subscription.tried for subscription, _ in self._dialled.values())
        return tried and all(stream.caught_up for stream in self._streams.values())

    def follow(self, sources: Sources) -> None:
        """Dials each source that has a port, and hangs up on the rest."""
        dropped = self._drop_stale_streams()
        sources = {key: each for key, each in sources.items() if self._ranks.name_of(key)}
        if sources == self._sources and not dropped:
            return
        self._sources = sources
        for dp_rank, (subscription, task) in list(self._dialled.items()):
            if dp_rank not in sources or sources[dp_rank].port != subscription.port:
                task.cancel()
                del self._dialled[dp_rank]
                if dp_rank not in sources and self._streams[dp_rank].first_batch_time is not None:
                    self._forget()  # Those events may have been another pod's.
        for dp_rank in sources.keys() | self._streams.keys():
            stream = self._stream(dp_rank)
            stream.use_replay(self._replay_endpoint(dp_rank))
            port = sources[dp_rank].port if dp_rank in sources else None
            if port is None:
                stream.catch_up()
            elif dp_rank not in self._dialled:
                dialled = Subscription(self._sockets, self._host, port, stream, self._on_hang_up)
                self._dialled[dp_rank] = dialled, self._spawn(dialled.run)

    def receive_pushed(self, dp_rank: int | None, frames: Frames) -> None:
        """Takes a message from a pod that dialled us. Its rank is None if that was unreadable."""
        if dp_rank is None and len(self._streams) < 2:
            dp_rank = next(iter(self._streams), 0)
        if dp_rank is None:
            self._reject(self._ranks.names)
        elif self._ranks.name_of(dp_rank) is not None:
            self._dialled_us.add(dp_rank)
            self._stream(dp_rank).receive(frames)

    def catch_up(self, pod: str) -> None:
        """Asks for a replay and checks the connection, as events are overdue."""
        if any(subscription.has_unread() for subscription in self._subscriptions(pod)):
            return  # They have come, and wait to be read.
        for stream in self._streams_of(pod).values():
            stream.catch_up()
        for subscription in self._subscriptions(pod):
            subscription.expect_message()

    def positions(self, pod: str) -> dict[int, StreamPosition]:
        return {dp_rank: each.position() for dp_rank, each in self._streams_of(pod).items()}

    def is_held(self, pod: str) -> bool:
        return self._holding and pod not in self._resumed

    def can_resume(self, pod: str, positions: Mapping[int, StreamPosition]) -> bool:
        return self.is_held(pod) and all(self._ranks.name_of(each) == pod for each in positions)

    def resume(self, pod: str, positions: Mapping[int, StreamPosition]) -> None:
        """A stream with no position starts from its beginning."""
        for dp_rank in positions:
            self._stream(dp_rank)
        self._resumed.add(pod)
        restarts = self._counts["restarts"]
        for dp_rank, stream in self._streams_of(pod).items():
            stream.resume(positions.get(dp_rank) if restarts == self._counts["restarts"] else None)

    def release(self) -> None:
        self._holding = False
        for stream in self._streams.values():
            stream.resume(None)

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def start_over(self, pod: str) -> None:
        deliver(self._observe, CacheCleared(pod))
        for stream in self._streams_of(pod).values():
            stream.rewind()

    def process_replaced(self, start_time: float, old_process_seen_at: float) -> None:
        """The metrics show a new process, which the events may have shown first."""
        if self._restarted_at is not None and self._restarted_at >= old_process_seen_at:
            return
        heard = [
            stream.first_batch_time >= start_time and not stream.can_replay
            for stream in self._streams.values()
            if stream.first_batch_time is not None
        ]
        if heard and all(heard):
            # All that we know is of the new process, and no replay would bring it back.
            self._counts["restarts"] += 1
            self._on_restart()
        else:
            self._restart()

    def _streams_of(self, pod: str) -> dict[int, EventStream]:
        return {dp_rank: each for dp_rank, each in self._streams.items() if each.pod == pod}

    def _subscriptions(self, pod: str | None) -> Iterator[Subscription]:
        for dp_rank, (subscription, _) in self._dialled.items():
            if pod in (None, self._streams[dp_rank].pod):
                yield subscription

    def _stream(self, dp_rank: int) -> EventStream:
        if dp_rank not in self._streams:
            pod = self._ranks.name_of(dp_rank)
            assert pod is not None
            stream = EventStream(
                pod,
                self.engine,
                lambda: self.base_model,
                self._sockets,
                self._observe,
                on_batch=self._on_batch,
                on_bad_frame=partial(self._reject, (pod,)),
                on_restart=self._restart,
                held=self.is_held(pod),
            )
            if self._sources is not None:
                stream.use_replay(self._replay_endpoint(dp_rank))
            self._streams[dp_rank] = stream
            self._running[dp_rank] = self._spawn(stream.run)
        return self._streams[dp_rank]

    def _drop_stale_streams(self) -> bool:
        """Drops streams opened before the pod's ranks or engine were known. True if any were."""
        stale = [
            dp_rank
            for dp_rank, stream in self._streams.items()
            if stream.pod != self._ranks.name_of(dp_rank) or stream.engine is not self.engine
        ]
        for dp_rank in stale:
            stream = self._streams.pop(dp_rank)
            stream.close()
            self._running.pop(dp_rank).cancel()
            if dp_rank in self._dialled:
                self._dialled.pop(dp_rank)[1].cancel()
            if stream.counts["event_batches"] and stream.pod in self._ranks.names:
                self.start_over(stream.pod)
        return bool(stale)

    def _replay_endpoint(self, dp_rank: int) -> Address | None:
        source = self._sources.get(dp_rank) if self._sources else None
        if source is None or source.replay_port is None:
            return None
        return self._host, source.replay_port

    def _reject(self, pods: tuple[str, ...]) -> None:
        self._counts["bad_frames"] += 1
        deliver(self._observe, *map(EventsLost, pods))

    def _restart(self) -> None:
        self._counts["restarts"] += 1
        self._restarted_at = time.monotonic()
        self._forget()
        self._on_restart()

    def _forget(self) -> None:
        for pod in self._ranks.names:
            self.start_over(pod)
