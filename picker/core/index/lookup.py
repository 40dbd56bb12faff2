"""The look-up: one walk down the tree that tells what every pod holds of a prompt."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from picker.core.index.bitmaps import CPU, MAIN, STORAGE, bitmap, match_length
from picker.core.index.hit_rule import longest_hit
from picker.core.index.keys import TEXT_BLOCK_SIZE, Prompt, pack
from picker.core.index.pod_cache import PodCache
from picker.core.index.prefix_index import PrefixIndex
from picker.core.index.tree import FEW_BITMAPS, Node, Span, slice_spans

_HOLDERS_PER_BITMAP = 64  # Keeps a node's table no larger than the records that it sums up.

_Counts: TypeAlias = NDArray[np.int64]


class Lookup:
    """What each pod holds of one prompt, in arrays by slot. It is valid until the index changes."""

    def __init__(self, index: PrefixIndex, prompt: Prompt) -> None:
        index.before_lookup()
        index.tree.do_deferred_work()
        self.prompt, self._index = prompt, index
        self._holders = index.holders_by_block_size
        if not prompt.exact:
            self._holders = {TEXT_BLOCK_SIZE: sum(self._holders.values())}
        self._keys = {size: pack(prompt.keys(size)) for size in self._holders}
        self._paths = {size: index.tree.find(keys) for size, keys in self._keys.items()}
        self.matched_tokens = main = self._match(MAIN)
        # The tokens that follow those: in CPU memory, and then with storage too.
        self.offloaded: tuple[_Counts, _Counts] | None = None
        if prompt.exact and index.offloading_holders:
            cpu, storage = (np.maximum(self._match(tiers), main) for tiers in (CPU, STORAGE))
            self.offloaded = cpu - main, storage - cpu

    def matched_and_hit_tokens(self, cache: PodCache) -> tuple[int, int]:
        """The leading tokens that a pod has, and how many of them its engine would reuse."""
        matched, rule, size = self.matched_tokens.item(cache.slot), cache.hit_rule, cache.block_size
        if not (matched and rule.is_hybrid and self.prompt.exact):
            return matched, matched
        match, hit = rule.match_and_hit(cache.blocks, self._paths[size], matched // size)
        return match * size, hit * size

    def keys_for(self, cache: PodCache) -> bytes:
        """The prompt's packed keys, at the pod's block size."""
        size = cache.block_size_for(self.prompt)
        return self._keys.get(size) or pack(self.prompt.keys(size))

    def _match(self, tiers: int) -> _Counts:
        """The leading tokens that each slot holds in the tiers up to this one."""
        index = self._index
        by_holder = np.zeros(index.tree.holder_count, np.int64)
        for size, holders in self._holders.items():
            among = holders if tiers == MAIN else holders & index.offloading_holders
            if among and (path := self._paths[size]):
                path = slice_spans(path, 0, longest_hit(self.prompt.tokens, size))
                lengths = _match_lengths(path, among, tiers, len(by_holder))
                if (sparse := among & index.sparse_holders) and self.prompt.exact:
                    _extend_to_furthest(lengths, path, sparse)
                if (dropping := among & index.dropping_holders) and self.prompt.exact:
                    lengths -= _unpack(dropping, len(lengths)) & (lengths > 0)
                by_holder += size * lengths
        return by_holder[index.holder_by_slot]


def _match_lengths(path: list[Span], among: int, tiers: int, width: int) -> _Counts:
    """How many of the path's leading blocks each holder in the mask `among` has, by holder."""
    lengths = np.zeros(width, np.int64)
    crowd = max(FEW_BITMAPS, width // _HOLDERS_PER_BITMAP)
    stops: dict[int, int] = {}  # A match length -> the mask of the holders that end there.
    depth = 0
    for node, _, blocks in path:
        if len(node.holders) > crowd:
            held = np.minimum(_table(node, width)[tiers, :width], blocks, dtype=np.int64)
            chosen = _unpack(among, width)
            np.copyto(lengths, held + depth, where=chosen)
            among &= int.from_bytes(np.packbits(held == blocks, bitorder="little").data, "little")
        else:
            onward, ended = 0, among
            for bits, mask in node.holders.items():
                if mask := mask & among:
                    ended ^= mask
                    if (stop := match_length(bits, tiers)) >= blocks:
                        onward |= mask
                    else:
                        stops[depth + stop] = stops.get(depth + stop, 0) | mask
            if ended:
                stops[depth] = stops.get(depth, 0) | ended
            among = onward
        depth += blocks
        if not among:
            break
    stops[depth] = stops.get(depth, 0) | among
    for stop, stopped in stops.items():
        if stop and stopped:
            lengths[_chosen(stopped, width)] = stop
    return lengths


def _extend_to_furthest(lengths: _Counts, path: list[Span], among: int) -> None:
    """Makes these holders' matches end at the last block that they have, whatever they lack."""
    depth = sum(blocks for _, _, blocks in path)
    for node, _, blocks in reversed(path):
        depth -= blocks
        for bits, mask in node.holders.items():
            if (mask := mask & among) and (end := (bits & bitmap(0, blocks)).bit_length()):
                chosen = _chosen(mask, len(lengths))
                lengths[chosen] = np.maximum(lengths[chosen], depth + end)
                among ^= mask
        if not among:
            return


def _table(node: Node, width: int) -> NDArray[np.uint16]:
    """Each holder's match length within a node that is held in many different ways."""
    if node.match_lengths is None or node.match_lengths.shape[1] < width:
        node.match_lengths = np.zeros((STORAGE + 1, width + width // 8), np.uint16)
        for bits, mask in node.holders.items():
            chosen = _chosen(mask, width)
            for tiers, row in enumerate(node.match_lengths[:, :width]):
                row[chosen] = match_length(bits, tiers)
    return node.match_lengths


def _chosen(mask: int, width: int) -> int | NDArray[np.bool_]:
    return _unpack(mask, width) if mask & (mask - 1) else mask.bit_length() - 1


def _unpack(mask: int, width: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(mask.to_bytes(width // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=width, bitorder="little").view(np.bool_)
