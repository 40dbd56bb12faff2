"""Checks what we believed a pod held against the hits that it reports, and acts on the difference.

A pod's trust runs from 0.1 to 1. With low trust its hits count for less and its blocks age out.
"""

from picker.core.index.bitmaps import bitmap
from picker.core.index.pending import PendingBlocks
from picker.core.index.pod_cache import PodCache
from picker.core.index.tree import slice_spans

# A shorter hit says little, as a block or two can be lost to rounding.
_MIN_JUDGED_TOKENS = 128
_KEPT_WHEN_WRONG = 0.6
_REGAINED_WHEN_RIGHT = 0.3
_FLOOR = 0.1

# One wrong prediction leaves trust above this, and two in a row take it below.
LOW_TRUST = 0.5
# Four in a row: the entries are worth less than none.
_NO_TRUST = 0.15


def credit(trust: float) -> float:
    """The share of a believed hit that a pick counts on."""
    return trust if trust < LOW_TRUST else 1.0


def check_hit(
    cache: PodCache, pending: PendingBlocks, believed: int, reported: int, *, maybe_evicted: bool
) -> None:
    """Corrects the blocks of a served prompt, and revises the pod's trust. Hits are in tokens."""
    size = pending.block_size
    # What follows an image is counted in estimated tokens, which no report can contradict.
    believed = min(believed, pending.confirmable_length * size)
    if reported < believed:
        end = min(pending.confirmed_length, believed // size)
        for node, start, blocks in slice_spans(pending.path, reported // size, end):
            cache.blocks.refute(node, bitmap(start, blocks), pending.made_at)
        if maybe_evicted or cache.hit_rule.is_upper_bound:
            return
    elif pending.was_silent and reported // size >= pending.confirmable_length:
        # The pod had all its blocks already, so it owed no event.
        pending.was_silent = False
        cache.silent_prefills = max(0, cache.silent_prefills - 1)
    if believed < _MIN_JUDGED_TOKENS:
        return
    before = cache.trust
    if 2 * reported < believed:
        cache.trust = max(_FLOOR, before * _KEPT_WHEN_WRONG)
    else:
        cache.trust += (1 - before) * _REGAINED_WHEN_RIGHT
    if cache.trust < _NO_TRUST <= before:
        cache.clear()
    elif cache.trust < LOW_TRUST <= before:
        cache.demote_confirmed()
