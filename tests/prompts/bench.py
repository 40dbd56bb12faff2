"""CPU time to read a chat request locally: `python -m tests.prompts.bench`."""

import asyncio
import random
import statistics
import time
from pydoc_data.topics import topics

import aiohttp

from picker.core._observations import ServedModel
from picker.prompts._offline import load_tokenizer
from picker.prompts._reader import PromptReader
from tests.prompts.cases import CHAT, MODEL, encode, says
from tests.prompts.fake_pod import FakePod

# Python's own manual: prose and code, with enough curly quotes that it is not ASCII.
LINES = "".join(topics.values()).splitlines(keepends=True)
LINES_PER_1000_TOKENS = 102


def bodies(tokens, turns):
    """Requests that share their first 95%, and end in lines drawn at random."""
    draw = random.Random(0)
    lines = tokens * LINES_PER_1000_TOKENS // 1000
    shared = draw.choices(LINES, k=lines * 95 // 100)
    history = [says(("user", "assistant")[n % 2], "".join(shared[n::turns])) for n in range(turns)]
    for _ in range(200):
        yield encode(messages=[*history, says("user", "".join(draw.choices(LINES, k=lines // 20)))])


async def measure(pod, tokens, turns, limit):
    async with aiohttp.ClientSession() as session:
        reader = PromptReader(session, max_prefix_tokens=limit)
        reader.set_pod(pod.address, (ServedModel(MODEL),))
        while not reader.settled:
            await asyncio.sleep(0.05)
        costs_s = []
        for body in bodies(tokens, turns):
            start_s = time.process_time()
            reading = await reader.read("POST", CHAT, None, body)
            costs_s.append(time.process_time() - start_s)
            assert reading.source == "local"
        await reader.close()
    print(
        f"{reading.prompt_tokens:7,} tokens, {turns + 1:3} messages, limit {limit}: "
        f"median {statistics.median(costs_s) * 1e3:.2f} ms"
    )


async def main():
    pod = FakePod(load_tokenizer(MODEL))
    await pod.start()
    for case in [(8000, 2, None), (8000, 20, None), (100_000, 2, None), (100_000, 100, None)]:
        await measure(pod, *case)
    await measure(pod, 100_000, 2, 8000)
    await pod.stop()


if __name__ == "__main__":
    asyncio.run(main())
