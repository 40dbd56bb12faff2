import random
from collections import OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.affinity import (
    estimate_affinity,
    miss_cut,
    random_return_chance,
    shared_share,
)
from picker.analysis.calculators.assumptions import Assumptions
from picker.errors import InputError


def estimate(**changes):
    return estimate_affinity(**{"pods": 7, "shared_tokens": 3000, "unique_tokens": 50} | changes)


def test_published_examples():
    assert round(shared_share(3000, 50), 3) == 0.984
    assert round(random_return_chance(7), 2) == 0.14
    assert random_return_chance(2) == 0.5
    assert miss_cut(0.25, 0.82) == 0.76


def test_miss_cut_is_negative_when_hits_fall_and_undefined_without_misses():
    assert miss_cut(0.5, 0.25) == -0.5
    with pytest.raises(InputError, match="no miss"):
        miss_cut(1, 1)


def test_one_prefix_that_every_pod_holds_gains_nothing():
    modelled = estimate(assumptions=Assumptions(prefixes=1)).modelled
    assert modelled.random_hit_rate == modelled.affinity_hit_rate == shared_share(3000, 50)
    assert modelled.miss_cut == 0


def lru_hit_rate(choose_pod, skew):
    """Seven caches of 100,000 tokens; 300 prefixes of 2,000, each followed by 200 of its own."""
    draw = random.Random(0)
    prefixes = draw.choices(range(300), [rank**-skew for rank in range(1, 301)], k=30_000)
    caches, used, hits = [OrderedDict() for _ in range(7)], [0] * 7, []
    for number, prefix in enumerate(prefixes):
        pod = choose_pod(prefix, draw)
        cache = caches[pod]
        hits.append(prefix in cache)
        for key, tokens in ((("tail", number), 200), (prefix, 2000)):
            used[pod] += tokens - cache.pop(key, 0)
            cache[key] = tokens
        while used[pod] > 100_000:
            used[pod] -= cache.popitem(last=False)[1]
    return sum(hits[10_000:]) / 20_000 * 2000 / 2200


@pytest.mark.parametrize("skew", [0, 1])
def test_model_agrees_with_real_lru_caches(skew):
    assumptions = Assumptions(cache_tokens=100_000, prefixes=300, popularity_skew=skew)
    modelled = estimate(shared_tokens=2000, unique_tokens=200, assumptions=assumptions).modelled
    at_random = lru_hit_rate(lambda _, draw: draw.randrange(7), skew)
    by_prefix = lru_hit_rate(lambda prefix, _: prefix % 7, skew)
    assert modelled.random_hit_rate == pytest.approx(at_random, abs=0.02)
    assert modelled.affinity_hit_rate == pytest.approx(by_prefix, abs=0.02)


def test_trimming_matches_routing_when_it_removes_as_many_misses():
    # Routing leaves 200 of 1,000 tokens missed; so does a prefix of 200 that misses half the time.
    result = estimate(shared_tokens=900, unique_tokens=100, hit_before=0.45, hit_after=0.8)
    assert result.trim_tokens_to_match == 700


def test_hit_rate_above_the_shared_share_is_flagged():
    result = estimate(shared_tokens=100, unique_tokens=100, hit_before=0.25, hit_after=0.82)
    assert "50.0%" in result.warning
    assert result.trim_tokens_to_match is None


@given(
    pods=st.integers(1, 1000),
    shared=st.integers(0, 10**6),
    unique=st.integers(1, 10**6),
    assumptions=st.builds(
        Assumptions,
        cache_tokens=st.integers(1, 10**12),
        prefixes=st.integers(1, 10**9),
        popularity_skew=st.floats(0, 4),
    ),
)
def test_affinity_lies_between_random_routing_and_the_shared_share(
    pods, shared, unique, assumptions
):
    result = estimate(
        pods=pods, shared_tokens=shared, unique_tokens=unique, assumptions=assumptions
    )
    modelled = result.modelled
    assert 0 <= modelled.random_hit_rate <= modelled.affinity_hit_rate <= result.shared_share
    assert 0 <= result.trim_tokens_to_match <= shared
    assert result.end_to_end_multiplier >= 1
