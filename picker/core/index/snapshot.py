"""What one replica sends another: a pod's cache, and the prompt of a pick. Neither has token ids.

A cache travels as nodes, parents first, each before what the pod holds of it. The receiver's tree
may be cut into other nodes, so it keeps where each of the sender's lies in its own.
"""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import Annotated

from msgspec import DecodeError, Meta, Struct
from msgspec.msgpack import Decoder, decode, encode

from picker.core.facts import MAX_GROUPS
from picker.core.index.bitmaps import NODE_BLOCKS, WINDOW, Counts, bitmap, leading_ones
from picker.core.index.engine_hashes import Segment
from picker.core.index.hit_rule import MAX_DROP_VOTES, SlidingWindow
from picker.core.index.keys import KEY_BYTES, MAX_KEYED_TOKENS, KeyedPrompt, Prompt, pack
from picker.core.index.pending import PendingBlocks
from picker.core.index.pod_blocks import InferredBlocks, PodBlocks
from picker.core.index.pod_cache import PodCache
from picker.core.index.tree import Node, RadixTree, Span, slice_spans

MAX_PIECE_BYTES = 1 << 20

_RECORDS_PER_PIECE = 256
_MAX_NODES = 1 << 20  # The receiver must keep them all until the end.
_COUNT_DIGITS = 16

_Block = Annotated[int, Meta(ge=0, le=NODE_BLOCKS)]
_Packed = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=NODE_BLOCKS * KEY_BYTES)]
_Bitmap = Annotated[bytes, Meta(max_length=NODE_BLOCKS // 8)]
_Tokens = Annotated[int, Meta(ge=0, le=1 << 40)]
_Span = Annotated[int, Meta(ge=1, le=1 << 40)]
_Tier = Annotated[int, Meta(ge=0, lt=WINDOW + MAX_GROUPS)]
_BlockSize = Annotated[int, Meta(ge=1, le=MAX_KEYED_TOKENS)]


class _Record(Struct, array_like=True, gc=False):
    pass


class _Shape(_Record, tag=0):
    block_size: _BlockSize
    hears_events: bool
    is_hybrid: bool
    windows: dict[_Tier, tuple[_Span, _Span, bool]]
    has_unknown_group: bool = False
    is_sparse: bool = False
    match_unit: _BlockSize | None = None
    drop_votes: Annotated[int, Meta(gt=-MAX_DROP_VOTES, le=MAX_DROP_VOTES)] = 1
    is_history: bool = False  # The sender distrusts the pod's events.


class _Node(_Record, tag=1):
    number: int
    parent: int | None
    fork: _Block
    keys: _Packed


class _Confirmed(_Record, tag=2):
    node: int
    tier: _Tier
    start: _Block
    hashes: _Packed
    counts: Annotated[list[_Bitmap], Meta(min_length=1, max_length=_COUNT_DIGITS)]  # From `start`.


class _Inferred(_Record, tag=3):
    node: int
    blocks: _Bitmap
    is_text: bool


class _Prompt(_Record):
    tokens: _Tokens
    exact: bool
    tail_start: _Tokens | None
    block_size: _BlockSize
    keys: Annotated[bytes, Meta(max_length=MAX_KEYED_TOKENS * KEY_BYTES)]


_Piece = Annotated[
    list[_Shape | _Node | _Confirmed | _Inferred], Meta(max_length=_RECORDS_PER_PIECE)
]
_decode_piece = Decoder(_Piece).decode


def pack_prompt(pending: PendingBlocks) -> bytes:
    """A reserved prompt as its keys, for a peer to reserve too."""
    pending = pending.fallback.pending if pending.fallback else pending
    prompt, size = pending.prompt, pending.block_size
    tail_start = prompt.tail_start if isinstance(prompt, KeyedPrompt) else None
    return encode(_Prompt(prompt.tokens, prompt.exact, tail_start, size, pack(prompt.keys(size))))


def unpack_prompt(data: bytes) -> Prompt:
    try:
        sent = decode(data, type=_Prompt)
    except (DecodeError, RecursionError):
        raise ValueError("a prompt from a peer is malformed") from None
    _check(not len(sent.keys) % KEY_BYTES, "a prompt from a peer ends within a key")
    keys = {sent.block_size: sent.keys}
    return KeyedPrompt(keys, tokens=sent.tokens, exact=sent.exact, tail_start=sent.tail_start)


def export_cache(cache: PodCache) -> Iterator[bytes]:
    """Pieces of the cache as it is at this call, less what leaves it while they are read.

    So the receiver can apply every later event, and counts no block twice.
    """
    is_history, cache = cache.history is not None, cache.history or cache
    blocks, rule = cache.blocks, cache.hit_rule
    shape = _Shape(
        cache.engine_block_size,
        cache.hears_events,
        rule.is_hybrid,
        dict(rule.windows),
        rule.has_unknown_group,
        rule.is_sparse,
        cache.match_unit,
        rule.drop_votes,
        is_history,
    )
    segments = [table.seal() for table in blocks.hashes]
    visits = [(lru, list(lru.visits)) for lru in (blocks.inferred, blocks.inferred_text)]
    records = chain([shape], _records(cache.tree, blocks, segments, visits))
    pieces = iter(lambda: list(islice(records, _RECORDS_PER_PIECE)), [])
    return (encode([record for record in piece if record]) for piece in pieces)


def _records(
    tree: RadixTree,
    pod_blocks: PodBlocks,
    segments: list[list[Segment]],
    visits: list[tuple[InferredBlocks, list[int]]],
) -> Iterator[_Record | None]:
    """The records, with None for what has gone, so that skipping counts as a piece's work."""
    listed: dict[int, None] = {}
    for tier, table in enumerate(segments):
        for segment in table:
            if segment.live and (held := pod_blocks.by_node.get(segment.node.number)):
                parts = list(_confirmed(segment, tier, held.confirmed))
                yield from _nodes_up_to(tree, segment.node, listed)
                yield from parts
            else:
                yield None
    for lru, times in visits:
        for when in times:
            if held := lru.visits.get(when):
                blocks = _bytes(dict(held.visits)[when])
                yield from _nodes_up_to(tree, held.node, listed)
                yield _Inferred(held.node.number, blocks, held.is_text)
            else:
                yield None


def _nodes_up_to(tree: RadixTree, node: Node, listed: dict[int, None]) -> list[_Node]:
    """Records for the node and for its ancestors that are not listed yet, parents first."""
    records = []
    root = tree.start[0]
    while node is not root and node.number not in listed:
        listed[node.number] = None
        parent = tree.parent_of(node)
        after = None if parent is root else parent.number
        records.append(_Node(node.number, after, node.fork, node.keys))
        node = parent
    return records[::-1]


def _confirmed(segment: Segment, tier: int, counts: Counts) -> Iterator[_Confirmed]:
    """One record for each unbroken part of a segment."""
    live = segment.live
    while live:
        start = leading_ones(~live)
        blocks = leading_ones(live >> start)
        live ^= bitmap(start, blocks)
        shift = start + tier * NODE_BLOCKS
        digits = [_bytes(digit >> shift & bitmap(0, blocks)) for digit in counts[:_COUNT_DIGITS]]
        yield _Confirmed(segment.node.number, tier, start, segment.part(start, blocks), digits)


def _bytes(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8)


def _check(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


class CacheRestorer:
    """Empties a cache and fills it from another replica's pieces. It must be closed."""

    def __init__(self, cache: PodCache) -> None:
        cache.clear()
        self._cache = cache
        self._blocks = cache.blocks
        self._spans: dict[int, tuple[Span, ...]] = {}

    def add(self, piece: bytes) -> None:
        """Applies a piece. Raises ValueError if it is malformed, or the cache takes no more."""
        cache = self._cache
        _check(cache.blocks is self._blocks and not cache.is_abandoned, "the cache was cleared")
        _check(len(piece) <= MAX_PIECE_BYTES, "a piece of a cache is too large")
        _check(not cache.index.tree_is_full and len(self._spans) < _MAX_NODES, "the index is full")
        try:
            records = _decode_piece(piece)
        except (DecodeError, RecursionError):
            raise ValueError("a piece of a cache is malformed") from None
        for record in records:
            match record:
                case _Shape():
                    self._take_shape(record)
                case _Node():
                    self._take_node(record)
                case _Confirmed():
                    self._take_confirmed(record)
                case _Inferred():
                    self._take_inferred(record)
        self._cache.trim()

    def close(self) -> None:
        tree, spans = self._cache.tree, self._spans
        self._spans = {}
        tree.defer(map(tree.release, (each[-1][0] for each in spans.values())))

    def _take_shape(self, shape: _Shape) -> None:
        cache = self._cache
        if shape.is_history:
            cache.audit.distrust()
            cache = self._cache = cache.history or cache.fall_back()
        cache.match_unit = shape.match_unit
        cache.resize(shape.block_size)
        if shape.hears_events:
            cache.hear(shape.block_size)
        rule = cache.hit_rule
        rule.is_hybrid |= shape.is_hybrid
        rule.has_unknown_group = shape.has_unknown_group
        rule.windows = {tier: SlidingWindow(*window) for tier, window in shape.windows.items()}
        rule.is_sparse, rule.drop_votes = shape.is_sparse, shape.drop_votes
        cache.blocks.add_tiers(max(rule.windows, default=0))
        cache.register()
        self._blocks = cache.blocks

    def _take_node(self, record: _Node) -> None:
        _check(record.number not in self._spans, "a node is given twice")
        _check(not len(record.keys) % KEY_BYTES, "a node ends within a key")
        tree = self._cache.tree
        position = tree.start
        if record.parent is not None:
            [(node, block, _)] = self._part(record.parent, record.fork - 1, 1)
            position = node, block + 1
        spans = self._spans[record.number] = tuple(tree.insert(position, record.keys))
        spans[-1][0].refs += 1

    def _take_confirmed(self, record: _Confirmed) -> None:
        _check(not len(record.hashes) % KEY_BYTES, "a segment ends within a hash")
        hashes = record.hashes
        self._blocks.add_tiers(record.tier)
        digits = [int.from_bytes(each) for each in record.counts]
        for span in self._part(record.node, record.start, len(hashes) // KEY_BYTES):
            _, start, blocks = span
            held = self._blocks.add_hashes(span, hashes[: blocks * KEY_BYTES], record.tier)
            present, shift = digits[0] & bitmap(0, blocks), start + record.tier * NODE_BLOCKS
            pairs = zip_longest(held.confirmed, digits, fillvalue=0)
            self._blocks.set_confirmed(
                held, tuple(old | (new & present) << shift for old, new in pairs)
            )
            hashes, digits = hashes[blocks * KEY_BYTES :], [each >> blocks for each in digits]
        self._cache.uses_tier(record.tier)

    def _take_inferred(self, record: _Inferred) -> None:
        bits = int.from_bytes(record.blocks)
        end = bits.bit_length()
        for node, start, blocks in reversed(self._part(record.node, 0, end)):
            end -= blocks
            if part := (bits >> end & bitmap(0, blocks)) << start:
                self._blocks.infer(node, part, is_text=record.is_text)

    def _part(self, node: int, start: int, blocks: int) -> list[Span]:
        spans = slice_spans(self._spans.get(node, ()), start, start + blocks)
        _check(sum(span[2] for span in spans) == blocks, "a record lies outside its node")
        return spans
