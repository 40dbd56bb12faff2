"""What the live savings gauges cost. It is too little to see as a difference between two runs."""

import time
from hashlib import shake_128
from random import Random

from picker.calculators._assumptions import DEFAULTS
from picker.core._observations import PodAdded
from picker.core._prompt import TOKEN_BYTES
from picker.core._router import Router
from picker.records._schema import FORMAT_VERSION, DecisionRecord
from picker.server._config import LiveConfig
from picker.server._live_savings import LiveSavings
from picker.server._settings import Settings


def gauges_cpu_s(shared_tokens: int, new_tokens: int, requests: int, pods: list[str]) -> float:
    """For a request, with the hashing that the gauges share with the log, and with one scrape."""
    router = Router(Random(0))
    for pod in pods:
        router.observe(PodAdded(pod), 0)
    savings = LiveSavings(router, LiveConfig(Settings()), DEFAULTS)
    record = DecisionRecord(
        version=FORMAT_VERSION,
        id="",
        time=0,
        policy="cost",
        reason="cache",
        endpoint=pods[0],
        prompt_tokens=shared_tokens + new_tokens,
        output_tokens=1,
        predicted_cached_tokens=shared_tokens,
        cached_tokens=shared_tokens,
    )
    shared = bytes(shared_tokens * TOKEN_BYTES)
    spent_s = 0.0
    for number in range(requests):
        new = shake_128(str(number).encode()).digest(new_tokens * TOKEN_BYTES)
        prompt = router.prompt(shared + new)
        started_s = time.thread_time()
        savings.add(record, prompt, shared_tokens, time.monotonic())
        if number == requests - 1:
            list(savings.collect())
        spent_s += time.thread_time() - started_s
    return spent_s / requests
