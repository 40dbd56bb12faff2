"""Seeded traffic that overflows one pod's cache, played through our engine and through vLLM's.

A history lists `[step, request, what happened]`, with the hit in tokens after an admission or a
first token. Run as a module, this records vLLM's histories for the tests that run without it.
"""

import gzip
import json
from math import inf
from pathlib import Path
from random import Random

from picker.analysis.calculators.profiles import Profile
from picker.analysis.sim.engine import Engine, Job
from picker.engines.vllm.metrics import MetricsPage
from tests.support.real_parts.real_scheduler import RealPod, scheduler_host

RECORDING = Path(__file__).parents[1] / "fixtures/vllm/preemption.json.gz"
RECORDED_SEEDS = range(3)
BLOCK = 16


def step_tokens(seed):
    """Small steps leave a prompt half prefilled when the room for the rest is taken."""
    return (24, 64, 2048)[seed % 3]


def arrivals(seed):
    """Each request's step, prompt and output. Prompts are new, repeated, branched or continued."""
    rng, step, requests = Random(seed), 0, []
    for number in range(120):
        step += rng.choice([0, 0, 3, 10, 20, 70])
        _, prompt, output = rng.choice(requests[-8:]) if requests else (0, [], [])
        start = rng.choice([[], [], prompt, prompt[:100], prompt + output])[:400]
        first = 1000 * (number + 1)
        added = rng.choice([0, 1, 16, 90] if start else [5, 48, 150, 333])
        output = list(range(first + 500, first + 500 + rng.choice([1, 2, 30, 90, 200])))
        requests.append((step, start + list(range(first, first + added)), output))
    return requests


def real_history(host, seed):
    pod = RealPod(host, "pod", "dense", cache_tokens=1024, max_model_len=960)
    return {
        "cache_tokens": MetricsPage(pod.metrics).total.cache_tokens,
        "history": pod.play(arrivals(seed), step_tokens(seed)),
    }


class _WatchedEngine(Engine):
    def __init__(self, profile):
        super().__init__(profile, BLOCK)
        self.history = []

    def _admit(self, now_s):
        if job := super()._admit(now_s):
            self.history.append([self._step, job.tag, "admitted", job.computed])
        return job

    def _preempt_newest(self):
        super()._preempt_newest()
        self.history.append([self._step, self._waiting[0].tag, "preempted"])

    def start(self, now_s):
        self._step = self._step if self.running else round(now_s)  # Idle steps count too.
        return super().start(now_s)

    def finish(self):
        first_tokens, finished, _ = super().finish()
        step = self._step - 1
        self.history += [[step, job.tag, "first token", job.cached_tokens] for job in first_tokens]
        self.history += [[step, job.tag, "finished"] for job in finished]


def modelled_history(seed, cache_tokens):
    """Every step takes one second, so that the clock counts steps."""
    engine = _WatchedEngine(Profile(1.0, 0, 0, 0, cache_tokens, step_tokens(seed)))

    def run(now_s, until_s):
        while now_s < until_s:
            now_s = engine.busy_until_s or engine.start(now_s) or inf
            if now_s <= until_s and engine.busy_until_s:
                engine.finish()

    now_s = 0
    for number, (step, prompt, output) in enumerate(arrivals(seed)):
        run(now_s, now_s := step)
        tokens = prompt + output
        keys = [hash(tuple(tokens[:end])) for end in range(BLOCK, len(tokens) + 1, BLOCK)]
        engine.submit(Job(number, len(prompt), len(output), keys), now_s)
    run(now_s, inf)
    return engine.history


if __name__ == "__main__":
    with scheduler_host() as host:
        histories = {seed: real_history(host, seed) for seed in RECORDED_SEEDS}
    RECORDING.write_bytes(gzip.compress(json.dumps(histories).encode(), mtime=0))
