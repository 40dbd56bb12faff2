"""Checks what we believed a pod held against what it then did, and acts on the difference.

A pod's *trust* runs from 0.1 to 1, and follows the hits that it reports. With low trust its hits
count for less and its blocks age out.

Its *events* are judged too, since wrong ones can do more harm than none. They are contradicted when

- the pod reports far less than they confirmed, or a hybrid far more than they allowed,
- the pod has prefilled a prompt, and they announce other blocks but do not make that one a hit,
- they said that a prefix we sent had gone, and the pod then used it without storing it again, or
- they clear the cache, or shrink its block size.

When that keeps happening, the pod is routed by history alone until its events are right again.
"""

from picker.core.index.bitmaps import bitmap, leading_ones
from picker.core.index.hit_rule import longest_hit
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

# A hit that events denied is seen only if the request went to that pod all the same, so each one
# stands for several.
_DENIED_HIT_WEIGHT = 4.5
# Events promised a hit that was not there, and that history would not have promised.
_FALSE_HIT_WEIGHT = 2.6
# From here the stream is not wrong but silent, which `PodCache` deals with.
_SILENT_PREFILLS = 3


def credit(trust: float) -> float:
    """The share of a believed hit that a pick counts on."""
    return trust if trust < LOW_TRUST else 1.0


def check_hit(
    cache: PodCache, pending: PendingBlocks, believed: int, reported: int, *, maybe_changed: bool
) -> None:
    """Corrects the blocks of a served prompt, and revises the pod's trust. Hits are in tokens.

    `maybe_changed` means that other requests can have changed the hit after the pick.
    """
    if fallback := pending.fallback:
        if cache.history:
            check_hit(
                cache.history, fallback.pending, believed, reported, maybe_changed=maybe_changed
            )
        believed = fallback.hit_by_events
    size, rule = pending.block_size, cache.hit_rule
    # What follows an image is counted in estimated tokens, which no report can contradict.
    believed = min(believed, pending.confirmable_length * size)
    if rule.speculates and believed:
        _learn_drop(cache, pending, believed, reported)
    if reported < believed:
        if not rule.is_hybrid:  # Otherwise any of its groups may have caused the miss.
            end = min(pending.confirmed_length, believed // size)
            for node, start, blocks in slice_spans(pending.path, reported // size, end):
                cache.blocks.refute(node, bitmap(start, blocks), pending.made_at)
        if maybe_changed or rule.is_upper_bound:
            return
    elif pending.was_silent and reported // size >= pending.confirmable_length:
        # The pod had all its blocks already, so it owed no event.
        pending.was_silent = False
        cache.silent_prefills = max(0, cache.silent_prefills - 1)
    if (
        rule.windows
        and not maybe_changed
        and _window_was_denied(cache, pending, believed, reported)
    ):
        cache.audit.contradict(_DENIED_HIT_WEIGHT)
    if believed >= _MIN_JUDGED_TOKENS:
        is_wrong = 2 * reported < believed
        if is_wrong and (rule.is_sparse or 2 * reported < pending.confirmed_length * size):
            was_sent = cache.audit.served_before(pending.prompt, believed, pending.made_at)
            cache.audit.contradict(1.0 if was_sent else _FALSE_HIT_WEIGHT)
        _revise_trust(cache, is_wrong)


def judge_events(cache: PodCache, finished: PendingBlocks | None) -> None:
    """Reviews the prompts that events have yet to account for, and falls back or recovers.

    Events can trail a response. So a prompt counts against them only once they have announced its
    end, or a request that was sent after its prefill has `finished`. Nor does it count while they
    may be waiting to be read.
    """
    audit, feed = cache.audit, cache.index.feed
    reviews, audit.under_review = audit.under_review, []
    for review in reviews:
        pending, prefilled_at, prefilled_s = review
        missing = cache.unannounced(pending)
        is_announced = 0 < missing.bit_length() < pending.confirmable_length  # Its end, at least.
        if not (missing or _is_refused(cache, pending)):
            audit.agree()
        elif (
            finished is None
            or (finished.made_at < prefilled_at and not is_announced)
            or (feed and not feed.has_applied_until(prefilled_s))
        ):
            audit.under_review.append(review)
        elif cache.silent_prefills < _SILENT_PREFILLS:
            audit.contradict(_weight(cache, pending, missing))
    # A pool's pods run one program, so a fault that several have shown needs no more proof.
    if not cache.history and audit.has_doubt and cache.index.distrust_is_common:
        audit.distrust()
    if audit.distrusts_events != (cache.history is not None):
        cache.fall_back() if audit.distrusts_events else cache.recover()


def _learn_drop(cache: PodCache, pending: PendingBlocks, believed: int, reported: int) -> None:
    """Takes a reported hit as a vote on whether the pod's speculation drops a block."""
    size, tokens = pending.block_size, pending.prompt.tokens
    # History does not know of answers, which also lengthen a hit that stops short of the end.
    if not cache.hears_events and believed + 2 * size < tokens:
        return
    # A hybrid can drop a block that ends with the prompt, and so hit one more than we predict.
    if cache.hit_rule.is_hybrid and not tokens % size:
        return
    if not (reported - believed) % size:
        cache.vote_on_drop((reported - believed) // size)


def _revise_trust(cache: PodCache, is_wrong: bool) -> None:
    before = cache.trust
    if is_wrong:
        cache.trust = max(_FLOOR, before * _KEPT_WHEN_WRONG)
    else:
        cache.trust += (1 - before) * _REGAINED_WHEN_RIGHT
    if cache.trust < _NO_TRUST <= before:
        cache.clear()
    elif cache.trust < LOW_TRUST <= before:
        cache.demote_confirmed()


def _weight(cache: PodCache, pending: PendingBlocks, missing: int) -> float:
    """How much it counts that events never made this prompt a hit."""
    if not missing:
        return 1.0
    tokens = (leading_ones(~missing) + 1) * pending.block_size
    if cache.audit.served_before(pending.prompt, tokens, pending.made_at):
        return _DENIED_HIT_WEIGHT
    # If only its start is missing, that was stored before we listened.
    return float(pending.was_silent and missing.bit_length() == pending.confirmable_length)


def _is_refused(cache: PodCache, pending: PendingBlocks) -> bool:
    """Whether the other groups would refuse most of a prompt that the pod has just prefilled."""
    if not cache.hit_rule.windows:
        return False
    longest = min(
        longest_hit(pending.prompt.tokens, pending.block_size), pending.confirmable_length
    )
    return 2 * (cache.hit_rule.hit_length(cache.blocks, pending.path, longest) + 1) < longest


def _window_was_denied(
    cache: PodCache, pending: PendingBlocks, believed: int, reported: int
) -> bool:
    reported = min(reported, pending.confirmable_length * pending.block_size)
    if reported < 2 * believed + _MIN_JUDGED_TOKENS or cache.offloads:
        return False
    return cache.audit.served_before(pending.prompt, reported, pending.made_at)
