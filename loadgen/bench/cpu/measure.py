"""The picker's CPU time per request, against a bare grpc.aio echo of the same requests."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from loadgen._stack import free_ports, http_status, running_module, running_pods, wait_until
from loadgen._vocabulary import Vocabulary, load_vocabulary
from loadgen.bench._gateway import running_gateway
from loadgen.bench._gauges import gauges_cpu_s
from loadgen.bench._overhead_load import SETTLE_S, Meter, Prepared, open_client
from loadgen.bench._overhead_routers import GATEWAY, Running, running_contestant
from loadgen.bench._peers import Router
from loadgen.bench._processes import require_linux
from loadgen.bench._shapes import Shape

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
    with TemporaryDirectory(prefix="picker-") as name:
        folder = Path(name)
        (folder / "echo").mkdir()
        # The echo has pods of its own, whose events the picker is not charged for.
        with (
            running_pods(folder, _PODS, flags) as pods,
            running_pods(folder / "echo", _PODS, flags) as echo_pods,
            running_contestant(Router(GATEWAY), pods, folder) as picker,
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
            gauges_ms = 1000 * gauges_cpu_s(*size, echo.pods)
            results.append(ShapeResult(*size, picker_ms, echo_ms, picker_ms / echo_ms, gauges_ms))
    return results


@contextmanager
def _running_echo(pods: list[str], folder: Path) -> Iterator[Running]:
    (grpc_port,), output = free_ports(1), folder / "echo.out"
    with (
        running_module(["loadgen.bench._echo", str(grpc_port), *pods], output) as echo,
        running_gateway([grpc_port], folder) as gateway,
    ):
        wait_until(lambda: http_status(gateway.port, "/v1/models") == 200, echo, "the echo", output)
        yield Running("the echo", [gateway.url], pods, [echo.pid])
