"""What one replica tells another: a pod's cache, and the prompt of a pick. Neither has token ids.

A cache travels as runs, parents first, each before what the pod holds of it. The receiver's tree
may be cut into other runs, so it keeps where each of the sender's lies in its own.
"""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import Annotated

from msgspec import DecodeError, Meta, Struct
from msgspec.msgpack import Decoder, decode, encode

from picker.core.index.counts import Counts
from picker.core.index.engine_hashes import Stretch
from picker.core.index.hit_rule import Window
from picker.core.index.keys import MAX_KEYED_TOKENS, KeyedPrompt, Prompt
from picker.core.index.packing import KEY_BYTES, pack
from picker.core.index.pending import Claim
from picker.core.index.pod_blocks import History, Holdings
from picker.core.index.pod_cache import PodCache
from picker.core.index.tree import RUN_BLOCKS, WINDOW, BlockIndex, Run, Span, bitmap, cut, leading

MAX_PIECE_BYTES = 1 << 20

_RECORDS_PER_PIECE = 256
_MAX_RUNS = 1 << 20  # The receiver must keep them all until the end.
_COUNT_DIGITS = 16

_Block = Annotated[int, Meta(ge=0, le=RUN_BLOCKS)]
_Packed = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=RUN_BLOCKS * KEY_BYTES)]
_Bitmap = Annotated[bytes, Meta(max_length=RUN_BLOCKS // 8)]
_Tokens = Annotated[int, Meta(ge=0, le=1 << 40)]
_Span = Annotated[int, Meta(ge=1, le=2 * MAX_KEYED_TOKENS)]
_BlockSize = Annotated[int, Meta(ge=1, le=MAX_KEYED_TOKENS)]


class _Record(Struct, array_like=True, gc=False):
    pass


class _Shape(_Record, tag=0):
    block_size: _BlockSize
    hears_events: bool
    is_hybrid: bool
    window: tuple[_Span, _Span] | None


class _Run(_Record, tag=1):
    number: int
    parent: int | None
    fork: _Block
    keys: _Packed


class _Named(_Record, tag=2):
    run: int
    tier: Annotated[int, Meta(ge=0, le=WINDOW)]
    start: _Block
    handles: _Packed
    counts: Annotated[list[_Bitmap], Meta(min_length=1, max_length=_COUNT_DIGITS)]  # From `start`.


class _Remembered(_Record, tag=3):
    run: int
    blocks: _Bitmap
    is_text: bool


class _Prompt(_Record):
    tokens: _Tokens
    exact: bool
    tail_start: _Tokens | None
    block_size: _BlockSize
    keys: Annotated[bytes, Meta(max_length=MAX_KEYED_TOKENS * KEY_BYTES)]


_Piece = Annotated[list[_Shape | _Run | _Named | _Remembered], Meta(max_length=_RECORDS_PER_PIECE)]
_decode_piece = Decoder(_Piece).decode


def pack_prompt(claim: Claim) -> bytes:
    prompt, size = claim.prompt, claim.block_size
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
    held = cache.holdings
    shape = _Shape(cache.block_size, cache.hears_events, cache.is_hybrid, cache.window)
    stretches = [table.seal() for table in held.handles]
    visits = [(history, list(history.visits)) for history in (held.history, held.text_history)]
    records = chain([shape], _records(cache.index, held, stretches, visits))
    pieces = iter(lambda: list(islice(records, _RECORDS_PER_PIECE)), [])
    return (encode([record for record in piece if record]) for piece in pieces)


def _records(
    index: BlockIndex,
    held: Holdings,
    stretches: list[list[Stretch]],
    visits: list[tuple[History, list[int]]],
) -> Iterator[_Record | None]:
    """None for what has gone, so that skipping it counts towards a piece's work too."""
    listed: dict[int, None] = {}
    for tier, table in enumerate(stretches):
        for stretch in table:
            if stretch.live and (holding := held.by_run.get(stretch.run.number)):
                named = list(_named(stretch, tier, holding.announced))
                yield from _runs_up_to(index, stretch.run, listed)
                yield from named
            else:
                yield None
    for history, times in visits:
        for when in times:
            if holding := history.visits.get(when):
                blocks = _bytes(dict(holding.visits)[when])
                yield from _runs_up_to(index, holding.run, listed)
                yield _Remembered(holding.run.number, blocks, holding.is_text)
            else:
                yield None


def _runs_up_to(index: BlockIndex, run: Run, listed: dict[int, None]) -> list[_Run]:
    """Those not listed yet, parents first."""
    records = []
    root = index.start[0]
    while run is not root and run.number not in listed:
        listed[run.number] = None
        parent = index.parent_of(run)
        after = None if parent is root else parent.number
        records.append(_Run(run.number, after, run.fork, run.keys))
        run = parent
    return records[::-1]


def _named(stretch: Stretch, tier: int, counts: Counts) -> Iterator[_Named]:
    """One record for each unbroken part of a stretch."""
    live = stretch.live
    while live:
        start = leading(~live)
        blocks = leading(live >> start)
        live ^= bitmap(start, blocks)
        shift = start + tier * RUN_BLOCKS
        digits = [_bytes(digit >> shift & bitmap(0, blocks)) for digit in counts[:_COUNT_DIGITS]]
        yield _Named(stretch.run.number, tier, start, stretch.part(start, blocks), digits)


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
        self._held = cache.holdings
        self._spans: dict[int, tuple[Span, ...]] = {}

    def add(self, piece: bytes) -> None:
        """Raises ValueError if the piece is malformed or the cache can take no more of them."""
        cache = self._cache
        _check(cache.holdings is self._held and not cache.is_abandoned, "the cache was cleared")
        _check(len(piece) <= MAX_PIECE_BYTES, "a piece of a cache is too large")
        _check(not cache.roster.tree_is_full and len(self._spans) < _MAX_RUNS, "the index is full")
        try:
            records = _decode_piece(piece)
        except (DecodeError, RecursionError):
            raise ValueError("a piece of a cache is malformed") from None
        for record in records:
            match record:
                case _Shape():
                    self._take_shape(record)
                case _Run():
                    self._take_run(record)
                case _Named():
                    self._take_named(record)
                case _Remembered():
                    self._take_remembered(record)
        cache.trim()

    def close(self) -> None:
        index, spans = self._cache.index, self._spans
        self._spans = {}
        index.begin(map(index.release, (each[-1][0] for each in spans.values())))

    def _take_shape(self, shape: _Shape) -> None:
        cache = self._cache
        (cache.hear if shape.hears_events else cache.resize)(shape.block_size)
        cache.is_hybrid = shape.is_hybrid
        cache.window = Window(*shape.window) if shape.window else None
        self._held = cache.holdings

    def _take_run(self, record: _Run) -> None:
        _check(record.number not in self._spans, "a run is given twice")
        _check(not len(record.keys) % KEY_BYTES, "a run ends within a key")
        index = self._cache.index
        place = index.start
        if record.parent is not None:
            [(run, block, _)] = self._part(record.parent, record.fork - 1, 1)
            place = run, block + 1
        spans = self._spans[record.number] = tuple(index.grow(place, record.keys))
        spans[-1][0].users += 1

    def _take_named(self, record: _Named) -> None:
        _check(not len(record.handles) % KEY_BYTES, "a stretch ends within a handle")
        handles = record.handles
        digits = [int.from_bytes(each) for each in record.counts]
        for span in self._part(record.run, record.start, len(handles) // KEY_BYTES):
            _, start, blocks = span
            holding = self._held.name(span, handles[: blocks * KEY_BYTES], record.tier)
            present, shift = digits[0] & bitmap(0, blocks), start + record.tier * RUN_BLOCKS
            pairs = zip_longest(holding.announced, digits, fillvalue=0)
            self._held.count(holding, tuple(old | (new & present) << shift for old, new in pairs))
            handles, digits = handles[blocks * KEY_BYTES :], [each >> blocks for each in digits]
        self._cache.uses_tier(record.tier)

    def _take_remembered(self, record: _Remembered) -> None:
        bits = int.from_bytes(record.blocks)
        end = bits.bit_length()
        for run, start, blocks in reversed(self._part(record.run, 0, end)):
            end -= blocks
            if part := (bits >> end & bitmap(0, blocks)) << start:
                self._held.remember(run, part, is_text=record.is_text)

    def _part(self, run: int, start: int, blocks: int) -> list[Span]:
        spans = cut(self._spans.get(run, ()), start, start + blocks)
        _check(sum(span[2] for span in spans) == blocks, "a record lies outside its run")
        return spans
