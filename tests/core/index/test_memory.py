"""The index stays within its budget, and never does much work in one call."""

import gc
import tracemalloc
from random import Random

import pytest

from picker.core.facts import (
    BlocksRemoved,
    CacheCleared,
    EventsLost,
    KeysStored,
    PodAdded,
    PodRemoved,
    TokensStored,
)
from picker.core.index.events import apply_event
from picker.core.index.pod_cache import PodCache
from picker.core.index.prefix_index import BYTES_PER_BLOCK, PrefixIndex
from picker.core.router import DEFAULT_INDEX_MEMORY_MB
from tests.support.routing import expected_hit, router_with, serve, store, tokens


@pytest.fixture
def used_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


@pytest.mark.parametrize(("blocks", "rounds"), [(1, 200), (16, 160), (250, 24)])
def test_memory_levels_off_under_churn_with_removals_withheld(used_bytes, blocks, rounds):
    budget_bytes, rng = 1 << 19, Random(0)
    router = router_with("a", "b", max_index_blocks=budget_bytes // BYTES_PER_BLOCK)
    levels = []
    for seed in range(rounds):
        for pod in ("a", "b"):
            hashes = [rng.randbytes(32) for _ in range(blocks)]
            store(router, pod, tokens(16 * blocks, seed=f"{pod}{seed}"), hashes=hashes)
            router.observe(BlocksRemoved(pod, [seed]), 0)
        serve(router, tokens(16 * blocks, seed=f"unconfirmed {seed}"))
        serve(router, tokens(16 * blocks + 64, seed=f"text {seed}"), exact=False)
        if seed % 10 == 0:
            router.observe(PodAdded("passing"), 0)
            store(router, "passing", tokens(16 * blocks, seed=seed))
            router.observe(PodRemoved("passing"), 0)
        levels.append(used_bytes())

    assert router.pods["a"].cache.dropped_blocks > 0
    assert budget_bytes / 8 < max(levels) <= budget_bytes
    assert max(levels[-rounds // 4 :]) < 1.2 * max(levels[: -rounds // 4])


def test_keys_that_only_lead_to_a_held_block_are_bounded_too(used_bytes):
    budget_bytes = 2 << 20
    router = router_with("a", max_index_blocks=budget_bytes // BYTES_PER_BLOCK)
    for seed in range(200):
        keys = range(seed * 2000, (seed + 1) * 2000)
        router.observe(KeysStored("a", keys, 16), 0)
        router.observe(BlocksRemoved("a", keys[-2::-1]), 0)

    assert router.pods["a"].cache.dropped_blocks > 0
    assert used_bytes() <= budget_bytes


def test_the_default_budget_holds_ten_million_confirmed_blocks():
    scale = 100  # One pod of a hundred.
    cache = PodCache(PrefixIndex((DEFAULT_INDEX_MEMORY_MB << 20) // BYTES_PER_BLOCK // scale, 0))
    for start in range(0, 10_000_000 // scale, 20):
        apply_event(cache, KeysStored("a", range(start, start + 20), 16))

    assert (cache.blocks.total, cache.dropped_blocks) == (10_000_000 // scale, 0)


def test_announcing_the_same_blocks_again_takes_no_more_room():
    router = router_with("a")
    for _ in range(20):
        store(router, "a", tokens(8000))

    assert router.pods["a"].indexed_blocks == len(router.index) == 500


def fill(router, pod, prompts=2000):
    for seed in range(prompts):
        router.observe(TokensStored(pod, [seed], None, tokens(16, seed), 16), 0)


def test_the_collector_has_next_to_nothing_to_walk():
    router = router_with("a")
    gc.collect()
    before = len(gc.get_objects())
    fill(router, "a")
    gc.collect()

    assert len(gc.get_objects()) - before < 200


@pytest.mark.parametrize("facts", [[CacheCleared("a")], [PodRemoved("a"), PodAdded("a")]])
def test_a_large_cache_is_gone_at_once_and_freed_by_degrees(facts):
    router = router_with("a")
    fill(router, "a")
    for fact in facts:
        router.observe(fact, 0)
    assert len(router.index) > 1000
    store(router, "a", tokens(16, seed=7))

    hits = [expected_hit(router, "a", tokens(17, seed)) for seed in range(0, 1999, 7)]

    assert hits == [0, 16] + [0] * 284
    assert len(router.index) == 1


def test_a_large_cache_after_lost_events_counts_throughout():
    router = router_with("a")
    fill(router, "a")
    router.observe(EventsLost("a"), 0)
    held = router.pods["a"].cache.blocks
    assert held.copies > 1000

    assert {expected_hit(router, "a", tokens(17, seed)) for seed in range(0, 2000, 50)} == {16}
    assert (held.copies, held.inferred.blocks) == (0, 2000)
