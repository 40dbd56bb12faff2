"""The index equals a plain count of each block's copies, in every tier, and after a hand-over."""

from collections import Counter
from contextlib import closing
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.facts import (
    BlocksOffloaded,
    BlocksRemoved,
    CacheCleared,
    TokensStored,
    WindowStored,
)
from picker.core.index import shelves as _shelves
from picker.core.index import snapshot as _handover
from picker.core.index.hit_rule import Window
from picker.core.index.keys import TokenPrompt, root_key
from picker.core.index.lookup import Caches
from picker.core.index.snapshot import CacheRestorer, export_cache
from tests.support.routing import tokens

SIZE = 2
WINDOW_BLOCKS = 3
PIECES = [tokens(SIZE * blocks, seed=blocks) for blocks in (1, 2, 7, 130, 256)]
STEP = 4 * SIZE


def handles_of(content):
    return [hash(content[:end]) % 2**64 for end in range(STEP, len(content) + 1, STEP)]


class PlainPod:
    def __init__(self, rng, prompts):
        self.rng, self.prompts = rng, prompts
        self.copies = {tier: Counter() for tier in (None, "cpu", "storage", "window")}
        self.has_window = False

    def event(self):
        rng = self.rng
        content, handles = rng.choice(self.prompts)
        reach = self.leading(handles, None)
        kind = rng.choice(["store"] * 8 + ["remove"] * 5 + ["copy"] * 5 + ["clear"])
        if kind == "clear":
            self.__init__(rng, self.prompts)
            return CacheCleared("")
        if kind == "store":
            first = min(rng.choice([reach, rng.randint(0, reach)]), len(handles) - 1)
            end = rng.choice([first + 1, len(handles), rng.randint(first + 1, len(handles))])
            self.copies[None].update(handles[first:end])
            parent, run = handles[first - 1] if first else None, content[first * STEP : end * STEP]
            return TokensStored("", handles[first:end], parent, run, SIZE)
        tail = handles[rng.randrange(len(handles)) :]
        if kind == "remove":
            tier = rng.choice([None, None, *self.copies])
            gone = rng.choice([tail[::-1], tail, rng.sample(tail, min(len(tail), 12))])
            self.copies[tier] -= Counter(gone)
            return BlocksRemoved("", gone, tier)
        tier = rng.choice(["cpu", "storage", "window"])
        held = [each for each in tail if self.copies[None][each]]
        if tier == "window":
            self.copies[tier].update(held)
            self.has_window |= bool(held)
            return WindowStored("", tail, SIZE, WINDOW_BLOCKS * SIZE)
        self.copies[tier] |= Counter(held)
        return BlocksOffloaded("", tail, tier)

    def leading(self, handles, *tiers):
        held = [any(self.copies[tier][each] for tier in tiers) for each in handles]
        return [*held, False].index(False)

    def prediction(self, handles):
        main = reusable = self.leading(handles, None)
        while self.has_window and not all(
            self.copies["window"][each]
            for each in handles[max(0, reusable - WINDOW_BLOCKS) : reusable]
        ):
            reusable -= 1
        cpu, storage = (self.leading(handles, None, "cpu", more) for more in ("cpu", "storage"))
        return main, reusable, cpu - main, storage - cpu


def prediction(caches, cache, content):
    prompt = TokenPrompt(content, root_key(0, None, None), tokens=len(content), exact=True)
    found = caches.lookup(prompt)
    offloaded = [each[cache.slot] for each in found.offloaded] if found.offloaded else (0, 0)
    counts = found.cached_tokens[cache.slot], found.reusable_tokens(cache), *offloaded
    return tuple(count // SIZE for count in counts)


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(_shelves, "_FULL_BLOCKS", 40)
    monkeypatch.setattr(_handover, "_RECORDS_PER_PIECE", 3)


def world(seed):
    rng = Random(seed)
    contents = [b"".join(rng.choices(PIECES, k=rng.randint(1, 4))) for _ in range(5)]
    return rng, [(content, handles_of(content)) for content in contents], Caches(1 << 24, 0)


@pytest.mark.parametrize("seed", range(16))
def test_the_index_equals_a_plain_count_of_copies(seed):
    rng, prompts, caches = world(seed)
    pods = [(PlainPod(rng, prompts), caches.add()) for _ in range(2 + seed % 8)]
    for _ in range(100):
        changed = plain, cache = rng.choice(pods)
        cache.observe(plain.event())
        content, handles = rng.choice(prompts)
        for plain, cache in (changed, rng.choice(pods)):
            assert prediction(caches, cache, content) == plain.prediction(handles)

    for _, cache in pods:
        caches.remove(cache)
    while caches.index.has_chores:
        caches.index.tidy()
    assert caches.index.size_bytes == 0


@pytest.mark.parametrize("events_per_piece", [0, 1])
@pytest.mark.parametrize("seed", range(15))
def test_a_hand_over_and_later_events_never_claim_more_than_the_pod_has(seed, events_per_piece):
    rng, prompts, theirs = world(seed)
    ours = Caches(1 << 24, 0)
    plain, giver, taker = PlainPod(rng, prompts), theirs.add(), ours.add()
    for _ in range(20):
        giver.observe(plain.event())
    later = []
    with closing(CacheRestorer(taker)) as restorer:
        for piece in export_cache(giver):
            restorer.add(piece)
            for _ in range(events_per_piece):
                later.append(plain.event())
                giver.observe(later[-1])
    for event in later + [plain.event() for _ in range(5)]:
        taker.observe(event)

    for content, handles in prompts:
        believed, true = prediction(ours, taker, content), plain.prediction(handles)
        assert believed[0] <= true[0] if later else believed == true


@given(st.integers(1, 3), st.integers(1, 4), st.lists(st.booleans(), max_size=30))
def test_a_hit_ends_at_the_last_whole_window(span, window_blocks, marked):
    held = marked[span - 1 :: span]
    ends = [end for end in range(len(held) + 1) if all(held[max(0, end - window_blocks) : end])]
    bits = sum(bit << block for block, bit in enumerate(marked))

    assert Window(span, span * window_blocks).reusable(bits, len(marked)) == span * max(ends)
