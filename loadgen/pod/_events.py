"""KV events on real ZeroMQ sockets, framed and encoded as the chosen vLLM release does it."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from loadgen.pod._generation import Generation
from loadgen.pod._settings import PodSettings
from picker._errors import InputError
from picker.sim._engine import Cleared, Removed, Stored

Event = Stored[Generation] | Removed | Cleared

_QUEUED_BATCHES = 100_000
_END_OF_REPLAY = b"\xff" * 8


class Publisher:
    def __init__(self, settings: PodSettings, endpoint: str, ports: tuple[int, int]) -> None:
        """`ports` are for events and replay; zero takes any free one."""
        self._settings = settings
        self._topic = f"kv@{endpoint}@{settings.model}"
        self._buffer: deque[tuple[int, bytes]] = deque(maxlen=settings.replay_batches)
        self._replays: asyncio.Task[None] | None = None
        self.next_sequence = 0
        self.batches_to_lose = 0  # for tests: numbered and kept for replay, but not sent

        # A context of its own, because only ending a context waits for its ports to be free.
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.IPV6, ":" in settings.host)
        self._context.setsockopt(zmq.SNDHWM, _QUEUED_BATCHES)
        # XPUB is PUB on the wire, and also lets us see whether anyone has subscribed.
        self._live = self._context.socket(zmq.XPUB)
        self._subscribed = False
        self._replay = self._context.socket(zmq.ROUTER)
        try:
            if settings.events_to:
                self._live.connect(settings.events_to)
            self.ports = (
                0 if settings.events_to else self._bind(self._live, ports[0]),
                self._bind(self._replay, ports[1]) if settings.replay_batches else 0,
            )
        except zmq.ZMQError as error:
            self._context.destroy()
            raise InputError(f"cannot open the KV-event sockets: {error}") from None
        self._replays = asyncio.create_task(self._answer_replays())

    @property
    def subscribed(self) -> bool:
        while self._live.poll(0):
            self._subscribed = self._live.recv().startswith(b"\x01")
        return self._subscribed

    def describe(self) -> dict[str, Any]:
        """For /kv_event_sources. Only `*` means "listens" there, though we bind just the host."""
        return {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": self._settings.events_to or f"tcp://*:{self.ports[0]}",
            "replay_endpoint": f"tcp://*:{self.ports[1]}" if self.ports[1] else None,
            "buffer_steps": self._settings.replay_batches,
            "hwm": _QUEUED_BATCHES,
            "max_queue_size": _QUEUED_BATCHES,
            "topic": self._topic,
        }

    def publish(self, events: list[Event]) -> None:
        encoded: list[Any] = [fields for event in events for fields in self._fields(event)]
        if self._settings.release == "0.23.0":
            encoded = [_as_array(fields) for fields in encoded]
        payload = msgspec.msgpack.encode([time.time(), encoded, 0])
        if self.batches_to_lose:
            self.batches_to_lose -= 1
        else:
            self._live.send(self._topic.encode(), zmq.SNDMORE)
            self._live.send(self.next_sequence.to_bytes(8), zmq.SNDMORE)
            self._live.send(payload)
        self._buffer.append((self.next_sequence, payload))
        self.next_sequence += 1

    async def close(self) -> None:
        if self._replays:
            self._replays.cancel()
            await asyncio.wait([self._replays])
        self._context.destroy()

    def _bind(self, socket: zmq.Socket[bytes], port: int) -> int:
        host = self._settings.host
        socket.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    async def _answer_replays(self) -> None:
        with zmq.asyncio.Socket.from_socket(self._replay) as socket:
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

    def _fields(self, event: Event) -> Iterator[dict[str, Any]]:
        if isinstance(event, Stored):
            yield self._stored_fields(event)
        elif isinstance(event, Removed):
            for gone in self._hashes(event.keys):
                yield {
                    "type": "BlockRemoved",
                    "block_hashes": [gone],
                    "medium": "GPU",
                    "group_idx": 0,
                }
        else:
            yield {"type": "AllBlocksCleared"}

    def _stored_fields(self, event: Stored[Generation]) -> dict[str, Any]:
        job, first, keys = event
        size, adapter = self._settings.block_size, job.tag.sampling.adapter
        extra_keys = [[adapter] if adapter else None] * len(keys)
        if first == 0 and (salt := job.tag.sampling.salt):
            extra_keys[0] = [adapter, salt] if adapter else [salt]
        return {
            "type": "BlockStored",
            "block_hashes": self._hashes(keys),
            "parent_block_hash": self._hashes([job.keys[first - 1]])[0] if first else None,
            "token_ids": job.tag.token_ids[first * size : (first + len(keys)) * size],
            "block_size": size,
            "lora_id": self._settings.adapters.index(adapter) + 1 if adapter else None,
            "medium": "GPU",
            "lora_name": adapter,
            "extra_keys": extra_keys,
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        }

    def _hashes(self, keys: list[int]) -> list[int] | list[bytes]:
        if self._settings.byte_hashes:
            return [sha256(key.to_bytes(8)).digest() for key in keys]
        return keys


def _as_array(fields: dict[str, Any]) -> list[Any]:
    # The array form cannot leave out the sliding window, as the map form does.
    return [*fields.values(), None] if fields["type"] == "BlockStored" else [*fields.values()]
