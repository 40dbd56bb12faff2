"""Blocks of one token: exact hits, in less memory than their number suggests."""

import tracemalloc
from random import Random

import numpy as np
import pytest

from picker.core.facts import BlocksRemoved, TokensStored
from picker.core.index import engine_hashes
from picker.core.index.prefix_index import BYTES_PER_BLOCK
from picker.core.index.snapshot import CacheRestorer, export_cache
from tests.support.routing import expected_hit, router_with, store, tokens


def bytes_taken(block_size, length, prompts, **options):
    router, rng = router_with("a", **options), Random(0)
    hashes = [[rng.getrandbits(64) for _ in range(length // block_size)] for _ in range(prompts)]
    tracemalloc.start()
    for seed, each in enumerate(hashes):
        store(router, "a", tokens(length, seed), block_size=block_size, hashes=each)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return taken, router.pods["a"].cache


@pytest.mark.parametrize(("length", "times"), [(320, 6), (2000, 13), (16_000, 15)])
def test_they_take_less_than_sixteen_times_the_memory(length, times):
    single, paged = (bytes_taken(size, length, 64_000 // length)[0] for size in (1, 16))
    assert single < times * paged


@pytest.mark.parametrize("length", [16, 64, 2000])
def test_four_fit_in_one_block_of_the_budget_and_stay_within_it(length):
    blocks = 8192
    taken, cache = bytes_taken(1, length, 40_000 // length, max_index_blocks=blocks)

    assert cache.dropped_blocks > 0
    assert taken <= blocks * BYTES_PER_BLOCK
    assert length < 64 or cache.blocks.total > 2.5 * blocks


def shared_tokens(first, second):
    length = min(len(first), len(second)) // 4
    first, second = (np.frombuffer(each, np.uint32, length) for each in (first, second))
    return int(np.cumprod(first == second).sum())


@pytest.mark.parametrize("seed", range(3))
def test_hits_are_exact_through_forks_evictions_and_a_handover(seed, monkeypatch):
    monkeypatch.setattr(engine_hashes, "_FULL_BLOCKS", 200)  # So that sorted lists are used.
    rng, router = Random(seed), router_with("a")
    held = [(b"", [])]  # Each cached prompt, with its hashes.

    def longest(content):
        return max((shared_tokens(content, each), hashes) for each, hashes in held)

    for step in range(120):
        start = rng.choice(held)[0]
        content = start[: 4 * rng.randint(0, len(start) // 4)] + tokens(rng.randint(1, 400), step)
        hit, known = longest(content)
        assert expected_hit(router, "a", content) == hit
        new = [rng.getrandbits(64) for _ in range(len(content) // 4 - hit)]
        parent = known[hit - 1] if hit else None
        router.observe(TokensStored("a", new, parent, content[4 * hit :], 1), 0)
        held.append((content, known[:hit] + new))
        if len(held) > 25:
            content, hashes = held.pop(rng.randrange(1, len(held)))
            router.observe(BlocksRemoved("a", hashes[longest(content)[0] :][::-1]), 0)
        if step == 60:
            sender, router = router.pods["a"].cache, router_with("a")
            restorer = CacheRestorer(router.pods["a"].cache)
            for piece in export_cache(sender):
                restorer.add(piece)
            restorer.close()
