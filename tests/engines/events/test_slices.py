"""Large batches are applied in parts and small ones together, and the index comes out the same."""

from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.facts import BlocksRemoved, CacheCleared, TokensStored
from picker.core.index.events import apply_event
from picker.core.index.pod_cache import PodCache
from picker.core.index.prefix_index import PrefixIndex
from picker.engines.events.slices import merge_removals
from picker.engines.events.stream import EventStream
from picker.engines.vllm.engine import VLLM
from tests.core.index.test_copy_counts import SIZE, STEP, PlainPod, hashes_of, prediction
from tests.support.routing import tokens

EVENTS = st.integers(1, 1500).map(lambda count: BlocksRemoved("a", [*range(count)], "cpu"))
BATCHES = st.lists(EVENTS | st.just(CacheCleared("a")), max_size=4) | st.just(
    [CacheCleared("a")] * 1000
)


def one_by_one(observations):
    return [
        (type(each), getattr(each, "tier", None), handle)
        for each in observations
        for handle in getattr(each, "hashes", [None])
    ]


def stream_of(batches, seen):
    """A stream whose message `[n]` is batch n, and the steps that it defers."""
    steps = []
    sockets = SimpleNamespace(work_in_turns=steps.append)
    reader = SimpleNamespace(
        unframe=lambda frames: (frames[0], bytes(frames)), read=lambda payload: batches[payload[0]]
    )
    engine = replace(VLLM, event_reader=lambda *_: reader)
    hooks = dict.fromkeys(("on_batch", "on_bad_frame", "on_restart"), lambda: None)
    return EventStream("a", engine, str, sockets, seen.append, held=False, **hooks), steps


@given(st.lists(BATCHES, max_size=4))
def test_each_step_is_small_and_together_they_are_the_batches(batches):
    seen, done = [], [0]
    stream, steps = stream_of(batches, seen)
    for number in range(len(batches)):
        stream.receive([number])
        done.append(len(one_by_one(seen)))
    while not stream.caught_up:
        steps[-1]()
        done.append(len(one_by_one(seen)))

    assert one_by_one(seen) == one_by_one(each for batch in batches for each in batch)
    assert all(done[at + 1] - done[at] < 512 for at in range(len(done) - 1))


def test_a_restart_drops_the_rest_of_a_batch():
    seen = []
    stream, steps = stream_of([[BlocksRemoved("a", [*range(1000)])]], seen)
    stream.receive([0])
    steps[-1]()
    stream.rewind()
    steps[-1]()

    assert len(one_by_one(seen)) == 256


def test_a_closed_stream_applies_nothing_more():
    seen = []
    stream, steps = stream_of([[BlocksRemoved("a", [*range(1000)])]], seen)
    stream.receive([0])
    steps[-1]()
    stream.close()
    stream.receive([0])
    steps[-1]()

    assert len(one_by_one(seen)) == 256


def test_the_evictions_of_answers_become_one_removal():
    stores = [TokensStored("a", [n + 1], n, bytes(8), 2) for n in range(3)]
    removals = [BlocksRemoved("a", [n]) for n in (13, 12, 11)]
    batches = [list(pair) for pair in zip(removals, stores, strict=True)]
    seen = []
    stream, steps = stream_of(batches, seen)
    for number in range(3):
        stream.receive([number])
    steps[-1]()

    assert seen == [BlocksRemoved("a", [13, 12, 11]), *stores]


def small_event(rng, prompts):
    """One that a real pod might not send: a store can repeat a block, or follow one that left."""
    content, hashes = rng.choice(prompts)
    at = rng.randrange(len(hashes))
    if rng.random() < 0.4:
        return BlocksRemoved("", hashes[at : at + rng.randint(1, 2)][::-1])
    end, parent = at + rng.randint(1, 3), hashes[at - 1] if at else None
    return TokensStored("", hashes[at:end], parent, content[at * STEP : end * STEP], SIZE)


@pytest.mark.parametrize("seed", range(20))
def test_merged_removals_leave_the_same_index(seed):
    rng, pieces = Random(seed), [tokens(SIZE * 2, seed=n) for n in range(3)]
    contents = [b"".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(5)]
    prompts = [(content, hashes_of(content)) for content in contents]
    other_events, spared = PlainPod(rng, prompts).event, 0
    caches = PodCache(PrefixIndex(1 << 24, 0)), PodCache(PrefixIndex(1 << 24, 0))
    for _ in range(30):
        facts = [
            other_events() if rng.random() < 0.1 else small_event(rng, prompts) for _ in range(12)
        ]
        merged = merge_removals(facts)
        spared += len(facts) - len(merged)
        states = []
        for cache, run in zip(caches, (facts, merged), strict=True):
            for fact in run:
                apply_event(cache, fact)
            hits = [prediction(cache.index, cache, content) for content in contents]
            states.append((hits, cache.blocks.copies, cache.blocks.total, cache.orphan_blocks))
        assert states[0] == states[1]
    assert spared
