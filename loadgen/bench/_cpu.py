"""The picker's CPU time per request, against a bare grpc.aio echo of the same requests."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import msgspec

from loadgen._stack import HOST, free_ports, running_picker, running_pods
from loadgen._vocabulary import Vocabulary, load_vocabulary
from loadgen.bench._gauges import gauges_cpu_s
from loadgen.pod._settings import DEFAULT_MODEL
from picker._errors import InputError
from picker.records._reader import LogReader
from picker.server._envoy import EnvoyProcess
from picker.server._envoy_config import render_envoy_config
from picker.server._settings import Settings

_PODS = 4
_CONCURRENCY = 4
# The two take turns, so that a change in the machine's speed falls on both alike.
_ROUNDS = 5
# Covers the picker's late work: the last events, and the log's next flush.
_SETTLE_S = 0.3
_ECHO_START_TRIES = 600


@dataclass(frozen=True, slots=True)
class Shape:
    shared_tokens: int
    new_tokens: int
    requests: int


SHAPES = (
    Shape(8000, 50, 1000),
    Shape(95_000, 5000, 200),
    Shape(0, 8000, 500),
    Shape(0, 100_000, 100),
)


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


@dataclass(frozen=True, slots=True)
class _Target:
    url: str
    pid: int


def steps() -> int:
    return len(SHAPES) * (_ROUNDS + 1)


def measure_cpu(scale: float, tokenizer: str | None, advance: Callable[[], None]) -> CpuResult:
    if sys.platform != "linux":
        raise InputError("this benchmark reads another process's CPU clock, which needs Linux")
    vocabulary = load_vocabulary(tokenizer)
    flags = ["--time-scale=10000", *([f"--tokenizer={tokenizer}"] if tokenizer else [])]
    with TemporaryDirectory(prefix="picker-") as name:
        folder = Path(name)
        (folder / "echo").mkdir()
        # The echo has pods of its own, whose events the picker is not charged for.
        with (
            running_pods(folder, _PODS, flags) as pods,
            running_pods(folder / "echo", _PODS, flags) as echo_pods,
            running_picker(
                folder,
                [f"--endpoints={','.join(pods.endpoints)}", f"--tokenizer={pods.tokenizer_dir}"],
            ) as picker,
        ):
            ours = _Target(picker.url, picker.pid)
            shapes = asyncio.run(_compare(ours, echo_pods.endpoints, vocabulary, scale, advance))
            decisions = LogReader(picker.log_dir).decisions()
            sources = {each.token_source for each in decisions if each.token_source}
    return CpuResult(shapes, sorted(sources))


async def _compare(
    picker: _Target,
    echo_pods: list[str],
    vocabulary: Vocabulary,
    scale: float,
    advance: Callable[[], None],
) -> list[ShapeResult]:
    results = []
    async with aiohttp.ClientSession() as session, _running_echo(session, echo_pods) as echo:
        for shape in SHAPES:
            count = max(1, round(shape.requests * scale / _ROUNDS))
            picker_s = echo_s = 0.0
            for round_number in range(_ROUNDS + 1):
                bodies = _bodies(shape, vocabulary, round_number, count)
                spent_s = [await _cpu_s_for(session, each, bodies) for each in (picker, echo)]
                if round_number:  # The first only warms up.
                    picker_s += spent_s[0]
                    echo_s += spent_s[1]
                advance()
            requests = count * _ROUNDS
            per_request_ms = (1000 * picker_s / requests, 1000 * echo_s / requests)
            size = (shape.shared_tokens, shape.new_tokens, requests)
            gauges_ms = 1000 * gauges_cpu_s(*size, echo_pods)
            results.append(ShapeResult(*size, *per_request_ms, picker_s / echo_s, gauges_ms))
    return results


def _bodies(shape: Shape, vocabulary: Vocabulary, round_number: int, count: int) -> list[bytes]:
    shared = vocabulary.text(vocabulary.draw(f"{shape}", shape.shared_tokens))
    bodies = []
    for index in range(count):
        new = vocabulary.text(vocabulary.draw(f"{shape} {round_number} {index}", shape.new_tokens))
        messages = [{"role": "system", "content": shared}, {"role": "user", "content": new}]
        request = {"model": DEFAULT_MODEL, "messages": messages, "max_tokens": 1}
        bodies.append(msgspec.json.encode(request))
    return bodies


async def _cpu_s_for(session: aiohttp.ClientSession, target: _Target, bodies: list[bytes]) -> float:
    unsent = iter(bodies)

    async def client() -> None:
        for body in unsent:
            url, headers = f"{target.url}/v1/chat/completions", {"content-type": "application/json"}
            async with session.post(url, data=body, headers=headers) as response:
                await response.read()
                response.raise_for_status()

    before_s = process_cpu_s(target.pid)
    await asyncio.gather(*(client() for _ in range(_CONCURRENCY)))
    await asyncio.sleep(_SETTLE_S)
    return process_cpu_s(target.pid) - before_s


def process_cpu_s(pid: int) -> float:
    """All threads of the process. The clock id is what Linux's clock_getcpuclockid(3) gives."""
    return time.clock_gettime((~pid << 3) | 2)


@asynccontextmanager
async def _running_echo(session: aiohttp.ClientSession, pods: list[str]) -> AsyncIterator[_Target]:
    port, grpc_port = free_ports(2)
    config = render_envoy_config(Settings(grpc_port=grpc_port), (HOST, port))
    envoy = EnvoyProcess(config, (HOST, port))
    module = ("-P", "-m", "loadgen.bench._echo")
    echo = await asyncio.create_subprocess_exec(sys.executable, *module, str(grpc_port), *pods)
    try:
        await envoy.start()
        for _ in range(_ECHO_START_TRIES):
            async with session.get(f"http://{HOST}:{port}/v1/models") as response:
                if response.ok:
                    break
            await asyncio.sleep(0.05)
        yield _Target(f"http://{HOST}:{port}", echo.pid)
    finally:
        await envoy.stop()
        if echo.returncode is None:
            echo.terminate()
        await echo.wait()
