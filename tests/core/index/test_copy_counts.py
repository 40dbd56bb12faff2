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
from picker.core.index import engine_hashes, snapshot
from picker.core.index.events import apply_event
from picker.core.index.hit_rule import SlidingWindow
from picker.core.index.keys import TokenPrompt, root_key
from picker.core.index.lookup import Lookup
from picker.core.index.pod_cache import PodCache
from picker.core.index.prefix_index import PrefixIndex
from picker.core.index.snapshot import CacheRestorer, export_cache
from tests.support.routing import tokens

SIZE = 2
WINDOW_BLOCKS = 3
PIECES = [tokens(SIZE * blocks, seed=blocks) for blocks in (1, 2, 7, 130, 256)]
STEP = 4 * SIZE


def hashes_of(content):
    return [hash(content[:end]) % 2**64 for end in range(STEP, len(content) + 1, STEP)]


class PlainPod:
    def __init__(self, rng, prompts):
        self.rng, self.prompts = rng, prompts
        self.copies = {tier: Counter() for tier in (None, "cpu", "storage", "window")}
        self.has_window = False

    def event(self):
        rng = self.rng
        content, hashes = rng.choice(self.prompts)
        reach = self.leading(hashes, None)
        kind = rng.choice(["store"] * 8 + ["remove"] * 5 + ["copy"] * 5 + ["clear"])
        if kind == "clear":
            self.__init__(rng, self.prompts)
            return CacheCleared("")
        if kind == "store":
            first = min(rng.choice([reach, rng.randint(0, reach)]), len(hashes) - 1)
            end = rng.choice([first + 1, len(hashes), rng.randint(first + 1, len(hashes))])
            self.copies[None].update(hashes[first:end])
            parent, run = hashes[first - 1] if first else None, content[first * STEP : end * STEP]
            return TokensStored("", hashes[first:end], parent, run, SIZE)
        tail = hashes[rng.randrange(len(hashes)) :]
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

    def leading(self, hashes, *tiers):
        held = [any(self.copies[tier][each] for tier in tiers) for each in hashes]
        return [*held, False].index(False)

    def prediction(self, hashes):
        main = reusable = self.leading(hashes, None)
        while self.has_window and not all(
            self.copies["window"][each]
            for each in hashes[max(0, reusable - WINDOW_BLOCKS) : reusable]
        ):
            reusable -= 1
        cpu, storage = (self.leading(hashes, None, "cpu", more) for more in ("cpu", "storage"))
        return main, reusable, cpu - main, storage - cpu


def prediction(index, cache, content):
    prompt = TokenPrompt(content, root_key(0, None, None), tokens=len(content), exact=True)
    found = Lookup(index, prompt)
    offloaded = [each[cache.slot] for each in found.offloaded] if found.offloaded else (0, 0)
    counts = *found.matched_and_hit_tokens(cache), *offloaded
    return tuple(count // SIZE for count in counts)


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(engine_hashes, "_FULL_BLOCKS", 40)
    monkeypatch.setattr(snapshot, "_RECORDS_PER_PIECE", 3)


def world(seed):
    rng = Random(seed)
    contents = [b"".join(rng.choices(PIECES, k=rng.randint(1, 4))) for _ in range(5)]
    return rng, [(content, hashes_of(content)) for content in contents], PrefixIndex(1 << 24, 0)


@pytest.mark.parametrize("seed", range(16))
def test_the_index_equals_a_plain_count_of_copies(seed):
    rng, prompts, index = world(seed)
    pods = [(PlainPod(rng, prompts), PodCache(index)) for _ in range(2 + seed % 8)]
    for _ in range(100):
        changed = plain, cache = rng.choice(pods)
        apply_event(cache, plain.event())
        content, hashes = rng.choice(prompts)
        for plain, cache in (changed, rng.choice(pods)):
            assert prediction(index, cache, content) == plain.prediction(hashes)

    for _, cache in pods:
        cache.abandon()
    while index.tree.has_deferred_work:
        index.tree.do_deferred_work()
    assert index.tree.size_bytes == 0


@pytest.mark.parametrize("events_per_piece", [0, 1])
@pytest.mark.parametrize("seed", range(15))
def test_a_hand_over_and_later_events_never_believe_more_than_the_pod_has(seed, events_per_piece):
    rng, prompts, theirs = world(seed)
    ours = PrefixIndex(1 << 24, 0)
    plain, sender, receiver = PlainPod(rng, prompts), PodCache(theirs), PodCache(ours)
    for _ in range(20):
        apply_event(sender, plain.event())
    later = []
    with closing(CacheRestorer(receiver)) as restorer:
        for piece in export_cache(sender):
            restorer.add(piece)
            for _ in range(events_per_piece):
                later.append(plain.event())
                apply_event(sender, later[-1])
    for event in later + [plain.event() for _ in range(5)]:
        apply_event(receiver, event)

    for content, hashes in prompts:
        believed, true = prediction(ours, receiver, content), plain.prediction(hashes)
        assert believed[0] <= true[0] if later else believed == true


@given(st.integers(1, 3), st.integers(1, 4), st.lists(st.booleans(), max_size=30))
def test_a_hit_ends_at_the_last_whole_window(span, window_blocks, marked):
    held = marked[span - 1 :: span]
    ends = [end for end in range(len(held) + 1) if all(held[max(0, end - window_blocks) : end])]
    bits = sum(bit << block for block, bit in enumerate(marked))

    assert SlidingWindow(span, span * window_blocks).reusable(bits, len(marked)) == span * max(ends)
