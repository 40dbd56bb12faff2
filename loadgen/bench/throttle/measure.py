"""`picker-loadgen bench throttle`: a steady stream of requests at a picker short of CPU."""

import asyncio
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import click
import msgspec
import uvloop
from rich.console import Console
from rich.table import Table

from loadgen._bodies import PATHS
from loadgen._client import ClientSettings, client_session
from loadgen._stack import HOST, running_pods
from loadgen._vocabulary import load_vocabulary
from loadgen.bench._chaos_verdicts import MAX_FIRST_BYTE_S
from loadgen.bench._gateway import running_gateway
from loadgen.bench._processes import THROTTLED_CORES, process_cpu_s, require_linux, throttled
from loadgen.bench._replica_slots import ReplicaSlots
from loadgen.pod._settings import DEFAULT_MODEL
from picker.cli._output import json_option, progress_bar
from picker.server._envoy import find_envoy

_PODS = 4
_POD_FLAGS = ("--time-scale=5", "--chunk-tokens=32")
_PROMPTS = 100
_PROMPT_TOKENS = 2000
_OUTPUT_TOKENS = 256
_TIMEOUT_S = 120
_MAX_GROWTH_S = 0.5


class Timing(msgspec.Struct, frozen=True):
    """One request. If it got no byte, `first_byte_s` is how long it waited in vain."""

    first_byte_s: float
    worst_gap_s: float
    failed: bool


class Waits(msgspec.Struct, frozen=True, kw_only=True):
    failed: int
    worst_first_byte_s: float
    worst_gap_s: float
    first_third_wait_s: float  # The median time to first byte.
    last_third_wait_s: float
    backlog_grows: bool
    picker_cores: float


class ThrottleResult(msgspec.Struct, frozen=True, kw_only=True):
    simulated: bool = True
    ok: bool
    requests: int
    rate_rps: float
    our_envoy: Waits
    gateway: Waits


@click.command()
@click.option("--requests", type=click.IntRange(3, 10_000), default=1500, help="For each Envoy.")
@click.option("--rate", "rate_rps", type=click.IntRange(1, 1000), default=25, help="Per second.")
@json_option
def throttle(requests: int, rate_rps: int, as_json: bool) -> None:
    """Stream through a picker that has 5% of a core. Exits 1 if requests pile up behind it."""
    require_linux()
    find_envoy()  # say that it is missing before starting anything
    with progress_bar() as progress:
        ours, gateway = (
            _measure(requests, rate_rps, behind_gateway=each)
            for each in progress.track((False, True), description="Throttling")
        )
    keeps_up = not (ours.failed or gateway.failed or gateway.backlog_grows)
    result = ThrottleResult(
        ok=keeps_up and ours.worst_first_byte_s <= MAX_FIRST_BYTE_S,
        requests=requests,
        rate_rps=rate_rps,
        our_envoy=ours,
        gateway=gateway,
    )
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        _show(result)
    click.get_current_context().exit(0 if result.ok else 1)


def waits(timings: list[Timing], picker_cores: float) -> Waits:
    """`timings` are in the order of sending."""
    first_bytes_s, third = [each.first_byte_s for each in timings], len(timings) // 3
    first_s, last_s = median(first_bytes_s[:third]), median(first_bytes_s[-third:])
    return Waits(
        failed=sum(each.failed for each in timings),
        worst_first_byte_s=round(max(first_bytes_s), 3),
        worst_gap_s=round(max(each.worst_gap_s for each in timings), 3),
        first_third_wait_s=round(first_s, 3),
        last_third_wait_s=round(last_s, 3),
        backlog_grows=last_s - first_s > _MAX_GROWTH_S,
        picker_cores=round(picker_cores, 3),
    )


def _measure(requests: int, rate_rps: float, *, behind_gateway: bool) -> Waits:
    with TemporaryDirectory(prefix="picker-") as name, ExitStack() as running:
        folder = Path(name)
        pods = running.enter_context(running_pods(folder, _PODS, _POD_FLAGS))
        flags = [f"--endpoints={','.join(pods.endpoints)}", f"--tokenizer={pods.tokenizer_dir}"]
        slots = ReplicaSlots(folder, 1, flags, linked=False)
        (slot,) = slots.slots
        picker = running.enter_context(slots.running(slot, [] if behind_gateway else None))
        slots.wait_until_ready(slot, picker)
        port = slot.listen
        if behind_gateway:
            port = running.enter_context(running_gateway([slot.grpc], folder)).port
        url = f"http://{HOST}:{port}{PATHS['chat']}"
        uvloop.run(_play(url, 1, rate_rps))  # What only a first request costs is not measured.
        with throttled(picker):
            start_s, start_cpu_s = time.monotonic(), process_cpu_s(picker.pid)
            timings = uvloop.run(_play(url, requests, rate_rps))
            cores = (process_cpu_s(picker.pid) - start_cpu_s) / (time.monotonic() - start_s)
    return waits(timings, cores)


async def _play(url: str, requests: int, rate_rps: float) -> list[Timing]:
    vocabulary, asking = load_vocabulary(None), []
    async with client_session(ClientSettings(timeout_s=_TIMEOUT_S)) as session:
        start_s = time.monotonic()
        for number in range(requests):
            shared = vocabulary.text(vocabulary.draw(str(number % _PROMPTS), _PROMPT_TOKENS))
            body = {
                "model": DEFAULT_MODEL,
                "messages": [{"role": "user", "content": f"{shared} {number}"}],
                "max_tokens": _OUTPUT_TOKENS,
                "stream": True,
            }
            await asyncio.sleep(start_s + number / rate_rps - time.monotonic())
            asking.append(asyncio.create_task(_ask(session, url, msgspec.json.encode(body))))
        return await asyncio.gather(*asking)


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes) -> Timing:
    moments_s, answer = [time.monotonic()], b""
    try:
        async with session.post(url, data=body) as response:
            async for data in response.content.iter_any():
                moments_s.append(time.monotonic())
                answer += data
    except (aiohttp.ClientError, TimeoutError):
        answer = b""
    moments_s.append(time.monotonic())
    first_byte_s, *gaps_s = (after - before for before, after in pairwise(moments_s))
    return Timing(first_byte_s, max(gaps_s, default=0), not answer.endswith(b"data: [DONE]\n\n"))


def _show(result: ThrottleResult) -> None:
    table = Table(
        title=f"{result.requests:,} streams, {result.rate_rps:g} a second, at simulated pods",
        caption=f"The picker is limited to {THROTTLED_CORES:.0%} of a core.",
    )
    table.add_column("Behind")
    for title in (
        "Failed",
        "Worst first byte",
        "Worst gap",
        "Wait, first to last third",
        "Backlog",
    ):
        table.add_column(title, justify="right")
    for name, each in (("Our Envoy", result.our_envoy), ("A gateway", result.gateway)):
        table.add_row(
            name,
            f"{each.failed:,}",
            f"{each.worst_first_byte_s:.2f} s",
            f"{each.worst_gap_s:.2f} s",
            f"{each.first_third_wait_s:.2f} to {each.last_third_wait_s:.2f} s",
            "GROWS" if each.backlog_grows else "steady",
        )
    console = Console(highlight=False)
    console.print(table)
    claim = f"No failure, no wait over {MAX_FIRST_BYTE_S:g} s at our Envoy, no growth at a gateway"
    console.print(f"{claim}: {'holds' if result.ok else 'FAILS'}")
