"""A pod's blocks: what one pod holds of each node of the tree, and how we know.

For each node, the pod has a bitmap for each way of knowing, and the tree is told only their union.
An engine can hold a block twice, and two prompts can wait for one block, so confirmed and pending
blocks are counted. The counts of a whole node are a few bitmaps: the blocks with any copy, then
the binary digits of their spare copies. Here `a` has three copies, and `b` one:

    node            a b c d e f
    confirmed[0]    1 1 . . . .    any copy
    confirmed[1]    . . . . . .    spares, ones
    confirmed[2]    1 . . . . .    spares, twos
    inferred        . . 1 . . .
    pending[0]      . . . 1 1 .
    published       1 1 1 1 1 .    what look-ups see

`confirmed`, `hashed` and `published` repeat these 256 bits once for each tier.

Invariants, between calls:

- `published` is the union of the three, and is this pod's bitmap in `node.holders`.
- A confirmed block is `hashed`: its tier's engine-hash table has each of its hashes once.
- An inferred block is in exactly one of its node's `visits`.
- A `NodeBlocks` holds one reference to its node, and goes once nothing is published or hashed.
"""

from collections.abc import Iterator
from itertools import count, islice

from msgspec import Struct

from picker.core.index.bitmaps import (
    CPU,
    MAIN,
    MAIN_BITS,
    NO_COPIES,
    NODE_BLOCKS,
    STORAGE,
    WINDOW,
    Counts,
    bitmap,
    leading_ones,
    main_copies,
    minus,
    plus,
    with_spares,
)
from picker.core.index.engine_hashes import (
    BLOCKS_PER_SEGMENT,
    EngineHashTable,
    NarrowHashTable,
    Segment,
)
from picker.core.index.keys import KEY_BYTES, next_key
from picker.core.index.tree import Node, RadixTree, Span

_SPARE_SEGMENTS = 8
_TRIM_STEPS = 1024
_OLDEST_KEPT = 64


def _segment_limit(blocks: int) -> int:
    return max(0, blocks) // BLOCKS_PER_SEGMENT + _SPARE_SEGMENTS


class NodeBlocks(Struct, gc=False, eq=False):
    """One pod's part of one node."""

    node: Node
    confirmed: Counts = NO_COPIES
    pending: Counts = NO_COPIES
    inferred: int = 0
    visits: tuple[tuple[int, int], ...] = ()  # The inferred blocks, by when they were last used.
    is_text: bool = False
    hashed: int = 0  # The blocks that have an engine hash on file, confirmed or not.
    # Those announced under several hashes. Under EAGLE, a hash covers the next token too.
    aliased: int = 0
    stored_at: int = 0  # When an event last confirmed one of its blocks.
    published: int = 0  # The bitmap that the node has for this pod.


class InferredBlocks:
    """Inferred blocks in order of use, so that they leave as they would leave the pod's cache."""

    def __init__(self) -> None:
        # Oldest first. The collector would walk an OrderedDict, and leaves this one alone.
        self.visits: dict[int, NodeBlocks] = {}
        self._oldest: list[int] = []  # A dict is slow to find its first after many deletions.
        self.blocks = 0

    def oldest(self) -> int:
        """The time of the oldest visit. There must be one."""
        while self._oldest and self._oldest[-1] not in self.visits:
            self._oldest.pop()
        if not self._oldest:
            self._oldest = list(islice(self.visits, _OLDEST_KEPT))[::-1]
        return self._oldest[-1]


class PodBlocks:
    """All that one pod holds. A `tier` is the number of a bitmap's field: `MAIN`, `CPU`, etc."""

    def __init__(self, tree: RadixTree, clock: "count[int]", block_size: int) -> None:
        self._table = NarrowHashTable if block_size == 1 else EngineHashTable
        self.density = self._table.density
        self._tree = tree
        self._clock = clock
        self._demotions = 0
        self.holder = tree.add_holder()
        self.by_node: dict[int, NodeBlocks] = {}
        self.hashes = [self._table(tree) for _ in range(WINDOW)]  # By tier.
        # Events confirm the same content under other keys, so untokenised text is kept apart.
        self.inferred, self.inferred_text = InferredBlocks(), InferredBlocks()
        self.copies = 0  # Confirmed in the main cache.

    @property
    def total(self) -> int:
        """The blocks that take memory: those with a hash, and the inferred ones."""
        hashed = sum(table.blocks for table in self.hashes)
        return hashed + self.inferred.blocks + self.inferred_text.blocks

    def match_lengths(self, path: list[Span]) -> tuple[int, int]:
        """How many leading blocks are confirmed, and how many are that or inferred."""
        confirmed = known = 0
        for node, _, blocks in path:
            held = self.by_node.get(node.number)
            if held is None:
                break
            bits = held.confirmed[0]
            if confirmed == known and bits == MAIN_BITS:  # As are most nodes of a long prompt.
                confirmed = known = known + blocks
                continue
            if confirmed == known:
                confirmed += min(blocks, leading_ones(bits))
            length = min(blocks, leading_ones(bits | held.inferred))
            known += length
            if length < blocks:
                break
        return confirmed, known

    def unconfirmed(self, spans: list[Span]) -> Iterator[tuple[Node, int]]:
        """Bitmaps of the blocks of these spans that no event has confirmed in the main tier."""
        for node, start, blocks in spans:
            held = self.by_node.get(node.number)
            if bits := bitmap(start, blocks) & ~(held.confirmed[0] if held else 0):
                yield node, bits

    def held(self, path: list[Span], tier: int, *, assumed: bool = True) -> int:
        """A bitmap of the path's blocks in a tier, with pending and inferred ones if `assumed`."""
        marked = depth = 0
        for node, _, blocks in path:
            if held := self.by_node.get(node.number):
                bits = held.confirmed[0] >> tier * NODE_BLOCKS
                if assumed:
                    bits |= held.inferred | held.pending[0]
                marked |= (bits & bitmap(0, blocks)) << depth
            depth += blocks
        return marked

    def add_tiers(self, last: int) -> None:
        """Makes room for a hybrid model's groups, up to this tier."""
        self.hashes += [self._table(self._tree) for _ in range(len(self.hashes), last + 1)]

    def add_hashes(
        self, span: Span, hashes: bytes, tier: int, after: Segment | None = None
    ) -> NodeBlocks:
        """Files the engine's hashes for a span, without confirming its blocks."""
        node, start, blocks = span
        held, table = self._of(node), self.hashes[tier]
        bits = bitmap(start + tier * NODE_BLOCKS, blocks)
        if held.hashed & bits:
            # However many copies a block has, its hash is filed once.
            other = held.hashed & bits
            for segment, known in table.locate(hashes):
                if segment.node is node:
                    table.drop(segment, known)
                    other &= ~(known << tier * NODE_BLOCKS)
            held.aliased |= other
        held.hashed |= bits
        table.add(node, start, hashes, after)
        return held

    def store(
        self, spans: list[Span], hashes: bytes, tier: int, after: Segment | None = None
    ) -> None:
        """Confirms one more copy of each block of these spans, and files their hashes."""
        at = 0
        for span in spans:
            _, start, blocks = span
            held = self.add_hashes(span, hashes[at : at + blocks * KEY_BYTES], tier, after)
            at += blocks * KEY_BYTES
            bits = bitmap(start + tier * NODE_BLOCKS, blocks)
            if tier in (CPU, STORAGE):
                bits &= ~held.confirmed[0]  # An offload tier keeps one copy.
            held.confirmed = plus(held.confirmed, bits)
            if not tier:
                self.copies += blocks
                held.stored_at = next(self._clock)
                if held.inferred & bits:
                    self._forget(held, bits)
            self._publish(held)

    def append(self, parent: bytes, engine_hash: bytes, tokens: bytes, seed: int) -> bool:
        """Stores one block if it lengthens its parent's node, as each block of an answer does."""
        table = self.hashes[MAIN]
        segment = table.ends.get(parent)
        if segment is None:
            return False
        node, block = segment.node, segment.live.bit_length()
        if block * KEY_BYTES != len(node.keys) or block == NODE_BLOCKS:
            return False
        self._tree.append(node, next_key(node.keys, tokens, seed))
        table.add(node, block, engine_hash, segment)
        # The block is new to the index, so nothing else can know of it.
        held, bit = self._of(node), 1 << block
        held.hashed |= bit
        held.confirmed = (held.confirmed[0] | bit, *held.confirmed[1:])
        held.stored_at = next(self._clock)
        self.copies += 1
        self._publish(held)
        return True

    def evict(self, hashes: bytes, tier: int) -> None:
        """Removes one copy of each of these blocks, starting from the last."""
        table, shift = self.hashes[tier], tier * NODE_BLOCKS
        for segment, found in table.locate(hashes):
            held = self._of(segment.node)
            bits = found << shift
            counts = held.confirmed
            gone = bits & ~with_spares(counts) if len(counts) > 1 else bits
            if not tier:
                self.copies -= (bits & counts[0]).bit_count()
            held.confirmed = minus(counts, bits)
            held.hashed &= ~gone
            if held.inferred & gone:
                self._forget(held, gone)
            table.drop(segment, (gone | bits & held.aliased) >> shift)
            self._publish(held)

    def set_confirmed(self, held: NodeBlocks, confirmed: Counts) -> None:
        self.copies += main_copies(confirmed) - main_copies(held.confirmed)
        held.confirmed = confirmed
        self._publish(held)

    def refute(self, node: Node, bits: int, since: int) -> None:
        """Corrects blocks that a request missed: they have at most the one copy that it made."""
        if held := self.by_node.get(node.number):
            present, *spares = held.confirmed
            bits &= ~held.aliased  # The pod has it, with another token after it.
            if held.stored_at < since and present & bits:
                # That copy's event is yet to come, and would be counted as a second.
                self.infer(node, present & bits)
                present &= ~bits
            self.set_confirmed(held, (present, *(digit & ~bits for digit in spares)))

    def add_pending(self, spans: list[Span]) -> None:
        for node, start, blocks in spans:
            held = self._of(node)
            held.pending = plus(held.pending, bitmap(start, blocks))
            self._publish(held)

    def remove_pending(self, spans: list[Span]) -> None:
        for node, start, blocks in spans:
            held = self.by_node[node.number]
            held.pending = minus(held.pending, bitmap(start, blocks))
            self._publish(held)

    def infer(self, node: Node, bits: int, *, is_text: bool = False) -> None:
        """Marks blocks as inferred and as just used, so that they are the last to be trimmed."""
        held = self._of(node)
        if held.inferred & bits:
            self._forget(held, bits)
        if not held.inferred:
            held.is_text = is_text
        lru = self.inferred_text if held.is_text else self.inferred
        now = next(self._clock)
        lru.visits[now] = held
        lru.blocks += bits.bit_count()
        held.visits += ((now, bits),)
        held.inferred |= bits
        self._publish(held)

    def trim_inferred(self, lru: InferredBlocks, blocks: int, budget: int = 1 << 62) -> None:
        """Drops the oldest inferred blocks, down to `blocks` and to the memory of `budget`."""
        blocks, visits = max(0, min(blocks, budget * self.density)), _segment_limit(budget)
        for _ in range(_TRIM_STEPS):
            excess = NODE_BLOCKS if len(lru.visits) > visits else lru.blocks - blocks
            if excess <= 0:
                return
            when = lru.oldest()
            held = lru.visits[when]
            bits = dict(held.visits)[when]
            if bits.bit_count() > excess:
                # The engine evicts a prompt's tail before its head.
                split_at = bits.bit_length() - excess
                while (bits >> split_at).bit_count() < excess:
                    split_at -= 1
                bits = bits >> split_at << split_at
            self._forget(held, bits)
            self._publish(held)

    def trim_hashes(self, tier: int, budget: int) -> int:
        """Drops the oldest confirmed blocks of a tier that is over budget. Returns how many."""
        table, segments = self.hashes[tier], _segment_limit(budget)
        before, budget = table.blocks, budget * self.density
        if before <= budget and len(table.segments) <= segments:
            return 0
        # A dict finds its oldest entry slowly after many deletions, so make room in batches.
        blocks, segments = budget - min(budget // 16, 4096), segments - min(segments // 16, 64)
        for segment in table.oldest(_TRIM_STEPS):
            if table.blocks <= blocks and len(table.segments) <= segments:
                break
            held, kept = self._of(segment.node), ~(segment.live << tier * NODE_BLOCKS)
            held.hashed &= kept
            table.drop(segment, segment.live)
            self.set_confirmed(held, tuple(digit & kept for digit in held.confirmed))
        return before - table.blocks

    def demote_confirmed(self) -> None:
        """After lost events, treats confirmed blocks as inferred, so that they age out.

        Their engine hashes are kept, because later events may name them as parents.
        """
        self._demotions += 1
        if self._demotions == 1:
            self._tree.defer(self._demote())

    def discard(self) -> None:
        """Empties it by degrees. Look-ups must have stopped using its holder number."""
        self._tree.defer(self._empty())

    def _demote(self) -> Iterator[None]:
        while self._demotions:
            self._demotions = 1  # Any more that arrive meanwhile call for one more pass.
            for number in reversed(list(self.by_node)):
                if held := self.by_node.get(number):
                    if bits := held.confirmed[0] & MAIN_BITS:
                        self.infer(held.node, bits)
                    self.set_confirmed(held, NO_COPIES)
                yield
            self._demotions -= 1

    def _empty(self) -> Iterator[None]:
        for table in self.hashes:
            for segment in table.oldest(len(table.segments)):
                table.drop(segment, segment.live)
                yield
        while self.by_node:
            _, held = self.by_node.popitem()
            self._forget(held, held.inferred)
            held.node.set_blocks(self.holder, held.published, 0)
            self._tree.release(held.node)
            yield
        self._tree.remove_holder(self.holder)

    def _of(self, node: Node) -> NodeBlocks:
        held = self.by_node.get(node.number)
        if held is None:
            held = self.by_node[node.number] = NodeBlocks(node)
            node.refs += 1
        return held

    def _forget(self, held: NodeBlocks, bits: int) -> None:
        lru = self.inferred_text if held.is_text else self.inferred
        lru.blocks -= (held.inferred & bits).bit_count()
        held.inferred &= ~bits
        visits = []
        for when, visited in held.visits:
            if rest := visited & ~bits:
                visits.append((when, rest))
            else:
                del lru.visits[when]
        held.visits = tuple(visits)

    def _publish(self, held: NodeBlocks) -> None:
        """Tells the tree what the pod now holds of a node. Every change ends here."""
        bits = held.confirmed[0] | held.inferred | held.pending[0]
        if bits != held.published:
            held.node.set_blocks(self.holder, held.published, bits)
            held.published = bits
        if not (bits or held.hashed):
            del self.by_node[held.node.number]
            self._tree.release(held.node)
