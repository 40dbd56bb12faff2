import aiohttp
import pytest

from tests.replicas.nodes import Node


@pytest.fixture
async def node():
    """Makes replicas, and closes them after the test."""
    made = []

    def make(*arguments):
        made.append(Node(session, *arguments))
        return made[-1]

    async with aiohttp.ClientSession() as session:
        yield make
        for each in made:
            await each.close()
