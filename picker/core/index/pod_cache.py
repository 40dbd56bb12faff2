"""What we believe of one pod's prefix cache: its shape, its blocks and the prompts on their way.

`events` applies the pod's KV events to it, `trust` checks it against the hits that the pod reports,
and `memory` bounds it.
"""

from itertools import count

from picker.core.facts import PodMetrics
from picker.core.index.bitmaps import CPU, STORAGE
from picker.core.index.hit_rule import HitRule
from picker.core.index.keys import TEXT_BLOCK_SIZE, Prompt, confirmable_blocks, pack
from picker.core.index.memory import trim
from picker.core.index.pending import PendingBlocks, PendingPrompts
from picker.core.index.pod_blocks import PodBlocks
from picker.core.index.prefix_index import PrefixIndex
from picker.core.index.tree import slice_spans

# Used until the pod's events or metrics say otherwise.
_ASSUMED_BLOCK_SIZE = 16
_ASSUMED_CACHE_TOKENS = 400_000
# After this many prefills in a row with no event, the stream is taken for dead.
_SILENT_PREFILLS = 32


class PodCache:
    """One pod's entry in the index. It takes the lowest free slot, until `abandon`."""

    def __init__(self, index: PrefixIndex) -> None:
        self.index, self.tree, self.slot = index, index.tree, index.lowest_free_slot()
        self._clock = count(1)
        self.blocks = PodBlocks(self.tree, self._clock, _ASSUMED_BLOCK_SIZE)
        self.pending = PendingPrompts()
        self.hit_rule = HitRule()
        self.block_size, self.capacity_tokens = _ASSUMED_BLOCK_SIZE, _ASSUMED_CACHE_TOKENS
        self.trust = 1.0
        self.hears_events = self.is_abandoned = self._size_is_from_events = False
        self._caches_prefixes = True
        self.silent_prefills = 0  # Since the last event.
        self.untrimmed_blocks = 0  # Stored since the last `trim`.
        self.evictions = self.orphan_blocks = self.dropped_blocks = 0  # Totals.
        self._register()

    def block_size_for(self, prompt: Prompt) -> int:
        return self.block_size if prompt.exact else TEXT_BLOCK_SIZE

    def has_confirmed(self, prompt: Prompt) -> bool:
        """Whether events say that the pod holds the prompt's last block."""
        length = confirmable_blocks(prompt, self.block_size)
        path = self.tree.find(pack(prompt.keys(self.block_size)[:length])) if length else []
        last = slice_spans(path, length - 1, length)
        return bool(last) and not any(self.blocks.unconfirmed(last))

    def reserve(self, prompt: Prompt, keys: bytes) -> PendingBlocks:
        """Marks what the pod lacks of a prompt as pending, until `release`."""
        size = self.block_size_for(prompt)
        path = self.tree.insert(self.tree.start, keys)
        confirmed, known = self.blocks.match_lengths(path)
        confirmable, spans = confirmable_blocks(prompt, size), slice_spans(path, known, len(keys))
        now = next(self._clock)
        pending = PendingBlocks(prompt, size, now, confirmed, known, confirmable, path, spans)
        self.pending.add(pending)
        self.blocks.add_pending(spans)
        if path:
            path[-1][0].refs += 1
        return pending

    def release(self, pending: PendingBlocks, *, prefilled: bool) -> None:
        """Ends pending blocks, once. After a prefill, those still unconfirmed become inferred."""
        if pending not in self.pending.open:
            return
        self.pending.remove(pending)
        if pending.path:
            if prefilled and pending.block_size == self.block_size_for(pending.prompt):
                self._infer(pending)
            self.blocks.remove_pending(pending.spans)
            self.tree.release(pending.path[-1][0])

    def learn_shape(self, metrics: PodMetrics) -> None:
        if self._caches_prefixes != (metrics.prefix_caching is not False):
            self._caches_prefixes = not self._caches_prefixes
            self._register()
        if metrics.block_size and not self._size_is_from_events:
            self.resize(metrics.block_size)
        self.capacity_tokens = metrics.cache_tokens or self.capacity_tokens
        self.trim()

    def hear(self, block_size: int) -> None:
        """Notes that events arrive. Their block size outranks the one in the metrics."""
        if block_size != self.block_size:
            self.resize(block_size)
        self._size_is_from_events = self.hears_events = True

    def resize(self, block_size: int) -> None:
        if block_size != self.block_size:
            self.block_size = block_size
            self._replace_blocks()

    def uses_tier(self, tier: int) -> None:
        if tier in (CPU, STORAGE):
            self.index.offloading_holders |= 1 << self.blocks.holder

    def trim(self) -> None:
        self.untrimmed_blocks = 0
        self.dropped_blocks += trim(self.index, self.blocks, self.capacity_tokens, self.block_size)

    def demote_confirmed(self) -> None:
        """Treats confirmed blocks as inferred, so that those whose removal was lost age out."""
        self.blocks.demote_confirmed()
        self.trim()

    def clear(self) -> None:
        """Forgets all but the prompts in flight."""
        self._replace_blocks()
        self._size_is_from_events = False

    def abandon(self) -> None:
        """Leaves nothing in the index, so that the slot can go to another pod."""
        for pending in list(self.pending.open):
            self.release(pending, prefilled=False)
        self._replace_blocks()
        self.index.unregister(self.slot)
        self.tree.remove_holder(self.blocks.holder)
        self.is_abandoned = True

    def _infer(self, pending: PendingBlocks) -> None:
        blocks, prompt, path = self.blocks, pending.prompt, pending.path
        new = list(blocks.unconfirmed(slice_spans(path, pending.confirmed_length, 1 << 62)))
        for node, bits in reversed(new):  # The engine evicts a prompt's tail before its head.
            blocks.infer(node, bits, is_text=not prompt.exact)
        if new and prompt.exact:
            self.pending.note_served(prompt)
            owed = slice_spans(path, pending.known_length, pending.confirmable_length)
            pending.was_silent = any(blocks.unconfirmed(owed))
            self.silent_prefills += pending.was_silent
            if self.hears_events and self.silent_prefills >= _SILENT_PREFILLS:
                self.hears_events = False
                blocks.demote_confirmed()
        self.trim()

    def _replace_blocks(self) -> None:
        """Starts again under a new holder number, which is quick however much the pod held."""
        if self.is_abandoned:
            return
        old, self.blocks = self.blocks, PodBlocks(self.tree, self._clock, self.block_size)
        self.hit_rule.window = None
        for pending in self.pending.open:
            self.blocks.add_pending(pending.spans)
        self._register()
        old.discard()

    def _register(self) -> None:
        size = self.block_size if self._caches_prefixes else None
        self.index.register(self.slot, self.blocks.holder, size)
        for tier, table in enumerate(self.blocks.hashes):
            if table.blocks:
                self.uses_tier(tier)
