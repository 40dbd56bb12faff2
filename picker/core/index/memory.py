"""Keeps one pod's blocks within its cache's size, and within its share of the index's memory.

The share is counted in blocks. A stored run of under 16 is charged as 16, on average, and a
one-token page as a quarter of a block. A pod that is routed by history has two caches, which split
its share. Outside it are the keys that `audit` logs, up to a sixteenth as much again, and the few
recent prompts that `pending` keeps.
"""

from picker.core.index.bitmaps import CPU, MAIN, STORAGE, WINDOW
from picker.core.index.keys import TEXT_BLOCK_SIZE
from picker.core.index.pod_blocks import PodBlocks
from picker.core.index.prefix_index import PrefixIndex


def room_for_inferred(blocks: PodBlocks, capacity_blocks: int) -> int:
    """The part of the cache that events do not account for, which inferred blocks stand for."""
    # They keep a little room regardless, for blocks whose event is still on its way.
    return max(capacity_blocks - blocks.copies, capacity_blocks // 8)


def trim(
    index: PrefixIndex, blocks: PodBlocks, share: int, capacity_tokens: int, capacity_blocks: int
) -> int:
    """Drops the oldest blocks that do not fit, and returns how many confirmed ones that was.

    Of the pod's share, six eighths are for confirmed blocks, tier by tier. Inferred blocks get an
    eighth and whatever those leave. Inferred text gets the last eighth.
    """
    index.tree.do_deferred_work()
    if index.tree_is_full:
        share = min(share, blocks.total // blocks.density * 7 // 8)
    eighth = share // 8
    room, dropped = 6 * eighth, 0
    for tier in (MAIN, *range(WINDOW, len(blocks.hashes)), CPU, STORAGE):
        if (table := blocks.hashes[tier]).blocks:
            dropped += blocks.trim_hashes(tier, max(0, room))
            room -= table.weight
    if blocks.inferred.blocks:
        kept = room_for_inferred(blocks, capacity_blocks)
        blocks.trim_inferred(blocks.inferred, kept, max(0, room) + eighth)
    if blocks.inferred_text.blocks:
        blocks.trim_inferred(blocks.inferred_text, capacity_tokens // TEXT_BLOCK_SIZE, eighth)
    return dropped
