"""Simulated pods whose every step takes the same time, however a router spreads the load.

Each router then meets the same flow of chunks, and its own delay is not lost in the pods'.
"""

import asyncio
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import msgspec
import uvloop

from loadgen._stack import Pods, running_module, wait_until
from loadgen.pod._chat import write_tokenizer
from loadgen.pod._server import SimulatedPod
from loadgen.pod._settings import PodSettings
from picker.sim._profiles import Profile

_REPLAY_BATCHES = 1000


class SteadyPods(msgspec.Struct, frozen=True):
    count: int
    step_s: float
    cache_tokens: int
    tokenizer: str | None


@contextmanager
def running_steady_pods(wanted: SteadyPods, folder: Path) -> Iterator[Pods]:
    output, listing = folder / "pods.out", folder / "pods.txt"
    tokenizer_dir = write_tokenizer(folder / "tokenizer", wanted.tokenizer)
    command = [__name__, msgspec.json.encode(wanted).decode(), str(listing)]
    with running_module(command, output) as process:
        wait_until(listing.exists, process, "the simulated pods", output)
        yield Pods(process.pid, listing.read_text().split(), tokenizer_dir)


async def _serve(wanted: SteadyPods, listing: Path) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    profile = Profile(wanted.step_s, 0, 0, 0, wanted.cache_tokens)
    async with AsyncExitStack() as running:
        endpoints = []
        for seed in range(wanted.count):
            settings = PodSettings(
                profile=profile,
                tokenizer=wanted.tokenizer,
                hash_seed=seed,
                replay_batches=_REPLAY_BATCHES,
            )
            endpoints.append((await running.enter_async_context(SimulatedPod(settings))).endpoint)
        draft = listing.with_suffix(".draft")
        draft.write_text("\n".join(endpoints))
        draft.rename(listing)
        gc.disable()  # a pause over millions of cached blocks would count as some router's delay
        await stopping.wait()


if __name__ == "__main__":
    uvloop.run(_serve(msgspec.json.decode(sys.argv[1], type=SteadyPods), Path(sys.argv[2])))
