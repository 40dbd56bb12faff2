"""What we believe of one pod's prefix cache: its shape, its blocks and the prompts on their way.

`events` applies the pod's KV events to it, `trust` checks it against the hits that the pod reports,
and `memory` bounds it.

While a pod's events are distrusted it has a second cache, its `history`, which takes no events.
Look-ups then see only that one. The first goes on as before, so that it can be judged.
"""

from collections.abc import Iterator
from itertools import count, repeat

from picker.core.facts import PodMetrics
from picker.core.index.audit import Audit, Review, ServedPrompt
from picker.core.index.bitmaps import CPU, MAIN, STORAGE, bitmap
from picker.core.index.engine_hashes import BLOCKS_PER_SEGMENT
from picker.core.index.hit_rule import HitRule, longest_hit
from picker.core.index.keys import (
    KEY_BYTES,
    TEXT_BLOCK_SIZE,
    KeyedPrompt,
    Prompt,
    confirmable_blocks,
    pack,
)
from picker.core.index.memory import room_for_inferred, trim
from picker.core.index.pending import Fallback, PendingBlocks, PendingPrompts
from picker.core.index.pod_blocks import PodBlocks
from picker.core.index.prefix_index import PrefixIndex
from picker.core.index.tree import Node, slice_spans

# Used until the pod's events or metrics say otherwise.
_ASSUMED_BLOCK_SIZE = 16
_ASSUMED_CACHE_TOKENS = 400_000
# After this many prefills in a row with no event, the stream is taken for dead.
_SILENT_PREFILLS = 32
# Prompts share prefixes, so it takes more than a cache's worth of them to fill one.
_CACHES_LOGGED = 4
# A look at the memory budget costs as much as storing a block, so it waits for this many.
_BLOCKS_PER_TRIM = 256
_STEPS_PER_NODE = 8  # Of deferred work, to put a logged prompt back.


class PodCache:
    """One pod's entry in the index. It takes the lowest free slot, until `abandon`."""

    def __init__(self, index: PrefixIndex, slot: int | None = None) -> None:
        self.index, self.tree = index, index.tree
        self.slot = index.lowest_free_slot() if slot is None else slot
        self._clock = count(1)
        self.blocks = PodBlocks(self.tree, self._clock, _ASSUMED_BLOCK_SIZE)
        self.pending = PendingPrompts()
        self.hit_rule = HitRule()
        self.audit = Audit()
        self.history: PodCache | None = None
        self._is_history = slot is not None
        # The index's blocks are the engine's, unless it has a match unit.
        self.block_size = self.engine_block_size = _ASSUMED_BLOCK_SIZE
        self.match_unit: int | None = None
        self.capacity_tokens = _ASSUMED_CACHE_TOKENS
        self.trust = 1.0
        self.hears_events = self.is_abandoned = self._size_is_from_events = False
        self._metrics = PodMetrics()
        self.silent_prefills = 0  # Since the last event.
        self._untrimmed_blocks = 0  # Added since the last `trim`.
        self.evictions = self.orphan_blocks = self.dropped_blocks = 0  # Totals.
        self.register()

    @property
    def capacity_blocks(self) -> int:
        size = self.engine_block_size if self.hit_rule.is_sparse else self.block_size
        return self.capacity_tokens // size

    @property
    def reach_tokens(self) -> int:
        """How much it can keep in all. No engine tells a tier's size, so its content stands in."""
        hashes = self.blocks.hashes
        offloaded = max(hashes[CPU].blocks, hashes[STORAGE].blocks)
        return self.capacity_tokens + offloaded * self.block_size

    @property
    def offloads(self) -> bool:
        return any(self.blocks.hashes[tier].blocks for tier in (CPU, STORAGE))

    def block_size_for(self, prompt: Prompt) -> int:
        return self.block_size if prompt.exact else TEXT_BLOCK_SIZE

    def is_part_of_block(self, tokens: int) -> bool:
        """Whether the engine's block size is known, and is a multiple of this smaller one."""
        is_known = self._size_is_from_events or self._metrics.block_size is not None
        return is_known and tokens < self.engine_block_size and not self.engine_block_size % tokens

    def has_confirmed(self, prompt: Prompt) -> bool:
        """Whether events say that the pod holds the prompt's last block."""
        self.index.before_lookup()
        length = confirmable_blocks(prompt, self.block_size)
        if self.hit_rule.is_sparse:
            length = min(length, max(0, longest_hit(prompt.tokens, self.block_size)))
        path = self.tree.find(pack(prompt.keys(self.block_size)[:length])) if length else []
        last = slice_spans(path, length - 1, length)
        return bool(last) and not any(self.blocks.unconfirmed(last))

    def reserve(self, prompt: Prompt, keys: bytes) -> PendingBlocks:
        """Marks what the pod lacks of a prompt as pending, until `release`."""
        size, rule = self.block_size_for(prompt), self.hit_rule
        confirmable, hit = confirmable_blocks(prompt, size), 0
        if is_sparse := rule.is_sparse and prompt.exact:
            # What such a layout keeps ends where a repeat of the prompt would hit.
            longest = max(0, longest_hit(prompt.tokens, size))
            keys, confirmable = keys[: longest * KEY_BYTES], min(confirmable, longest)
        path = self.tree.insert(self.tree.start, keys)
        confirmed, known = self.blocks.match_lengths(path)
        if is_sparse or self.history:
            hit = rule.hit_length(self.blocks, path, max(0, longest_hit(prompt.tokens, size)))
            known = hit if is_sparse else known
        now, spans = next(self._clock), slice_spans(path, known, len(keys))
        pending = PendingBlocks(prompt, size, now, confirmed, known, confirmable, path, spans)
        self.pending.add(pending)
        self.index.pending_prompts += 1
        self.blocks.add_pending(spans)
        if path:
            path[-1][0].refs += 1
        if self.history:
            pending.fallback = Fallback(self.history._reserve_prompt(prompt), hit * size)
        return pending

    def release(self, pending: PendingBlocks, *, prefilled: bool) -> None:
        """Ends pending blocks, once. After a prefill, those still unconfirmed become inferred."""
        if pending not in self.pending.open:
            return
        self.pending.remove(pending)
        self.index.pending_prompts -= 1
        if pending.fallback and self.history:
            self.history.release(pending.fallback.pending, prefilled=prefilled)
        if prefilled and not self._is_history:
            self._log(pending)
        if pending.path:
            if prefilled and pending.block_size == self.block_size_for(pending.prompt):
                self._infer(pending)
            self.blocks.remove_pending(pending.spans)
            self.tree.release(pending.path[-1][0])

    def unannounced(self, pending: PendingBlocks) -> int:
        """A bitmap of the blocks that the pod had to store for a prompt, and no event confirms."""
        owed = self.hit_rule.kept(pending.confirmable_length) & ~bitmap(0, pending.known_length)
        # Only the nodes from `known_length` on matter, and `spans` has one for each.
        nodes = pending.path[len(pending.path) - len(pending.spans) :]
        depth = pending.known_length - pending.spans[0][1] if nodes else 0
        return owed & ~(self.blocks.held(nodes, MAIN, assumed=False) << depth)

    def learn_shape(self, metrics: PodMetrics) -> None:
        before, self._metrics = self._metrics, metrics
        if before.process_start_time not in (None, metrics.process_start_time):
            self.audit = Audit()  # It restarted, perhaps as another release.
            self.recover()
        rule, speculates = self.hit_rule, bool(metrics.speculates)
        if before.prefix_caching != metrics.prefix_caching or rule.speculates != speculates:
            rule.speculates = speculates
            self.register()
        self.match_unit = metrics.match_unit
        scraped_size = None if self._size_is_from_events else metrics.block_size
        self.resize(scraped_size or self.engine_block_size)
        self.capacity_tokens = metrics.cache_tokens or self.capacity_tokens
        self.trim()
        if self.history:
            self.history.learn_shape(metrics)

    def vote_on_drop(self, extra_blocks: int) -> None:
        before = self.hit_rule.dropped_blocks
        self.hit_rule.vote_on_drop(extra_blocks)
        if self.hit_rule.dropped_blocks != before:
            self.register()

    def hear(self, block_size: int) -> None:
        """Notes that events arrive. Their block size outranks the one in the metrics."""
        if block_size != self.engine_block_size:
            # It can seem to grow, if the first event was a tail. To shrink takes a restart.
            if self._size_is_from_events and block_size < self.engine_block_size:
                self.audit.distrust()
            self.resize(block_size)
        self._size_is_from_events = self.hears_events = True

    def resize(self, engine_block_size: int) -> None:
        unit = self.match_unit
        self.hit_rule.is_hybrid |= unit is not None
        size = unit if unit and not engine_block_size % unit else engine_block_size
        if (size, engine_block_size) != (self.block_size, self.engine_block_size):
            self.block_size, self.engine_block_size = size, engine_block_size
            self.hit_rule.units_per_block = engine_block_size // size
            self._replace_blocks()

    def uses_tier(self, tier: int) -> None:
        if tier in (CPU, STORAGE) and not self.history:
            self.index.offloading_holders |= 1 << self.blocks.holder

    def make_room(self, weight: int) -> None:
        """Drops the oldest inferred blocks that do not fit, after about `weight` were added."""
        self._untrimmed_blocks += weight
        if self._untrimmed_blocks >= _BLOCKS_PER_TRIM:
            self.trim()
        elif (inferred := self.blocks.inferred).blocks:
            room = room_for_inferred(self.blocks, self.capacity_blocks)
            if inferred.blocks > room:
                self.blocks.trim_inferred(inferred, room)

    def trim(self) -> None:
        self._untrimmed_blocks = 0
        capacity = self.capacity_tokens, self.capacity_blocks
        share = self.index.blocks_per_pod // (2 if self.history or self._is_history else 1)
        self.dropped_blocks += trim(self.index, self.blocks, share, *capacity)

    def demote_confirmed(self) -> None:
        """Treats confirmed blocks as inferred, so that those whose removal was lost age out."""
        self.audit.disturb(next(self._clock))
        self.blocks.demote_confirmed()
        self.trim()

    def clear(self) -> None:
        """Forgets all but the prompts in flight."""
        self._replace_blocks()
        self._size_is_from_events = False

    def fall_back(self) -> "PodCache":
        """Has look-ups see routing history alone, rebuilt from the prompts that were served."""
        history = self.history = PodCache(self.index, self.slot)
        self.index.distrusted_pods += 1
        history.resize(self.engine_block_size)
        history.learn_shape(self._metrics)
        for pending in self.pending.open:
            believed = pending.confirmed_length * pending.block_size
            pending.fallback = Fallback(history._reserve_prompt(pending.prompt), believed)
        self.tree.defer(history._replay(list(self.audit.served)))
        return history

    def recover(self) -> None:
        """Has look-ups see what events say again."""
        history, self.history = self.history, None
        if history:
            self.index.distrusted_pods -= 1
            history.abandon()
            self.register()

    def abandon(self) -> None:
        """Leaves nothing in the index, so that the slot can go to another pod."""
        self.recover()
        for pending in list(self.pending.open):
            self.release(pending, prefilled=False)
        self._replace_blocks()
        self.index.unregister(self.slot)
        self.tree.remove_holder(self.blocks.holder)
        self.is_abandoned = True

    def register(self) -> None:
        """Tells look-ups how to match this pod. It must follow any change in that."""
        if self.history or self.is_abandoned:
            return
        size = None if self._metrics.prefix_caching is False else self.block_size
        sparse, drops = self.hit_rule.is_sparse, bool(self.hit_rule.dropped_blocks)
        self.index.register(self.slot, self.blocks.holder, size, sparse=sparse, drops=drops)
        for tier, table in enumerate(self.blocks.hashes):
            if table.blocks:
                self.uses_tier(tier)

    def _reserve_prompt(self, prompt: Prompt) -> PendingBlocks:
        return self.reserve(prompt, pack(prompt.keys(self.block_size_for(prompt))))

    def _log(self, pending: PendingBlocks) -> None:
        prompt, size, metrics = pending.prompt, pending.block_size, self._metrics
        if prompt.exact:  # At the size that history would use, whatever events say.
            size = metrics.match_unit or metrics.block_size or size
        served = pending.made_at, prompt.tokens, prompt.exact, size, pack(prompt.keys(size))
        room = _CACHES_LOGGED * self.capacity_tokens // self.block_size
        self.audit.log(ServedPrompt(*served), KEY_BYTES * min(room, self.index.blocks_per_pod))

    def _replay(self, served: list[ServedPrompt]) -> Iterator[None]:
        for _, tokens, exact, size, keys in served:
            if self.is_abandoned:
                return
            prompt = KeyedPrompt({size: keys}, tokens=tokens, exact=exact, tail_start=None)
            pending = self._reserve_prompt(prompt)
            # Not `release`: trimming does deferred work, which this is.
            for node, bits in reversed(list(self.blocks.unconfirmed(pending.path))):
                self.blocks.infer(node, bits, is_text=not exact)
            self.release(pending, prefilled=False)
            yield from repeat(None, _STEPS_PER_NODE * (1 + len(pending.path)))

    def _infer(self, pending: PendingBlocks) -> None:
        blocks, prompt, path, rule = self.blocks, pending.prompt, pending.path, self.hit_rule
        if rule.is_sparse and prompt.exact:
            new = self._unconfirmed_kept(pending)
        else:
            new = list(blocks.unconfirmed(slice_spans(path, pending.confirmed_length, 1 << 62)))
        for node, bits in reversed(new):  # The engine evicts a prompt's tail before its head.
            blocks.infer(node, bits, is_text=not prompt.exact)
        if self.hears_events and prompt.exact:
            if new or rule.windows.keys() - {MAIN}:  # Other groups' events come after this one.
                now_s = self.index.feed.now_s() if self.index.feed else 0.0
                self.audit.review_later(Review(pending, next(self._clock), now_s))
            else:
                self.audit.agree()
        if new and prompt.exact:
            self.pending.note_served(prompt)
            pending.was_silent = bool(self.unannounced(pending))
            self.silent_prefills += pending.was_silent
            if self.hears_events and self.silent_prefills >= _SILENT_PREFILLS:
                self.hears_events = False
                self.demote_confirmed()
            self.make_room(sum(bits.bit_count() + BLOCKS_PER_SEGMENT for _, bits in new))
        elif new:
            self.trim()

    def _unconfirmed_kept(self, pending: PendingBlocks) -> list[tuple[Node, int]]:
        """By node, the unconfirmed blocks among those that a sparse layout keeps of a prompt."""
        path, longest = pending.path, longest_hit(pending.prompt.tokens, pending.block_size)
        kept = self.hit_rule.kept(min(longest, sum(blocks for _, _, blocks in path)))
        kept &= ~self.blocks.held(path, MAIN, assumed=False)
        found = []
        for node, _, blocks in path:
            if bits := kept & bitmap(0, blocks):
                found.append((node, bits))
            kept >>= blocks
        return found

    def _replace_blocks(self) -> None:
        """Starts again under a new holder number, which is quick however much the pod held."""
        if self.is_abandoned:
            return
        old, self.blocks = self.blocks, PodBlocks(self.tree, self._clock, self.block_size)
        self.hit_rule.windows, self.hit_rule.is_sparse = {}, False
        self.audit.disturb(next(self._clock))
        for pending in self.pending.open:
            self.blocks.add_pending(pending.spans)
        self.register()
        old.discard()
