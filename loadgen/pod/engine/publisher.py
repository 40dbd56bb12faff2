"""One rank's KV-event sockets, with vLLM's numbering and replay."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any

import zmq
import zmq.asyncio

from loadgen.pod.engine.events import Event, encode_batch
from loadgen.pod.faults import EventFault
from loadgen.pod.settings import PodSettings
from picker.errors import InputError

_QUEUED_BATCHES = 100_000
_END_OF_REPLAY = b"\xff" * 8
_PORT_SEARCHES = 50


class Publisher:
    def __init__(
        self, settings: PodSettings, endpoint: str, rank: int, ports: tuple[int, int]
    ) -> None:
        """`ports` are for events and replay; zero takes any free one."""
        self._settings, self.rank, self.ports = settings, rank, ports
        self._topic = f"kv@{endpoint}@{settings.model}"
        self._dials = _add_to_port(settings.events_to, rank) if settings.events_to else None
        self._buffer: deque[tuple[int, bytes]] = deque(maxlen=settings.replay_batches)
        self._fault: EventFault = "ok"
        self.next_sequence = 0
        self.batches_to_lose = 0  # for tests: numbered and kept for replay, but not sent
        self._open()

    @property
    def subscribed(self) -> bool:
        while not self._live.closed and self._live.poll(0):
            self._subscribed = self._live.recv().startswith(b"\x01")
        return self._subscribed

    def describe(self) -> dict[str, Any]:
        """For /kv_event_sources. Only `*` means "listens" there, though we bind just the host."""
        return {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": self._dials or f"tcp://*:{self.ports[0]}",
            "replay_endpoint": f"tcp://*:{self.ports[1]}" if self.ports[1] else None,
            "buffer_steps": self._settings.replay_batches,
            "hwm": _QUEUED_BATCHES,
            "max_queue_size": _QUEUED_BATCHES,
            "topic": self._topic,
        }

    def publish(self, events: list[Event]) -> None:
        payload = encode_batch(events, self._settings, self.rank)
        if self.batches_to_lose:
            self.batches_to_lose -= 1
        elif self._fault in ("ok", "corrupt"):
            self._live.send(self._topic.encode(), zmq.SNDMORE)
            self._live.send(self.next_sequence.to_bytes(8), zmq.SNDMORE)
            self._live.send(payload if self._fault == "ok" else payload[: len(payload) // 2])
        if self._fault != "lose":
            self._buffer.append((self.next_sequence, payload))
        self.next_sequence += 1

    def set_fault(self, fault: EventFault) -> None:
        if fault == "cut":
            self.close()
        elif self._fault == "cut":
            self._open()
        self._fault = fault

    def close(self) -> None:
        if not self._context.closed:
            self._replays.cancel()
            self._replay.close()
            self._context.destroy()
            self._subscribed = False

    def _open(self) -> None:
        # A context of its own, because only ending a context waits for its ports to be free.
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.IPV6, ":" in self._settings.host)
        self._context.setsockopt(zmq.SNDHWM, _QUEUED_BATCHES)
        # XPUB is PUB on the wire, and also lets us see whether anyone has subscribed.
        self._live = self._context.socket(zmq.XPUB)
        self._subscribed = False
        self._router = self._context.socket(zmq.ROUTER)
        try:
            if self._dials:
                self._live.connect(self._dials)
            self.ports = (
                0 if self._dials else self._bind(self._live, self.ports[0]),
                self._bind(self._router, self.ports[1]) if self._settings.replay_batches else 0,
            )
        except zmq.ZMQError as error:
            self._context.destroy()
            raise InputError(f"cannot open the KV-event sockets: {error}") from None
        self._replay = zmq.asyncio.Socket.from_socket(self._router)
        self._replays = asyncio.create_task(self._answer_replays(self._replay))

    def _bind(self, socket: zmq.Socket[bytes], port: int) -> int:
        host = self._settings.host
        socket.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    async def _answer_replays(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            request = await socket.recv_multipart()
            if len(request) != 3:
                continue
            first = int.from_bytes(request[2])
            topic = self._topic.encode()
            replies = [(topic, n.to_bytes(8), data) for n, data in self._buffer if n >= first]
            skipped = 0 if self._settings.release == "0.32.0" else 1
            for frames in [*replies, (b"", _END_OF_REPLAY, b"")]:
                await socket.send_multipart([request[0], b"", *frames[skipped:]])


def open_publishers(
    settings: PodSettings, endpoint: str, ports: tuple[int, int]
) -> list[Publisher]:
    """One for each rank, on the ports that follow the first's."""
    if settings.ranks > 1 and not all(ports):
        for _ in range(_PORT_SEARCHES):  # the ports after a free one may be taken
            with suppress(InputError):
                return _open_in_a_row(settings, endpoint, ports)
    return _open_in_a_row(settings, endpoint, ports)


def _open_in_a_row(settings: PodSettings, endpoint: str, ports: tuple[int, int]) -> list[Publisher]:
    opened: list[Publisher] = []
    try:
        for rank in settings.rank_numbers:
            opened.append(Publisher(settings, endpoint, rank, ports))
            ports = (opened[-1].ports[0] + 1, opened[-1].ports[1] + 1)
    except InputError:
        for publisher in opened:
            publisher.close()
        raise
    return opened


def _add_to_port(address: str, rank: int) -> str:
    start, _, port = address.rpartition(":")
    return f"{start}:{int(port) + rank}" if port.isdecimal() else address
