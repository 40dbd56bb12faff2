"""All of one pod's event streams, and the restarts that end them together."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, TypeAlias

from picker.core._observations import CacheCleared, EventsLost, Observation
from picker.fleet._endpoints import host_of, join_endpoint
from picker.fleet._sockets import Sockets
from picker.fleet._sources import MAX_RANKS, Source
from picker.fleet._status import Tally
from picker.fleet._stream import EventStream
from picker.fleet._subscription import Subscription
from picker.fleet._wire import read_batch

Spawn: TypeAlias = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]

_MAX_NUMBER = 1 << 63


class PodEvents:
    def __init__(
        self,
        pod: str,
        sockets: Sockets,
        tally: Tally,
        observe: Callable[[Observation], None],
        spawn: Spawn,
        on_restart: Callable[[], None],
    ) -> None:
        self._pod = pod
        self._host = host_of(pod)
        self._sockets = sockets
        self._tally = tally
        self._observe = observe
        self._spawn = spawn
        self._on_restart = on_restart
        self._sources: Mapping[int, Source] | None = None
        self._streams: dict[int, EventStream] = {}
        self._dialled: dict[int, tuple[Subscription, asyncio.Task[None]]] = {}
        self._has_dialled_us = False
        self._restarted_at: float | None = None

    @property
    def connected(self) -> bool:
        if self._dialled:
            return all(subscription.connected for subscription, _ in self._dialled.values())
        return self._has_dialled_us

    @property
    def can_replay(self) -> bool:
        return bool(self._streams) and all(each.can_replay for each in self._streams.values())

    @property
    def refused_ports(self) -> list[int]:
        dialled = (subscription for subscription, _ in self._dialled.values())
        return [each.port for each in dialled if each.tried and not each.connected]

    @property
    def settled(self) -> bool:
        """Each subscription is live and caught up, or has been refused."""
        tried = all(subscription.tried for subscription, _ in self._dialled.values())
        return tried and all(stream.caught_up for stream in self._streams.values())

    def follow(self, sources: Mapping[int, Source]) -> None:
        """Dials each source that has a port, and hangs up on the rest."""
        if sources == self._sources:
            return
        self._sources = sources
        for rank, (subscription, task) in list(self._dialled.items()):
            if rank not in sources or sources[rank].port != subscription.port:
                task.cancel()
                del self._dialled[rank]
                if rank not in sources and self._streams[rank].first_batch_time is not None:
                    self._forget()  # Those events may have been another pod's.
        for rank in sources.keys() | self._streams.keys():
            stream = self._stream(rank)
            stream.use_replay(self._replay_endpoint(rank))
            port = sources[rank].port if rank in sources else None
            if port is None:
                stream.catch_up()
            elif rank not in self._dialled:
                receive = partial(self._receive, stream)
                dialled = Subscription(self._sockets, self._host, port, receive, stream.catch_up)
                self._dialled[rank] = dialled, self._spawn(dialled.run())

    def receive_pushed(self, frames: list[bytes]) -> None:
        """Ranks that dial us share a socket, so only the payload tells them apart."""
        self._has_dialled_us = True
        batch = read_batch(frames[-1])
        rank = next(iter(self._streams), 0) if batch is None else batch.rank or 0
        if 0 <= rank < MAX_RANKS and (batch is not None or len(self._streams) < 2):
            self._receive(self._stream(rank), frames)
        else:
            self._reject()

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
            self._tally["restarts"] += 1
            self._on_restart()
        else:
            self._restart()

    def _stream(self, rank: int) -> EventStream:
        if rank not in self._streams:
            stream = EventStream(
                self._pod, self._sockets, self._tally, self._observe, self._restart
            )
            if self._sources is not None:
                stream.use_replay(self._replay_endpoint(rank))
            self._streams[rank] = stream
            self._spawn(stream.run())
        return self._streams[rank]

    def _replay_endpoint(self, rank: int) -> str | None:
        source = self._sources.get(rank) if self._sources else None
        if source is None or source.replay_port is None:
            return None
        return join_endpoint(self._host, source.replay_port)

    def _receive(self, stream: EventStream, frames: list[bytes]) -> None:
        number = int.from_bytes(frames[1]) if len(frames) == 3 and len(frames[1]) == 8 else None
        if number is not None and number < _MAX_NUMBER:
            stream.receive(number, frames[2])
        else:
            self._reject()

    def _reject(self) -> None:
        self._tally["bad_frames"] += 1
        self._observe(EventsLost(self._pod))

    def _restart(self) -> None:
        self._tally["restarts"] += 1
        self._restarted_at = time.monotonic()
        self._forget()
        self._on_restart()

    def _forget(self) -> None:
        self._observe(CacheCleared(self._pod))
        for stream in self._streams.values():
            stream.rewind()
