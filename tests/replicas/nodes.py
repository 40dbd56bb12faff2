"""Replicas in the test's own loop, on real sockets."""

import asyncio
import contextlib
import socket
import time
from random import Random

from picker.core.facts import PodAdded
from picker.core.router import Router
from picker.core.scoring.selector import Request
from picker.discovery.endpoints import join_endpoint
from picker.discovery.pool import PoolMember
from picker.engines.fleet import Fleet
from picker.replicas.replicas import PeerSettings, Replicas
from tests.support.waiting import until

SECRET = b"a secret that all of the replicas share"
PODS = ("10.0.0.1:8000", "10.0.0.2:8000")  # Only ever names: nothing dials them.


class Node:
    def __init__(self, session, host="127.0.0.1"):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self.host, self.port = host, self._listener.getsockname()[1]
        self.address = join_endpoint(host, self.port)
        self.router = Router(Random(0))
        self.fleet = Fleet(session, lambda fact: self.router.observe(fact, time.monotonic()))
        self.replicas = None

    async def start(self, *peers, secret=SECRET, pods=None, ready=True, **settings):
        """`pods` are simulated pods to watch. Without them the pool is `PODS`."""
        listed = ",".join(getattr(peer, "address", peer) for peer in peers)
        settings = PeerSettings(listed=listed, bind_host=self.host, port=self.port, **settings)
        self.replicas = Replicas(settings, secret, self.router, self.fleet)
        if pods:
            self.fleet.set_members({pod.endpoint: PoolMember() for pod in pods})
        else:
            for pod in PODS:
                self.router.observe(PodAdded(pod), 0)
        self.replicas.start(self.bind)
        await until(lambda: self.fleet.probed)
        if ready:
            await self.inherit()
        return self

    def bind(self):
        return self._listener

    async def inherit(self):
        await self.replicas.inherit(lambda: False)

    async def close(self):
        if self.replicas:
            await self.replicas.close()
        await self.fleet.close()
        self._listener.close()

    def metric(self, name, **labels):
        samples = [sample for family in self.replicas.collect() for sample in family.samples]
        (value,) = [each.value for each in samples if (each.name, each.labels) == (name, labels)]
        return value

    def failures(self, reason):
        return self.metric("picker_peer_failures_total", reason=reason)

    async def has_peers(self, count):
        await until(lambda: self.metric("picker_peers") == count)

    def pick(self, content, pod=PODS[0]):
        prompt = None if content is None else self.router.prompt(content)
        return self.router.route(Request(prompt, True, (pod,)), time.monotonic())

    def expected_hit(self, content, pod=PODS[0]):
        request = Request(self.router.prompt(content), True, (pod,))
        return self.router.preview(request, time.monotonic()).chosen.inputs.cached_tokens

    def in_flight(self, pod=PODS[0]):
        return self.router.pods[pod].in_flight


class Relay:
    """A network between two replicas, which a test can listen to, stall, damage or cut."""

    def __init__(self, target):
        self._target = target
        self._writers = []
        self.heard = bytearray()  # From the side that dials.
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.alter = lambda data: data

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.flowing.set()
        self.cut()

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    async def _join(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError):
            self._writers.append(writer)
            answers, onward = await asyncio.open_connection(self._target.host, self._target.port)
            self._writers.append(onward)
            await asyncio.gather(self._copy(reader, onward, True), self._copy(answers, writer))

    async def _copy(self, reader, writer, from_dialler=False):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                await self.flowing.wait()
                if from_dialler:
                    self.heard += data
                writer.write(self.alter(data) if from_dialler else data)
