"""What sending a prefix back to its pod is worth, after AWS's published run."""

import math

from msgspec import Struct

from picker.analysis.calculators.assumptions import DEFAULTS, Assumptions
from picker.analysis.calculators.numbers import COUNT, NOT_NEGATIVE, SHARE
from picker.analysis.calculators.savings import end_to_end_multiplier
from picker.errors import InputError

_ROUNDING = 0.005  # A hit rate is often given to the nearest percent.

PUBLISHED_RUN = (
    "AWS ran Llama 3.1 70B on seven instances with 8,000-token shared prefixes.",
    "Misses fell from 75% to under 20%. Time to first token fell by 71–77% at the median "
    "and by 33–37% at P90.",
    "On ShareGPT-like chats the throughput gain was about eight times smaller.",
    "Its concurrency limit trades hits for tail latency.",
    "It did not report end-to-end latency, how many leading tokens are read, or whether "
    "trimming the prompt would do better.",
)


class Modelled(Struct, frozen=True):
    """Steady-state token hit rates of LRU caches."""

    random_hit_rate: float
    affinity_hit_rate: float
    miss_cut: float


class Affinity(Struct, frozen=True, kw_only=True):
    shared_share: float
    random_return_chance: float
    miss_cut: float | None  # only from hit rates that were given
    modelled: Modelled
    # The rest follow from the given hit rates, or else from the modelled ones.
    hit_before: float
    hit_after: float
    end_to_end_multiplier: float
    leading_tokens_to_read: int
    trim_tokens_to_match: int | None  # None: dropping the whole shared prefix would not match
    warning: str | None

    @property
    def trimming(self) -> str:
        if self.trim_tokens_to_match is None:
            return "No: deleting the whole shared prefix would save less prefill than routing."
        if self.trim_tokens_to_match == 0:
            return "Yes: routing gains nothing here, so any trimming does better."
        return (
            f"Only if you can delete more than {self.trim_tokens_to_match:,} of the "
            f"{self.leading_tokens_to_read:,} shared tokens."
        )


def shared_share(shared_tokens: float, unique_tokens: float) -> float:
    shared = NOT_NEGATIVE.check("shared tokens", shared_tokens)
    unique = NOT_NEGATIVE.check("unique tokens", unique_tokens)
    if not shared + unique:
        raise InputError("shared and unique tokens are both 0; at least one must be above 0")
    return float(shared / (shared + unique))


def random_return_chance(pods: float) -> float:
    return float(1 / COUNT.check("pods", pods))


def miss_cut(hit_before: float, hit_after: float) -> float:
    """The share of misses that went away. Negative when hits fell."""
    before = SHARE.check("the hit rate before", hit_before)
    after = SHARE.check("the hit rate after", hit_after)
    if before == 1:
        raise InputError("the hit rate before must be below 1, or there is no miss to cut")
    return float(1 - (1 - after) / (1 - before))


def estimate_affinity(
    *,
    pods: float,
    shared_tokens: float,
    unique_tokens: float,
    hit_before: float | None = None,
    hit_after: float | None = None,
    assumptions: Assumptions = DEFAULTS,
) -> Affinity:
    share, chance = shared_share(shared_tokens, unique_tokens), random_return_chance(pods)
    modelled = _model(pods, shared_tokens, unique_tokens, assumptions)
    if hit_before is not None and hit_after is not None:
        cut = miss_cut(hit_before, hit_after)
    elif hit_before is None and hit_after is None:
        cut, hit_before, hit_after = None, modelled.random_hit_rate, modelled.affinity_hit_rate
    else:
        raise InputError("give both hit rates (--hit-before and --hit-after), or neither")

    tokens = shared_tokens + unique_tokens
    # A pod computes the last token of a prompt even when it holds all of it.
    before_s, after_s = (
        max(1, tokens * (1 - hit)) / assumptions.prefill_tokens_per_s
        for hit in (hit_before, hit_after)
    )
    too_high = cut is not None and max(hit_before, hit_after) > share + _ROUNDING
    return Affinity(
        shared_share=share,
        random_return_chance=chance,
        miss_cut=cut,
        modelled=modelled,
        hit_before=hit_before,
        hit_after=hit_after,
        end_to_end_multiplier=end_to_end_multiplier(
            before_s, after_s, assumptions.output_tokens, assumptions
        ),
        leading_tokens_to_read=math.ceil(shared_tokens),
        trim_tokens_to_match=_trim_to_match(shared_tokens, share, hit_before, hit_after),
        warning=f"Only {share:.1%} of tokens are shared, so no cache can hit more than that."
        if too_high
        else None,
    )


def _trim_to_match(shared_tokens: float, share: float, before: float, after: float) -> int | None:
    """Shared tokens to delete so that the old balancer computes as little as routing would.

    The chance of a hit is held fixed, though a shorter prefix would also fit the cache better.
    """
    if after <= before:
        return 0
    if after > share:
        return None
    return math.ceil(round(shared_tokens * (after - before) / (share - before), 6))


def _model(pods: float, shared: float, unique: float, assumptions: Assumptions) -> Modelled:
    # Under random routing every pod sees every prefix; under affinity the caches add up.
    popularity = _popularity(assumptions.prefixes, assumptions.popularity_skew)
    random, affinity = (
        shared_share(shared, unique) * _prefix_hit_chance(cache, shared, unique, popularity)
        for cache in (assumptions.cache_tokens, assumptions.cache_tokens * pods)
    )
    return Modelled(random, affinity, 1 - (1 - affinity) / (1 - random) if random < 1 else 0)


def _popularity(prefixes: int, skew: float) -> list[tuple[int, float]]:
    """Zipf's law as (prefixes, chance of each), with near ranks grouped to bound the work."""
    groups, rank = [], 1
    while rank <= prefixes:
        size = min(1 + rank // 20, prefixes - rank + 1)
        groups.append((size, (rank + (size - 1) / 2) ** -skew))
        rank += size
    total = sum(size * weight for size, weight in groups)
    return [(size, weight / total) for size, weight in groups]


def _prefix_hit_chance(
    cache_tokens: float, shared: float, unique: float, popularity: list[tuple[int, float]]
) -> float:
    """The chance that a request finds its prefix cached.

    By Che's approximation, an LRU cache holds what the last `window` requests brought in.
    """

    def held(chance: float, window: float) -> float:
        return min(1, window) if chance >= 1 else -math.expm1(window * math.log1p(-chance))

    def tokens_in(window: float) -> float:
        return unique * window + shared * sum(n * held(p, window) for n, p in popularity)

    low, high = 1e-24, 1e72
    for _ in range(60):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if tokens_in(middle) <= cache_tokens else (low, middle)
    return min(1.0, round(sum(n * p * held(p, low) for n, p in popularity), 9))
