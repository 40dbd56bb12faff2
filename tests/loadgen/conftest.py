from contextlib import AsyncExitStack

import aiohttp
import pytest

from loadgen.pod import PodSettings, SimulatedPod


@pytest.fixture
async def start_pod():
    async with AsyncExitStack() as running:

        async def start(**settings):
            pod = SimulatedPod(PodSettings(**{"time_scale": 100, **settings}))
            return await running.enter_async_context(pod)

        yield start


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session
