"""Plays ext-proc messages to the server's request handling, without sockets."""

import asyncio
import json
from array import array
from random import Random
from types import SimpleNamespace

from picker.core.admission.traffic_rules import TrafficRules
from picker.extproc.exchange import Exchange
from picker.extproc.handler import run_exchange
from picker.prompts.request import ParsedRequest
from picker.records.fingerprint import Fingerprinter
from picker.server.config import LiveConfig
from picker.server.health.ejection import Ejector
from picker.server.health.lag import LoopLag
from picker.server.metrics.counters import Metrics
from picker.server.requests.admission_queue import AdmissionQueue
from picker.server.requests.catalog import ModelCatalog
from picker.server.requests.checks import RequestChecker
from picker.server.requests.edits import BodyEditor
from picker.server.requests.eligibility import Eligibility
from picker.server.requests.pod_search import PodSearch
from picker.server.requests.recorder import Recorder
from picker.server.requests.request import RoutedRequest
from picker.server.requests.sessions import Sessions
from picker.server.requests.unwatched import UnwatchedRequests
from picker.server.settings import Settings
from tests.support.protocol import extproc as proxy


class Reader:
    async def read(self, method, path, encoding, body):
        if body == b"slow":
            await asyncio.Future()
        if body == b"fault":
            raise RuntimeError("a private prompt")
        if body.startswith(b"{"):
            return ParsedRequest(model=json.loads(body)["model"])
        ids = array("I", json.loads(body))
        return ParsedRequest(
            source="client", content=ids.tobytes(), prompt_tokens=len(ids), streamed=True
        )

    def skim(self, method, path, encoding, body):
        return ParsedRequest(fallback="behind")


class Calls:
    async def unsalted_paths(self, pod):
        return frozenset()


class Engines:
    """A pool of one engine, in which only the pods `able` have any route."""

    def __init__(self, engine, able=None, unsupported=False):
        self.engine_of, self.serving = lambda _: engine, lambda _: able
        self.is_unsupported = lambda _: unsupported
        self.any_puts_high_priority_first = lambda: engine.high_priority_first


class Log(list):
    def __bool__(self):
        return True

    write_decision = list.append


def prompt(number):
    return proxy.body(json.dumps([*range(48), *range(number, number + 48)]).encode())


async def play(routing, messages, *, then_hang=False):
    replies, unread = [], iter(messages)

    async def receive():
        message = next(unread, None)
        return await asyncio.Future() if message is None and then_hang else message

    async def send(reply):
        replies.append(reply)

    await run_exchange(Exchange(1 << 20), RoutedRequest(**vars(routing)), receive, send)
    routing.recorder.flush()
    return [proxy.parse(each) for each in replies]


async def no_answer(pod, origin):
    await asyncio.Future()


def routing_for(router, log, probe=no_answer, engines=None, **settings):
    """What a `RoutedRequest` is made of, by name and in order."""
    config, lag = LiveConfig(Settings(max_body_mb=1, **settings)), LoopLag()
    ejector = Ejector(router, probe, lag)
    catalog = ModelCatalog()
    search = PodSearch(router, catalog, Calls())
    return SimpleNamespace(
        checker=RequestChecker(config, TrafficRules, BodyEditor(b"secret", Random(0)), engines),
        reader=Reader(),
        eligibility=Eligibility(
            router, catalog, search, unfit=lambda: ejector.ejected, engines=engines
        ),
        sessions=Sessions(router, 0),
        queue=AdmissionQueue(config, router),
        router=router,
        ejector=ejector,
        recorder=Recorder(config, Fingerprinter(b"secret"), Metrics(), log),
        lag=lag,
        unwatched=UnwatchedRequests(router),
    )
