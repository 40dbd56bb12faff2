"""The traffic that is sent through each gateway."""

import asyncio
import contextlib
import json
import random
import time
from collections import Counter

import aiohttp

from tests.support.chats import CHAT, chat, words

CHATS, TURNS = 12, 5
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def session():
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=120))


async def usage_of(client, url, body):
    """Raises unless the stream ran to its end."""
    async with client.post(url + CHAT, json=body | STREAMED, raise_for_status=True) as response:
        *_, last, done = (await response.text()).split("data: ")
    if done != "[DONE]\n\n":
        raise aiohttp.ClientPayloadError("the stream was cut short")
    return json.loads(last)["usage"]


async def hit_rate(url, seed):
    """Of twelve chats at once, as the pods report it. The most that can be had is about 0.79."""

    async def converse(client, number):
        rng, usages = random.Random(number), []
        body = chat(words(f"{seed} {number}", 3000), max_tokens=16)
        for turn in range(TURNS):
            await asyncio.sleep(rng.uniform(0, 0.3))
            usages.append(await usage_of(client, url, body))
            body["messages"] += [
                {"role": "assistant", "content": "Yes."},
                {"role": "user", "content": words(f"{seed} {number} {turn}", 40)},
            ]
        return usages

    async with session() as client:
        chats = await asyncio.gather(*(converse(client, number) for number in range(CHATS)))
    usages = [usage for turns in chats for usage in turns]
    cached = sum((each["prompt_tokens_details"] or {}).get("cached_tokens", 0) for each in usages)
    return cached / sum(each["prompt_tokens"] for each in usages)


@contextlib.asynccontextmanager
async def open_streams(url, seed, count):
    """Starts this many new chats at once, and hangs up on them afterwards."""
    async with session() as client:
        bodies = [chat(words(f"{seed} {n}", 500), max_tokens=100_000) for n in range(count)]
        posts = [client.post(url + CHAT, json=body | STREAMED) for body in bodies]
        responses = await asyncio.gather(*posts)
        assert {each.status for each in responses} == {200}
        yield responses


class SteadyLoad:
    """A context manager that starts streamed chats at a steady rate, and waits for the last."""

    def __init__(self, url, rate_rps=20):
        self._url, self._gap_s = url, 1 / rate_rps
        self._bodies = [chat(words(f"load {n}", 300), max_tokens=200) for n in range(40)]
        self._asking = []
        self._ends = []  # When each request began, and "ok" or how it failed.

    def outcomes(self, since_s=0.0):
        return Counter(outcome for start_s, outcome in self._ends if start_s >= since_s)

    async def until_sent(self, more):
        goal = len(self._asking) + more
        while len(self._asking) < goal:
            await asyncio.sleep(self._gap_s)

    async def __aenter__(self):
        self._client = session()
        self._sending = asyncio.create_task(self._send())
        return self

    async def __aexit__(self, *_):
        self._sending.cancel()
        await asyncio.gather(*self._asking)
        await self._client.close()

    async def _send(self):
        for number in range(20_000):
            self._asking.append(asyncio.create_task(self._ask(self._bodies[number % 40])))
            await asyncio.sleep(self._gap_s)

    async def _ask(self, body):
        start_s, outcome = time.monotonic(), "ok"
        try:
            await usage_of(self._client, self._url, body)
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome = str(getattr(error, "status", type(error).__name__))
        self._ends.append((start_s, outcome))
