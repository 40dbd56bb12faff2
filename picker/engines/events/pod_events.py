"""All of one pod's event streams, and the restarts that end them together."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

import msgspec

from picker.core import CacheCleared, EventsLost, Observation
from picker.discovery import host_of, join_endpoint
from picker.engines.events.position import StreamPosition
from picker.engines.events.sockets import Sockets
from picker.engines.events.stream import EventStream
from picker.engines.events.subscription import Subscription
from picker.engines.ranks import Ranks
from picker.engines.status import Tally
from picker.engines.vllm import MAX_RANKS, Source
from picker.tasks import Work

Spawn: TypeAlias = Callable[[Work], "asyncio.Task[None]"]

_MAX_NUMBER = 1 << 63


class _Envelope(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: msgspec.Raw
    rank: int | None = None


_decode_envelope = msgspec.msgpack.Decoder(_Envelope).decode


def engine_of(payload: bytes) -> int | None:
    """Ranks that dial us share a socket, so only the payload tells them apart."""
    try:
        engine = _decode_envelope(payload).rank or 0
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return engine if 0 <= engine < MAX_RANKS else None


class PodEvents:
    def __init__(
        self,
        ranks: Ranks,
        sockets: Sockets,
        observe: Callable[[Observation], None],
        spawn: Spawn,
        *,
        on_batch: Callable[[], None],
        on_hang_up: Callable[[], None],
        on_restart: Callable[[], None],
        held: bool,
    ) -> None:
        self._ranks = ranks
        self._host = host_of(ranks.names[0])
        self._sockets = sockets
        self._tally: Tally = Counter()
        self._observe = observe
        self._spawn = spawn
        self._on_batch = on_batch
        self._on_hang_up = on_hang_up
        self._on_restart = on_restart
        self._sources: Mapping[int, Source] | None = None
        self._streams: dict[int, EventStream] = {}
        self._running: dict[int, asyncio.Task[None]] = {}
        self._dialled: dict[int, tuple[Subscription, asyncio.Task[None]]] = {}
        self._dialled_us: set[int] = set()
        self._restarted_at: float | None = None
        self._holding = held
        self._resumed: set[str] = set()

    def connected(self, pod: str | None = None) -> bool:
        """For one rank by its name, or for all."""
        if dialled := list(self._subscriptions(pod)):
            return all(subscription.connected for subscription in dialled)
        return any(pod in (None, self._ranks.name_of(engine)) for engine in self._dialled_us)

    def can_replay(self, pod: str) -> bool:
        streams = self._streams_of(pod).values()
        return bool(streams) and all(stream.can_replay for stream in streams)

    def refused_ports(self, pod: str | None = None) -> list[int]:
        return [each.port for each in self._subscriptions(pod) if each.tried and not each.connected]

    def tally(self, pod: str) -> Tally:
        return sum((stream.tally for stream in self._streams_of(pod).values()), self._tally.copy())

    def batches(self, pod: str) -> int:
        return sum(stream.tally["event_batches"] for stream in self._streams_of(pod).values())

    @property
    def settled(self) -> bool:
        """Each subscription is live and caught up, or has been refused."""
        tried = all(subscription.tried for subscription, _ in self._dialled.values())
        return tried and all(stream.caught_up for stream in self._streams.values())

    def follow(self, sources: Mapping[int, Source]) -> None:
        """Dials each source that has a port, and hangs up on the rest."""
        renamed = self._drop_renamed_streams()
        sources = {rank: each for rank, each in sources.items() if self._ranks.name_of(rank)}
        if sources == self._sources and not renamed:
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
                dialled = Subscription(
                    self._sockets, self._host, port, receive, stream.catch_up, self._on_hang_up
                )
                self._dialled[rank] = dialled, self._spawn(dialled.run)

    def receive_pushed(self, engine: int | None, frames: list[bytes]) -> None:
        if engine is None and len(self._streams) < 2:
            engine = next(iter(self._streams), 0)
        if engine is None:
            self._reject(self._ranks.names)
        elif self._ranks.name_of(engine) is not None:
            self._dialled_us.add(engine)
            self._receive(self._stream(engine), frames)

    def catch_up(self, pod: str) -> None:
        """For when it should have sent events, and has not."""
        for stream in self._streams_of(pod).values():
            stream.catch_up()
        for subscription in self._subscriptions(pod):
            subscription.expect_message()

    def positions(self, pod: str) -> dict[int, StreamPosition]:
        return {engine: stream.position() for engine, stream in self._streams_of(pod).items()}

    def is_held(self, pod: str) -> bool:
        return self._holding and pod not in self._resumed

    def can_resume(self, pod: str, positions: Mapping[int, StreamPosition]) -> bool:
        return self.is_held(pod) and all(self._ranks.name_of(engine) == pod for engine in positions)

    def resume(self, pod: str, positions: Mapping[int, StreamPosition]) -> None:
        """A stream with no position starts from its beginning."""
        for engine in positions:
            self._stream(engine)
        self._resumed.add(pod)
        restarts = self._tally["restarts"]
        for engine, stream in self._streams_of(pod).items():
            stream.resume(positions.get(engine) if restarts == self._tally["restarts"] else None)

    def release(self) -> None:
        self._holding = False
        for stream in self._streams.values():
            stream.resume(None)

    def start_over(self, pod: str) -> None:
        self._observe(CacheCleared(pod))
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
            self._tally["restarts"] += 1
            self._on_restart()
        else:
            self._restart()

    def _streams_of(self, pod: str) -> dict[int, EventStream]:
        return {engine: each for engine, each in self._streams.items() if each.pod == pod}

    def _subscriptions(self, pod: str | None) -> Iterator[Subscription]:
        for engine, (subscription, _) in self._dialled.items():
            if pod in (None, self._streams[engine].pod):
                yield subscription

    def _stream(self, engine: int) -> EventStream:
        if engine not in self._streams:
            pod = self._ranks.name_of(engine)
            assert pod is not None
            held = self.is_held(pod)
            stream = EventStream(pod, self._sockets, self._observe, self._restart, held=held)
            if self._sources is not None:
                stream.use_replay(self._replay_endpoint(engine))
            self._streams[engine] = stream
            self._running[engine] = self._spawn(stream.run)
        return self._streams[engine]

    def _drop_renamed_streams(self) -> bool:
        """Engines that were heard before the pod's ranks were known, or that it has since lost."""
        name_of = self._ranks.name_of
        renamed = {key: each for key, each in self._streams.items() if each.pod != name_of(key)}
        for engine in renamed:
            del self._streams[engine]
            self._running.pop(engine).cancel()
            if engine in self._dialled:
                self._dialled.pop(engine)[1].cancel()
        for pod in {stream.pod for stream in renamed.values() if stream.tally["event_batches"]}:
            if pod in self._ranks.names:
                self.start_over(pod)
        for stream in renamed.values():
            stream.retire()
        return bool(renamed)

    def _replay_endpoint(self, rank: int) -> str | None:
        source = self._sources.get(rank) if self._sources else None
        if source is None or source.replay_port is None:
            return None
        return join_endpoint(self._host, source.replay_port)

    def _receive(self, stream: EventStream, frames: list[bytes]) -> None:
        number = int.from_bytes(frames[1]) if len(frames) == 3 and len(frames[1]) == 8 else None
        if number is not None and number < _MAX_NUMBER:
            stream.receive(number, frames[2])
            self._on_batch()
        else:
            self._reject((stream.pod,))

    def _reject(self, pods: tuple[str, ...]) -> None:
        self._tally["bad_frames"] += 1
        for pod in pods:
            self._observe(EventsLost(pod))

    def _restart(self) -> None:
        self._tally["restarts"] += 1
        self._restarted_at = time.monotonic()
        self._forget()
        self._on_restart()

    def _forget(self) -> None:
        for pod in self._ranks.names:
            self.start_over(pod)
