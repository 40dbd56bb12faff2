"""Prompts of each length, first new and then again with another question."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import aiohttp

from loadgen.bench.growth.deployment import Deployment, deployed
from loadgen.bench.growth.meter import SETTLE_S, Meter
from loadgen.bench.growth.verdicts import Series, judged
from loadgen.bench.overhead import Shape
from loadgen.pod import PodSettings
from loadgen.stack import heap_mib, peak_memory_mib
from loadgen.vocabulary import load_vocabulary

QUESTION_TOKENS = 200

_PODS = 2
_LEAST_TOKENS_A_TURN = 200_000
_MOST_PROMPTS_A_TURN = 20
_TEMPLATE_TOKENS = 1000  # Room for what a chat template adds, and for the answer.
_NOISE_MIB = 1.0


async def by_tokens(
    session: aiohttp.ClientSession,
    sizes: Sequence[int],
    settings: PodSettings,
    rounds: int,
    advance: Callable[[], None],
) -> Series:
    """Each length has a picker of its own, so that none reuses memory that another has freed."""
    vocabulary = load_vocabulary(settings.tokenizer)

    def chat(tokens: int, name: object, question: str) -> bytes:
        shape = Shape(tokens - QUESTION_TOKENS, QUESTION_TOKENS, chunks=4)
        return shape.body(vocabulary, question, str(name))

    async with AsyncExitStack() as running:
        pools, new_mib, known_mib, kept_mib = [], [], [], []
        for tokens in sizes:
            longest = tokens + _TEMPLATE_TOKENS
            caches = 2 * _prompts_a_turn(tokens) * longest
            roomy = replace(settings, max_model_len=longest, cache_tokens=caches)
            pools.append(pool := await running.enter_async_context(deployed(session, _PODS, roomy)))
            await _peak_mib(pool, chat(2 * QUESTION_TOKENS, "warm", "first"))
            heap_at_rest_mib, at_rest_mib = heap_mib(pool.pid), await _peak_mib(pool)
            new_mib.append(await _peak_mib(pool, chat(tokens, "alone", "first")) - at_rest_mib)
            kept_mib.append(heap_mib(pool.pid) - heap_at_rest_mib)
            known_mib.append(await _peak_mib(pool, chat(tokens, "alone", "second")) - at_rest_mib)
            advance()
        meter = Meter([pool.pid for pool in pools])
        for number in range(rounds):
            for tokens, pool in zip(sizes, pools, strict=True):
                count = _prompts_a_turn(tokens)
                for question in ("new", "known"):
                    bodies = [chat(tokens, (number, n), question) for n in range(count)]
                    async with meter.turn(pool.pid, question, count):
                        for body in bodies:
                            await pool.send([body])
            advance()
        tokenised_share = min([await pool.tokenised_share() for pool in pools])
    figures = [
        judged("A new prompt, CPU ms", sizes, meter.each_ms("new"), "linear"),
        judged("A known prefix, CPU ms", sizes, meter.each_ms("known"), "linear"),
        judged("Peak for a new prompt, MiB", sizes, new_mib, "linear", _NOISE_MIB),
        judged("Peak for a known prefix, MiB", sizes, known_mib, "linear", _NOISE_MIB),
        judged("Kept after a new prompt, MiB", sizes, kept_mib, "linear", _NOISE_MIB),
    ]
    return Series(list(sizes), figures, tokenised_share)


def _prompts_a_turn(tokens: int) -> int:
    return min(max(1, _LEAST_TOKENS_A_TURN // tokens), _MOST_PROMPTS_A_TURN)


async def _peak_mib(pool: Deployment, *bodies: bytes) -> float:
    """The most that the picker has resident while it serves these."""
    Path(f"/proc/{pool.pid}/clear_refs").write_text("5")  # Has Linux forget the peak so far.
    await pool.send(bodies)
    await asyncio.sleep(SETTLE_S)
    return peak_memory_mib([pool.pid])
