"""Applies a pod's KV events to its cache: finds their place in the tree, and confirms or evicts.

A block that is stored again is a second copy, and takes a second removal. The exception is a
request that sets vLLM's `kv_cache_report_mode` to `full`, whose hits are announced as stores too.
The pod's reported hits correct those counts.
"""

from collections.abc import Sequence

from picker.core.facts import (
    MAX_GROUPS,
    BlocksOffloaded,
    BlocksRemoved,
    CacheCleared,
    CacheIsHybrid,
    EngineHash,
    EventsLost,
    Fact,
    KeysStored,
    TokensStored,
    WindowStored,
)
from picker.core.index.bitmaps import CPU, MAIN, STORAGE, WINDOW, bitmap, leading_ones
from picker.core.index.engine_hashes import BLOCKS_PER_SEGMENT, Segment, pack_hashes
from picker.core.index.hit_rule import SAVED_STATE, SlidingWindow
from picker.core.index.keys import KEY_BYTES, TOKEN_BYTES, block_keys, root_key, unpack
from picker.core.index.pending import PendingBlocks
from picker.core.index.pod_cache import PodCache
from picker.core.index.tree import Position, Span, slice_spans

_TIERS: dict[str | None, int] = {None: MAIN, "cpu": CPU, "storage": STORAGE}


def apply_event(cache: PodCache, event: Fact) -> Sequence[PendingBlocks]:
    """Updates the cache, and returns the pending prompts whose last block the event confirms."""
    match event:
        case TokensStored():
            if cache.hit_rule.is_hybrid or event.window_tokens:
                return _store_in_hybrid(cache, event)
            if len(event.hashes) != 1 or not _append(cache, event):
                return _store(cache, event)
        case BlocksRemoved():
            cache.evictions += 1
            is_plain = event.group is None and event.tier != "window"
            tier = _TIERS[event.tier] if is_plain else _tier_of_group(cache, event)
            if tier is not None:
                cache.blocks.evict(pack_hashes(event.hashes[::-1]), tier)
        case KeysStored():
            return _store(cache, event)
        case BlocksOffloaded():
            _copy_to_tier(cache, pack_hashes(event.hashes), _TIERS[event.tier])
        case WindowStored():
            _store_window(cache, event)
        case CacheIsHybrid():
            cache.hit_rule.is_hybrid = True
            cache.hit_rule.has_unknown_group |= event.has_unknown_group
        case CacheCleared():
            if cache.hears_events and cache.blocks.total:
                cache.audit.contradict()
            cache.trust = 1.0  # The entries that lost it are gone.
            cache.hit_rule.is_hybrid = cache.match_unit is not None
            cache.hit_rule.has_unknown_group = False
            cache.clear()
        case EventsLost():
            cache.demote_confirmed()
    return ()


def _append(cache: PodCache, event: TokensStored) -> bool:
    """Tries the short way for the commonest event by far: one more block of an answer."""
    if event.tier or event.parent is None or event.block_size != cache.block_size:
        return False
    cache.hear(event.block_size)
    parent, engine_hash = pack_hashes((event.parent,)), pack_hashes(event.hashes)
    if appended := cache.blocks.append(parent, engine_hash, event.tokens, cache.index.key_seed):
        _count_stored(cache, 1)
    return appended


def _store(cache: PodCache, event: TokensStored | KeysStored) -> Sequence[PendingBlocks]:
    tier = _TIERS[event.tier] if isinstance(event, TokensStored) else MAIN
    hashes = pack_hashes(event.keys if isinstance(event, KeysStored) else event.hashes)
    if tier == MAIN:
        cache.hear(event.block_size)
    elif event.block_size != cache.block_size or cache.blocks.hashes[MAIN].find(
        hashes[-KEY_BYTES:]
    ):
        # A tier's events may leave out the salt, so what the main cache has said comes first.
        _copy_to_tier(cache, hashes, tier)
        return ()
    after, position = None, cache.tree.start
    if event.parent is not None:
        parent = _find_parent(cache, event.parent, event, tier)
        if parent is None:
            # This is normal for the blocks that follow an image, as its own are never confirmed.
            cache.orphan_blocks += len(hashes) // KEY_BYTES
            return ()
        after, position = parent[0] if tier == MAIN else None, (parent[0].node, parent[1] + 1)
    keys = hashes if isinstance(event, KeysStored) else _keys(cache, event, position)
    spans = cache.tree.insert(position, keys)
    cache.blocks.store(spans, hashes, tier, after)
    if tier != MAIN:
        cache.uses_tier(tier)
        cache.trim()
        return ()
    _count_stored(cache, len(hashes) // KEY_BYTES + BLOCKS_PER_SEGMENT)
    return cache.pending.ending_in(spans)


def _find_parent(
    cache: PodCache, parent: EngineHash, event: TokensStored | KeysStored, tier: int
) -> tuple[Segment, int] | None:
    """The parent's block. One stored before we listened is looked for in the prompts sent here."""
    engine_hash, tables = pack_hashes((parent,)), cache.blocks.hashes
    known = tables[MAIN].find(engine_hash)
    if known or isinstance(event, KeysStored):
        return known
    if tier != MAIN:
        return tables[tier].find(engine_hash)
    if (prefix := cache.pending.prefix_of(event, event.block_size)) is None:
        return None
    node, _, blocks = cache.tree.insert(cache.tree.start, prefix)[-1]
    cache.blocks.add_hashes((node, blocks - 1, 1), engine_hash, MAIN)
    return tables[MAIN].find(engine_hash)


def _keys(cache: PodCache, event: TokensStored, position: Position) -> bytes:
    if event.parent is None:
        parent = root_key(cache.index.key_seed, event.adapter, event.salt)
    else:
        parent = unpack(position[0].keys)[position[1] - 1]
    return block_keys(parent, event.tokens, cache.block_size, cache.index.key_seed)


def _copy_to_tier(cache: PodCache, hashes: bytes, tier: int) -> bool:
    """Confirms blocks of the main cache in another tier. Returns whether any was known."""
    known: dict[Segment, int] = {}
    for segment, bits in cache.blocks.hashes[MAIN].locate(hashes):
        known[segment] = known.get(segment, 0) | bits
    for segment, bits in reversed(known.items()):
        while bits:
            start = leading_ones(~bits)
            blocks = leading_ones(bits >> start)
            bits ^= bitmap(start, blocks)
            cache.blocks.store([(segment.node, start, blocks)], segment.part(start, blocks), tier)
        cache.uses_tier(tier)
    cache.trim()
    return bool(known)


def _count_stored(cache: PodCache, weight: int) -> None:
    cache.silent_prefills = 0
    cache.make_room(weight)


# Hybrid models. `hit_rule` describes their layouts.


def _store_window(cache: PodCache, event: WindowStored) -> None:
    """Marks the main group's blocks that another group has too. Its smaller ones go unrecorded."""
    rule, tier = cache.hit_rule, WINDOW + event.group
    rule.is_hybrid = True
    window = SlidingWindow.of(event.window_tokens, event.block_size, cache.block_size)
    if event.group >= MAX_GROUPS or (rule.units_per_block > 1 and event.window_tokens > 1):
        rule.has_unknown_group = True
        return
    cache.blocks.add_tiers(tier)
    # A group whose hashes match none of the main cache's would veto every hit.
    if _copy_to_tier(cache, pack_hashes(event.hashes), tier):
        rule.windows[tier] = SAVED_STATE if rule.units_per_block > 1 else window


def _tier_of_group(cache: PodCache, event: BlocksRemoved) -> int | None:
    if (tier := WINDOW + (event.group or 0)) in cache.hit_rule.windows:
        return tier
    return None if event.tier else MAIN


def _store_in_hybrid(cache: PodCache, event: TokensStored) -> Sequence[PendingBlocks]:
    rule, size = cache.hit_rule, event.block_size
    if event.tier:
        return _store(cache, event)
    if event.window_tokens:
        return _store_in_window_only(cache, event, event.window_tokens)
    if MAIN in rule.windows:  # It has a full group after all.
        cache.audit.contradict()
        cache.clear()
    if len(event.hashes) == 1 and cache.is_part_of_block(size):  # A tail.
        return _store_sparse(cache, event, 0, 1) if size == cache.block_size else ()
    cache.hear(size)
    if (units := rule.units_per_block) > 1:
        return _store_sparse(cache, event, units - 1, units)
    return () if len(event.hashes) == 1 and _append(cache, event) else _store(cache, event)


def _store_in_window_only(
    cache: PodCache, event: TokensStored, window_tokens: int
) -> Sequence[PendingBlocks]:
    rule, size = cache.hit_rule, event.block_size
    cache.hear(size)
    if size != cache.block_size:
        return ()
    rule.is_hybrid, rule.windows[MAIN] = True, SlidingWindow.of(window_tokens, size, size)
    first = len(event.tokens) // TOKEN_BYTES // size - len(event.hashes)
    return _store_sparse(cache, event, first, 1)


def _store_sparse(
    cache: PodCache, event: TokensStored, first: int, step: int
) -> Sequence[PendingBlocks]:
    """Confirms only some of the blocks that an event's tokens span: every `step` from `first`."""
    rule, hashes = cache.hit_rule, pack_hashes(event.hashes)
    cache.hear(cache.engine_block_size)
    if not rule.is_sparse:
        rule.is_sparse = True
        cache.register()
    if len(event.tokens) == cache.block_size * TOKEN_BYTES:
        # A tail is announced again when its block fills, which can be long after its prompt.
        for table in cache.blocks.hashes:
            if known := table.find(hashes):
                spans = [(known[0].node, known[1], 1)]
                return _confirm_sparse(cache, spans, spans, hashes)
    if (position := _place_sparse(cache, event)) is None:
        cache.orphan_blocks += len(event.hashes)
        return ()
    keys = _keys(cache, event, position)
    if first and event.window_tokens and not rule.dropped_blocks and _ends_prompt(cache, keys):
        first, keys = first - 1, keys[:-KEY_BYTES]  # A repeat would compute that block again.
    spans = cache.tree.insert(position, keys)
    end = len(keys) // KEY_BYTES
    runs = [(first, end)] if step == 1 else [(at, at + 1) for at in range(first, end, step)]
    kept = [span for run in runs for span in slice_spans(spans, *run)]
    return _confirm_sparse(cache, spans, kept, hashes)


def _confirm_sparse(
    cache: PodCache, spans: list[Span], kept: list[Span], hashes: bytes
) -> Sequence[PendingBlocks]:
    cache.blocks.store(kept, hashes, MAIN)
    _count_stored(cache, len(hashes) // KEY_BYTES + len(kept) * BLOCKS_PER_SEGMENT)
    return cache.pending.ending_in(spans)


def _place_sparse(cache: PodCache, event: TokensStored) -> Position | None:
    """Where an event's tokens start. In a sparse layout, its parent is often never announced."""
    if event.parent is None:
        return cache.tree.start
    table, size = cache.blocks.hashes[MAIN], cache.block_size
    if parent := table.find(pack_hashes((event.parent,))):
        return parent[0].node, parent[1] + 1
    prefix = cache.pending.prefix_of_ending(event.tokens, size, cache.index.key_seed)
    if prefix := prefix or cache.pending.prefix_of(event, size):
        node, _, blocks = cache.tree.insert(cache.tree.start, prefix)[-1]
        return node, blocks
    return None


def _ends_prompt(cache: PodCache, keys: bytes) -> bool:
    """Whether the last of these blocks holds the last token of a prompt just sent."""
    size, last = cache.block_size, unpack(keys)[-1]
    whole = (prompt.keys(size) for prompt in cache.pending.recent() if not prompt.tokens % size)
    return any(len(each) and each[-1] == last for each in whole)
