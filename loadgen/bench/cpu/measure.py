"""The picker's CPU time per request, against a bare grpc.aio echo of the same requests."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import shake_128
from pathlib import Path
from random import Random

import msgspec

from loadgen.bench.overhead import (
    GATEWAY,
    SETTLE_S,
    Meter,
    Prepared,
    Running,
    Shape,
    open_client,
    running_contestant,
)
from loadgen.peers import Router as Contestant
from loadgen.stack import (
    free_ports,
    http_status,
    require_linux,
    running_gateway,
    running_module,
    running_pods,
    scratch_folder,
    wait_until,
)
from loadgen.vocabulary import Vocabulary, load_vocabulary
from picker.analysis.calculators import DEFAULTS
from picker.core import TOKEN_BYTES, PodAdded, Router
from picker.records import FORMAT_VERSION, DecisionRecord
from picker.server import LiveConfig, LiveSavings, Settings

_PODS = 4
# The two take turns, so that a change in the machine's speed falls on both alike.
_ROUNDS = 5
_REQUESTS = {
    Shape(8000, 50): 1000,
    Shape(95_000, 5000): 200,
    Shape(0, 8000): 500,
    Shape(0, 100_000): 100,
}


class ShapeResult(msgspec.Struct, frozen=True):
    shared_tokens: int
    new_tokens: int
    requests: int
    picker_cpu_ms: float
    echo_cpu_ms: float
    ratio: float
    gauges_cpu_ms: float  # Part of the picker's.


class CpuResult(msgspec.Struct, frozen=True):
    shapes: list[ShapeResult]
    token_sources: list[str]  # Shows that the picker did its whole job.
    pods: str = "simulated"


def steps() -> int:
    return len(_REQUESTS) * (_ROUNDS + 1)


def measure_cpu(scale: float, tokenizer: str | None, advance: Callable[[], None]) -> CpuResult:
    require_linux()
    vocabulary = load_vocabulary(tokenizer)
    flags = ["--time-scale=10000", *([f"--tokenizer={tokenizer}"] if tokenizer else [])]
    with scratch_folder() as folder:
        (folder / "echo").mkdir()
        # The echo has pods of its own, whose events the picker is not charged for.
        with (
            running_pods(folder, _PODS, flags) as pods,
            running_pods(folder / "echo", _PODS, flags) as echo_pods,
            running_contestant(Contestant(GATEWAY), pods, folder) as picker,
            _running_echo(echo_pods.endpoints, folder / "echo") as echo,
        ):
            shapes = asyncio.run(_compare(picker, echo, vocabulary, scale, advance))
            return CpuResult(shapes, picker.token_sources())


async def _compare(
    picker: Running,
    echo: Running,
    vocabulary: Vocabulary,
    scale: float,
    advance: Callable[[], None],
) -> list[ShapeResult]:
    results = []
    async with open_client() as client:
        for shape, wanted in _REQUESTS.items():
            count = max(1, round(wanted * scale / _ROUNDS))
            ours, theirs = Meter(), Meter()
            for number in range(_ROUNDS + 1):
                bodies = [shape.body(vocabulary, f"{number} {index}") for index in range(count)]
                for router, meter in ((picker, ours), (echo, theirs)):
                    with (meter if number else Meter()).reading(router):  # The first only warms up.
                        await client.without_fail(router, [Prepared(0, body) for body in bodies])
                        await asyncio.sleep(SETTLE_S)
                advance()
            requests = count * _ROUNDS
            picker_ms, echo_ms = (1000 * meter.router_s / requests for meter in (ours, theirs))
            size = (shape.shared_tokens, shape.new_tokens, requests)
            gauges_ms = 1000 * _gauges_cpu_s(*size, echo.pods)
            results.append(ShapeResult(*size, picker_ms, echo_ms, picker_ms / echo_ms, gauges_ms))
    return results


@contextmanager
def _running_echo(pods: list[str], folder: Path) -> Iterator[Running]:
    (grpc_port,), output = free_ports(1), folder / "echo.out"
    with (
        running_module(["loadgen.bench.cpu.echo", str(grpc_port), *pods], output) as echo,
        running_gateway([grpc_port], folder) as gateway,
    ):
        wait_until(lambda: http_status(gateway.port, "/v1/models") == 200, echo, "the echo", output)
        yield Running("the echo", [gateway.url], pods, [echo.pid])


def _gauges_cpu_s(shared_tokens: int, new_tokens: int, requests: int, pods: list[str]) -> float:
    """What the live savings gauges cost a request: too little to see between two runs.

    It includes the hashing that the gauges share with the log, and one scrape.
    """
    router = Router(Random(0))
    for pod in pods:
        router.observe(PodAdded(pod), 0)
    savings = LiveSavings(router, LiveConfig(Settings()), DEFAULTS, dict)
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
        savings.add(record, prompt, shared_tokens)
        if number == requests - 1:
            list(savings.collect())
        spent_s += time.thread_time() - started_s
    return spent_s / requests
