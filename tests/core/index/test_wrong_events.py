"""Whatever a pod's events say, routing does about as well as with history alone."""

from contextlib import closing
from functools import cache
from itertools import count, islice
from random import Random

import msgspec
import pytest

from picker.core.facts import MetricsScraped, PodMetrics, PodRemoved
from picker.core.index.snapshot import CacheRestorer, export_cache
from tests.support.layout_trial import Pool, SimulatedPod, conversations, run

PODS = "abcd"
SCALE = 0.25


def stored(event):
    return event["type"] == "BlockStored"


def wrong_tokens(rng, events):
    return [
        e | {"token_ids": [each ^ 1 for each in e["token_ids"]]} if stored(e) else e for e in events
    ]


def wrong_hashes(rng, events):
    return [e | {"block_hashes": [rng.getrandbits(63) for _ in e["block_hashes"]]} for e in events]


def shuffled_and_dropped(rng, events):
    return rng.sample(events, rng.randint(0, len(events)))


def wrong_salt(rng, events):
    starts = (stored(e) and e["parent_block_hash"] is None for e in events)
    return [
        e | {"extra_keys": [["salt"]]} if first else e
        for e, first in zip(events, starts, strict=True)
    ]


def no_removals(rng, events):
    return [e for e in events if stored(e)]


def removed_at_once(rng, events):
    return events + [e | {"type": "BlockRemoved"} for e in events if stored(e)]


def cleared_often(rng, events):
    return events + [{"type": "AllBlocksCleared"}] * (rng.random() < 0.2)


def block_size_flips(rng, events):
    halved = {"block_size": 8, "block_hashes": [1, 2], "token_ids": [0] * 16}
    return events + [e | halved for e in events if stored(e) and rng.random() < 0.3]


def mislabelled_groups(rng, events):
    kinds = ["full_attention", "sliding_window", "mamba", "new"]
    return [
        e
        | {"group_idx": rng.randrange(3), "kv_cache_spec_kind": rng.choice(kinds)}
        | {"kv_cache_spec_sliding_window": rng.choice([1, 64, 4096])}
        for e in events
    ]


def other_group(kind, kept):
    def damage(rng, events):
        label = {"group_idx": 1, "kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": 128}
        return events + [
            e | label | {"block_hashes": e["block_hashes"][kept]} for e in events if stored(e)
        ]

    damage.__name__ = f"a_{kind}_group"
    return damage


def unknown_main_group(rng, events):
    return [e | {"kv_cache_spec_kind": "new"} for e in events]


DAMAGE = [
    *(wrong_tokens, wrong_hashes, shuffled_and_dropped, wrong_salt, no_removals, removed_at_once),
    *(cleared_often, block_size_flips, mislabelled_groups, unknown_main_group),
    other_group("new", slice(-1, None)),
    other_group("sliding_window", slice(1)),  # It keeps other blocks than its kind should.
]


def damaged(damage, seed, *, share=1.0, requests=None):
    """Damages the events of a share of requests, or of the first so many."""
    rng, numbers = Random(seed), count()

    def tamper(name, payloads):
        if rng.random() >= share or (requests and next(numbers) >= requests):
            return [(name, payloads)]
        batches = (msgspec.msgpack.decode(payload)[1] for payload in payloads)
        return [(name, [msgspec.msgpack.encode([0.0, damage(rng, each), 0]) for each in batches])]

    return tamper


def trial(seed, *, chats=56, **options):
    pods = {name: SimulatedPod(cache_tokens=int(32_768 * SCALE)) for name in PODS}
    return run(pods, conversations(seed, count=chats, scale=SCALE, answer_tokens=2), **options)


@cache
def history_alone(seed):
    return trial(seed, events=False).hit_rate


@pytest.mark.parametrize("damage", DAMAGE, ids=lambda damage: damage.__name__)
def test_damaged_events_cost_under_three_points(damage):
    seed = DAMAGE.index(damage) % 2
    share = Random(damage.__name__).choice([0.3, 1.0])

    result = trial(seed, tamper=damaged(damage, seed, share=share))

    assert result.hit_rate > history_alone(seed) - 0.03


@pytest.mark.parametrize(
    "heard_from", [{"a": "b", "b": "c", "c": "d", "d": "a"}, dict.fromkeys(PODS, PODS)]
)
def test_another_pods_events_cost_under_three_points(heard_from):
    result = trial(0, tamper=lambda name, payloads: [(pod, payloads) for pod in heard_from[name]])

    assert result.hit_rate > history_alone(0) - 0.03
    assert result.distrusted


def test_wrong_events_are_found_on_pods_that_report_no_hits():
    result = trial(0, reports=False, tamper=damaged(removed_at_once, 0))

    assert result.hit_rate > history_alone(0) - 0.03
    assert result.distrusted == len(PODS)


def test_true_events_are_never_distrusted_even_if_they_trail_the_response():
    late = []

    def tamper(name, payloads):
        late.append((name, payloads))
        return [late.pop(0)] if len(late) > 1 else []

    result = trial(0, tamper=tamper)

    assert not result.distrusted
    assert result.hit_rate > history_alone(0) - 0.01


def test_events_are_used_again_once_they_are_right():
    result = trial(0, chats=150, tamper=damaged(removed_at_once, 0, requests=60))

    assert result.distrusted == len(PODS)
    assert not any(pod.distrusts_events for pod in result.router.pods.values())


def distrusting():
    pod = SimulatedPod(cache_tokens=32_768)
    traffic = list(islice(conversations(0, scale=SCALE), 20))
    router = run({"a": pod}, traffic, tamper=damaged(wrong_tokens, 0)).router
    assert router.pods["a"].distrusts_events
    return router, Pool({"a": pod.metrics}), [prompt for prompt, _ in traffic]


def test_a_new_replica_takes_over_the_history_and_the_distrust():
    old, new, prompts = distrusting()

    with closing(CacheRestorer(new.router.pods["a"].cache)) as restorer:
        for piece in export_cache(old.pods["a"].cache):
            restorer.add(piece)

    hits = [new.router.preview(new.request(each), 0).chosen.held_tokens for each in prompts]
    assert hits == [(len(each) - 1) // 16 * 16 for each in prompts]
    assert new.router.pods["a"].distrusts_events


def test_a_restarted_pod_is_trusted_again():
    router, _, _ = distrusting()
    for started in (1.0, 2.0):
        router.observe(MetricsScraped("a", PodMetrics(process_start_time=started)), 0)

    assert not router.pods["a"].distrusts_events


def test_a_distrusted_pod_that_leaves_takes_both_its_caches():
    router, _, _ = distrusting()
    router.observe(PodRemoved("a"), 0)
    while router.index.tree.has_deferred_work:
        router.index.tree.do_deferred_work()

    assert router.index.tree.size_bytes == 0
