import asyncio
import socket
from random import Random

import aiohttp
import pytest
import zmq.asyncio

from picker.core.facts import TokensStored
from picker.core.router import Router
from picker.core.scoring.selector import Request
from picker.discovery.pool import PoolMember
from picker.engines import intervals as _intervals
from picker.engines.events import replay as _replay
from picker.engines.events import stream as _stream
from picker.engines.fleet import Fleet
from picker.engines.vllm import event_sources as _sources
from tests.engines.scripted_pod import Publisher, ScriptedPod, packed
from tests.support.waiting import until


class Rig:
    """A fleet that feeds a router, and the pods that it watches."""

    def __init__(self, session):
        self.session = session
        self.context = zmq.asyncio.Context()
        self.router = Router(Random(0))
        self.observations = []
        self.pods = []
        self.fleet = None

    def set_members(self, *names):
        self.fleet.set_members(dict.fromkeys(names, PoolMember()))

    async def pod(self, ranks=1, **publisher):
        pod = ScriptedPod([Publisher(self.context, rank=n, **publisher) for n in range(ranks)])
        await pod.start()
        self.pods.append(pod)
        return pod

    async def watch(self, *pods, **settings):
        self.fleet = Fleet(self.session, self.observe, **settings)
        await self.fleet.start()
        self.set_members(*(pod.name for pod in pods))
        await until(lambda: self.fleet.probed)

    def observe(self, observation):
        self.observations.append(observation)
        self.router.observe(observation, 0.0)

    def seen(self, kind, pod=None):
        return [
            each
            for each in self.observations
            if isinstance(each, kind) and (pod is None or each.pod == pod.name)
        ]

    def handles(self, pod=None):
        return [handle for each in self.seen(TokensStored, pod) for handle in each.hashes]

    def status(self, pod):
        return self.fleet.status()[pod.name]

    async def applied(self, pod, batches):
        await until(lambda: self.status(pod).event_batches >= batches)

    def cached_tokens(self, pod, tokens):
        """What the router expects for these tokens plus one."""
        prompt = self.router.prompt(packed([*tokens, 0]))
        reservation = self.router.route(Request(prompt, allowed=[pod.name]), 0.0)
        self.router.finish(reservation, served=False)
        return reservation.decision.chosen.inputs.cached_tokens


@pytest.fixture
def closed_port():
    """A port that is ours and refuses connections, as does the one after it."""
    while True:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            try:
                second.bind(("127.0.0.1", port + 1))
            except OSError:
                continue
            yield port
            return


@pytest.fixture
async def rig(monkeypatch, closed_port):
    monkeypatch.setattr(_sources, "DEFAULT_PORT", closed_port)
    monkeypatch.setattr(_intervals, "SCRAPE_S", 0.03)
    monkeypatch.setattr(_intervals, "MAX_SCRAPE_S", 0.03)
    monkeypatch.setattr(_intervals, "MODELS_S", 0.1)
    monkeypatch.setattr(_intervals, "ADAPTERS_S", 0.1)
    monkeypatch.setattr(_stream, "QUIET_S", 0.3)
    monkeypatch.setattr(_replay, "TIMEOUT_S", 0.5)
    tasks_before = asyncio.all_tasks()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        rig = Rig(session)
        yield rig
        if rig.fleet is not None:
            await rig.fleet.close()
    for pod in rig.pods:
        await pod.close()
    rig.context.destroy(0)
    await until(lambda: not asyncio.all_tasks() - tasks_before - {asyncio.current_task()})
