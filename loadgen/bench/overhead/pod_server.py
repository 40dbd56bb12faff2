"""The process that `running_steady_pods` starts. No other module imports it."""

import asyncio
import gc
import signal
import sys
from contextlib import AsyncExitStack
from ipaddress import IPv4Address
from pathlib import Path

import msgspec
import uvloop

from loadgen.bench.overhead.pods import SteadyPods
from loadgen.pod import PodSettings, SimulatedPod
from loadgen.stack import HOST
from picker.analysis.calculators import Profile

_REPLAY_BATCHES = 1000
_FIRST_ADDRESS = IPv4Address("127.0.1.1")


async def _serve(wanted: SteadyPods, listing: Path) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    profile = Profile(wanted.step_s, 0, 0, 0, wanted.cache_tokens)
    async with AsyncExitStack() as running:
        endpoints = []
        for seed in range(wanted.count):
            settings = PodSettings(
                host=str(_FIRST_ADDRESS + seed) if wanted.own_addresses else HOST,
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
