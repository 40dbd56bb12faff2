"""Conversations routed over pods that evict, with each prediction checked against the pod's hit.

A pod is anything with `metrics`, a page in vLLM's format, and `serve(prompt, output)`, which
returns the cached tokens and the payloads of its KV events.
"""

from array import array
from random import Random
from types import SimpleNamespace
from typing import NamedTuple

from loadgen.pod.engine.adapters import Adapters
from loadgen.pod.engine.events import encode_batch
from loadgen.pod.engine.generation import Generation, Sampling
from loadgen.pod.engine.media import Prompt
from loadgen.pod.engine.scheduler import PodEngine
from loadgen.pod.settings import PodSettings
from picker.analysis.sim.engine import Stored
from picker.core.facts import MetricsScraped, PodAdded
from picker.core.router import Router
from picker.core.scoring.selector import Request
from picker.engines.vllm.kv_events import EventReader
from picker.engines.vllm.metrics import MetricsPage


class Result(NamedTuple):
    hit_rate: float
    exact: float  # The share of predictions that equal the pod's cached tokens.
    distrusted: int  # The most pods that were routed by history at one time.
    router: Router


class SimulatedPod:
    """The simulated pod's engine, with no server and no clock."""

    def __init__(self, **settings):
        self._settings = PodSettings(**settings)
        self._engine = PodEngine(self._settings, Adapters(self._settings))
        labels = f'block_size="16",num_gpu_blocks="{self._engine.pool.capacity + 1}"'
        self.metrics = f"vllm:cache_config_info{{{labels}}} 1\n".encode()

    def serve(self, prompt, output):
        engine, payloads = self._engine, []
        words = SimpleNamespace(words_among=list, reply=lambda *_: output, token_ids=list)
        job = Generation(Prompt(prompt, ()), Sampling(len(output)), words, self._settings).job
        engine.submit(job, 0)
        while engine.start(0) is not None:
            events = []
            for change in engine.finish().events:
                events.append(change)
                for tier in engine.tiers if isinstance(change, Stored) else ():
                    events += tier.store(change)
            if events:
                payloads.append(encode_batch(events, self._settings, 0))
        return job.cached_tokens, payloads


def conversations(seed, *, count=56, turns=7, at_once=28, answer_tokens=20, scale=1.0):
    """Prompts with their answers. Chats share four system prompts, and take turns at random."""
    rng = Random(seed)

    def text(least, most):
        return rng.choices(range(100_000), k=round(rng.randint(least, most) * scale))

    systems = [text(300, 900) for _ in range(4)]
    waiting = [[rng.choice(systems) + text(300, 1500), turns] for _ in range(count)]
    while waiting:
        chat = rng.choice(waiting[:at_once])
        prompt, output = chat[0] + text(50, 500), rng.choices(range(100_000), k=answer_tokens)
        yield prompt, output
        chat[:] = prompt + output, chat[1] - 1
        if not chat[1]:
            waiting.remove(chat)


class Pool:
    def __init__(self, metrics, *, events=True):
        self.router = Router(Random(0), key_seed=5)
        self.readers = {name: EventReader(name) for name in metrics} if events else {}
        self._scrapes = [MetricsScraped(name, MetricsPage(metrics[name]).total) for name in metrics]
        for name in metrics:
            self.router.observe(PodAdded(name), 0)
        self.scrape(0)

    def scrape(self, now_s):
        for scrape in self._scrapes:
            self.router.observe(scrape, now_s)

    def request(self, prompt):
        return Request(self.router.prompt(array("I", prompt).tobytes()))

    def hear(self, name, payloads, now_s=0):
        for payload in payloads if self.readers else ():
            for fact in self.readers[name].read(payload):
                self.router.observe(fact, now_s)


def run(
    pods, traffic, *, events=True, reports=True, tamper=lambda name, payloads: [(name, payloads)]
):
    """`tamper` turns a pod's payloads into those that the router hears, and from which pods."""
    pool = Pool({name: pod.metrics for name, pod in pods.items()}, events=events)
    router, rows, distrusted = pool.router, [], 0
    for now_s, (prompt, output) in enumerate(traffic):
        reservation = router.route(pool.request(prompt), now_s)
        chosen = reservation.decision.chosen
        cached, payloads = pods[chosen.pod].serve(prompt, output)
        for name, heard in tamper(chosen.pod, payloads):
            pool.hear(name, heard, now_s)
        router.finish(reservation, served=True, cached_tokens=cached if reports else None)
        if not now_s % 4:
            pool.scrape(now_s)
        rows.append((len(prompt), cached, chosen.held_tokens == cached))
        distrusted = max(distrusted, sum(pod.distrusts_events for pod in router.pods.values()))
    tokens, hits, exact = map(sum, zip(*rows, strict=True))
    return Result(hits / tokens, exact / len(rows), distrusted, router)
