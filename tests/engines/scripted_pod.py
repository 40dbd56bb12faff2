"""A pod on real loopback sockets whose every page and batch a test decides."""

import asyncio
import itertools
import json
import time
from array import array

import msgspec
import zmq
import zmq.asyncio
from aiohttp import web

from tests.support.waiting import until

BLOCK_SIZE = 4
END = b"\xff" * 8


def stored(*handles, parent=None, tokens=None, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": list(handles),
        "parent_block_hash": parent,
        "token_ids": list(range(BLOCK_SIZE * len(handles)) if tokens is None else tokens),
        "block_size": BLOCK_SIZE,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        **fields,
    }


def removed(*handles, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(handles), "medium": "GPU", **fields}


def as_array(event):
    return list(event.values())


_ticks = itertools.count()


def payload(*events, rank=0):
    return msgspec.msgpack.encode([time.time() + next(_ticks) * 1e-6, events, rank])


def packed(tokens):
    return array("I", tokens).tobytes()


class Publisher:
    """One rank's PUB and replay sockets."""

    def __init__(self, context, *, rank=0, replay=True, dial=None, topic="", ports=(0, 0)):
        self.rank = rank
        self.topic = topic.encode()
        self.buffer = {}
        self.number = 0
        self.requests = []
        self.replay_has_topic = True
        self.replay_is_mute = False
        self.dropped_from_next_replay = set()  # Numbers, or END.
        self._context = context
        self._open(ports, replay, dial)

    def _open(self, ports, replay, dial=None):
        self._live = self._context.socket(zmq.XPUB, socket_class=zmq.Socket)
        self._live.set_hwm(100_000)
        self._live.set(zmq.XPUB_VERBOSE, 1)  # Or a dead link would hide the next subscription.
        self.port = dial or _bind(self._live, ports[0])
        if dial:
            self._live.connect(f"tcp://127.0.0.1:{dial}")
        self._router = self._serving = self.replay_port = None
        if replay:
            self._router = self._context.socket(zmq.ROUTER)
            self.replay_port = _bind(self._router, ports[1])
            self._serving = asyncio.create_task(self._serve_replays())

    def describe(self):
        replay = self.replay_port and f"tcp://*:{self.replay_port}"
        return {"endpoint": f"tcp://*:{self.port}", "replay_endpoint": replay}

    async def subscribed(self):
        await until(lambda: self._live.poll(0) and self._live.recv() == b"\x01")

    def publish(self, *events, lost=False, raw=None):
        self.buffer[self.number] = raw or payload(*events, rank=self.rank)
        if not lost:
            self.send(self.number)
        self.number += 1

    def send(self, number):
        self.send_frames([self.topic, number.to_bytes(8), self.buffer[number]])

    def send_frames(self, frames):
        self._live.send_multipart(frames)

    def forget_everything(self):
        self.buffer, self.number = {}, 0

    async def reopen(self, *, same_ports=True):
        """Drops every connection, before anything more can be published."""
        self.close()
        await asyncio.sleep(0.1)
        ports = (self.port, self.replay_port) if same_ports else (0, 0)
        self._open(ports, self.replay_port is not None)

    def close(self):
        self._live.close(0)
        if self._router is not None:
            self._serving.cancel()
            self._router.close(0)

    async def _serve_replays(self):
        while True:
            client, _, first = await self._router.recv_multipart()
            self.requests.append(int.from_bytes(first))
            if self.replay_is_mute:
                continue
            dropped, self.dropped_from_next_replay = self.dropped_from_next_replay, set()
            head = [client, b"", self.topic] if self.replay_has_topic else [client, b""]
            for number, batch in list(self.buffer.items()):
                if number >= self.requests[-1] and number not in dropped:
                    await self._router.send_multipart([*head, number.to_bytes(8), batch])
            if END not in dropped:
                await self._router.send_multipart([*head, END, b""])


def _bind(socket, port):
    socket.bind(f"tcp://127.0.0.1:{port or '*'}")
    return int(socket.last_endpoint.rpartition(b":")[2])


class ScriptedPod:
    def __init__(self, publishers):
        self.publishers = publishers
        self.events = publishers[0] if publishers else None
        self.models = [{"id": "smol", "root": "org/smol", "parent": None}]
        self.start_time = time.time() - 60
        self.series = ""  # More lines for /metrics.
        self.overrides = {}  # Path to handler.
        self.requests = []

    async def start(self, ssl_context=None):
        app = web.Application()
        app.router.add_get("/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
        self.name = f"127.0.0.1:{self._runner.addresses[0][1]}"

    async def close(self):
        await self._runner.cleanup()
        for publisher in self.publishers:
            publisher.close()

    def answer(self, path, **response):
        async def handler(_):
            return web.Response(**response)

        self.overrides[path] = handler

    def sources(self):
        return json.dumps({each.rank: each.describe() for each in self.publishers})

    def asked(self, path):
        return sum(request.path == path for request in self.requests)

    async def scraped_again(self):
        """Returns once a scrape that began after this call has been handled."""
        target = self.asked("/metrics") + 2
        await until(lambda: self.asked("/metrics") >= target)

    async def _answer(self, request):
        self.requests.append(request)
        if request.path in self.overrides:
            return await self.overrides[request.path](request)
        if request.path == "/v1/models":
            return web.json_response({"data": self.models})
        if request.path == "/kv_event_sources":
            return web.Response(text=self.sources())
        page = f"process_start_time_seconds {self.start_time}\nvllm:kv_cache_usage_perc 0.25\n"
        return web.Response(text=page + self.series)
