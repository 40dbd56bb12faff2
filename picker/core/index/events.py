"""Applies a pod's KV events to its cache: finds their place in the tree, and confirms or evicts."""

from collections.abc import Sequence

from picker.core.facts import (
    BlocksOffloaded,
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheIsHybrid,
    EngineHash,
    EventsLost,
    Observation,
    TokensStored,
    WindowStored,
)
from picker.core.index.bitmaps import CPU, MAIN, STORAGE, WINDOW
from picker.core.index.engine_hashes import BLOCKS_PER_SEGMENT, Segment, pack_hashes
from picker.core.index.hit_rule import SlidingWindow
from picker.core.index.keys import KEY_BYTES, block_keys, root_key, unpack
from picker.core.index.memory import room_for_inferred
from picker.core.index.pending import PendingBlocks
from picker.core.index.pod_cache import PodCache
from picker.core.index.tree import Position

_TIERS: dict[str | None, int] = {None: MAIN, "cpu": CPU, "storage": STORAGE, "window": WINDOW}
# A look at the memory budget costs as much as storing a block, so it waits for this many.
_BLOCKS_PER_TRIM = 256


def apply_event(cache: PodCache, event: Observation) -> Sequence[PendingBlocks]:
    """Updates the cache, and returns the pending prompts whose last block the event confirms."""
    match event:
        case TokensStored() if len(event.hashes) == 1 and _append(cache, event):
            _count_stored(cache, 1)
        case TokensStored() | BlocksStored():
            return _store(cache, event)
        case BlocksRemoved():
            cache.evictions += 1
            cache.blocks.evict(pack_hashes(event.hashes[::-1]), _TIERS[event.tier])
        case BlocksOffloaded():
            _copy_to_tier(cache, pack_hashes(event.hashes), _TIERS[event.tier])
        case WindowStored():
            window = SlidingWindow.of(event.window_tokens, event.block_size, cache.block_size)
            # A group whose hashes match none of the main cache's would veto every hit.
            if window and _copy_to_tier(cache, pack_hashes(event.hashes), WINDOW):
                cache.hit_rule.window = window
        case CacheIsHybrid():
            cache.hit_rule.is_hybrid = True
        case CacheCleared():
            cache.trust = 1.0  # The entries that lost it are gone.
            cache.hit_rule.is_hybrid = False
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
    return cache.blocks.append(parent, engine_hash, event.tokens)


def _store(cache: PodCache, event: TokensStored | BlocksStored) -> Sequence[PendingBlocks]:
    tier = _TIERS[event.tier] if isinstance(event, TokensStored) else MAIN
    hashes = pack_hashes(event.keys if isinstance(event, BlocksStored) else event.hashes)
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
            cache.orphan_blocks += len(hashes) // KEY_BYTES
            return ()
        after, position = parent[0] if tier == MAIN else None, (parent[0].node, parent[1] + 1)
    keys = hashes if isinstance(event, BlocksStored) else _keys(cache, event, position)
    spans = cache.tree.insert(position, keys)
    cache.blocks.store(spans, hashes, tier, after)
    if tier != MAIN:
        cache.uses_tier(tier)
        cache.trim()
        return ()
    _count_stored(cache, len(hashes) // KEY_BYTES + BLOCKS_PER_SEGMENT)
    return cache.pending.ending_in(spans)


def _find_parent(
    cache: PodCache, parent: EngineHash, event: TokensStored | BlocksStored, tier: int
) -> tuple[Segment, int] | None:
    """The parent's block. One stored before we listened is looked for in the prompts sent here."""
    engine_hash, tables = pack_hashes((parent,)), cache.blocks.hashes
    known = tables[MAIN].find(engine_hash)
    if known or isinstance(event, BlocksStored):
        return known
    if tier != MAIN:
        return tables[tier].find(engine_hash)
    if (prefix := cache.pending.prefix_of(event)) is None:
        return None
    node, _, blocks = cache.tree.insert(cache.tree.start, prefix)[-1]
    cache.blocks.add_hashes((node, blocks - 1, 1), engine_hash, MAIN)
    return tables[MAIN].find(engine_hash)


def _keys(cache: PodCache, event: TokensStored, position: Position) -> bytes:
    if event.parent is None:
        parent = root_key(cache.index.key_seed, event.adapter, event.salt)
    else:
        parent = unpack(position[0].keys)[position[1] - 1]
    return block_keys(parent, event.tokens, event.block_size)


def _copy_to_tier(cache: PodCache, hashes: bytes, tier: int) -> bool:
    """Confirms blocks of the main cache in another tier. Returns whether any was known."""
    known = list(cache.blocks.hashes[MAIN].locate(hashes))
    for segment, bits in reversed(known):
        blocks = bits.bit_count()
        start = bits.bit_length() - blocks
        cache.blocks.store([(segment.node, start, blocks)], segment.part(start, blocks), tier)
        cache.uses_tier(tier)
    cache.trim()
    return bool(known)


def _count_stored(cache: PodCache, weight: int) -> None:
    """Notes that blocks were confirmed, and has inferred ones give way to them."""
    cache.silent_prefills = 0
    cache.untrimmed_blocks += weight
    if cache.untrimmed_blocks >= _BLOCKS_PER_TRIM:
        cache.trim()
    elif (inferred := cache.blocks.inferred).blocks:
        room = room_for_inferred(cache.blocks, cache.capacity_tokens // cache.block_size)
        if inferred.blocks > room:
            cache.blocks.trim_inferred(inferred, room)
