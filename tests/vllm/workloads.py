"""Seeded chat traffic for real servers, sized for a CPU's prefill speed."""

import json
import urllib.request
from random import Random

from tests.support.real_vllm import BLOCK_SIZE, MODEL

PREFIXES = 10
PREFIX_BLOCKS = 20
# Six of the ten prefixes, a block for the running request's tail, and the one vLLM reserves.
CACHE_BLOCKS = 6 * PREFIX_BLOCKS + 2
WARM_UP_REQUESTS = 30
MEASURED_REQUESTS = 40

CHATS = 16
TURNS = 7
_OPEN_CHATS = 4

_WORDS = ("harbour", "signal", "north", "cargo", "tide", "engine", "winter", "ledger", "bridge")
_FOREIGN = (
    "Größe und Maß",
    "señal de niño",
    "潮汐の時刻",
    "маяк светит",
    "قارب",
    "🌊⚓",
    "e\u0301te\u0301",
)


def _words(rng, count):
    return " ".join(rng.choices(_WORDS, k=count))


def _awkward_text(rng):
    """Digits, code, runs of spaces and non-ASCII: where a tokenizer's variants disagree."""
    number, name = rng.randrange(10**7), rng.choice(_WORDS)
    parts = [
        f"Order {number} cost   {rng.random() * 1000:.2f} in {rng.randrange(1900, 2100)}.",
        f"```python\ndef {name}(x):\n    return x[{rng.randrange(99)}] ** 2\n```",
        rng.choice(_FOREIGN),
    ]
    rng.shuffle(parts)
    return rng.choice([" ", "\n", "\n\n", "  "]).join(parts)


def chat_turns(seed):
    """Yields (chat, messages), and the caller appends each answer to those messages.

    A few chats are open at a time. Every last turn comes at the end, by when the caches have
    evicted the older chats.
    """
    rng = Random(seed)
    order = []
    for first in range(0, CHATS, _OPEN_CHATS):
        group = list(range(first, first + _OPEN_CHATS)) * (TURNS - 1)
        order += rng.sample(group, len(group))
    order += rng.sample(range(CHATS), CHATS)
    chats = [[{"role": "system", "content": _words(rng, 160)}] for _ in range(CHATS)]
    for chat in order:
        chats[chat].append({"role": "user", "content": _awkward_text(rng)})
        yield chat, chats[chat]


def shared_prefix_requests(server, seed):
    """Prompts that each fill PREFIX_BLOCKS with a shared prefix and part of one more block."""
    rng = Random(seed)
    prefixes = [_sized_prefix(server, rng, number) for number in range(PREFIXES)]
    return [
        _ask(rng.choice(prefixes), number) for number in range(WARM_UP_REQUESTS + MEASURED_REQUESTS)
    ]


def _ask(prefix, number):
    return [
        {"role": "system", "content": prefix},
        {"role": "user", "content": f"Question {number:02}?"},
    ]


def _sized_prefix(server, rng, number):
    prefix = f"Handbook {number}."
    while (missing := PREFIX_BLOCKS * BLOCK_SIZE + 20 - _count(server, _ask(prefix, 0))) > 0:
        prefix += " " + _words(rng, max(1, missing // 3))
    return prefix


def _count(server, messages):
    request = urllib.request.Request(
        f"{server.url}/tokenize",
        json.dumps({"model": MODEL, "messages": messages}).encode(),
        {"content-type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response)["count"]
