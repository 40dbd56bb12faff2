"""What one pod holds of each run, and how we know.

A block is announced by the pod's events, remembered from a prompt that no event spoke of, or
claimed by a prompt that awaits prefill. The index sees only their union.
"""

from collections.abc import Iterator
from itertools import count, islice

from msgspec import Struct

from picker.core.index.counts import NONE, Counts, main_copies, minus, plus, spared
from picker.core.index.engine_hashes import BLOCKS_PER_STRETCH, Handles, Stretch
from picker.core.index.packing import KEY_BYTES, next_key
from picker.core.index.tree import (
    CPU,
    MAIN_BITS,
    RUN_BLOCKS,
    STORAGE,
    WINDOW,
    BlockIndex,
    Run,
    Span,
    bitmap,
    leading,
)

_SPARE_STRETCHES = 8
_TRIM_STEPS = 1024
_OLDEST_KEPT = 64


def _stretch_limit(blocks: int) -> int:
    return max(0, blocks) // BLOCKS_PER_STRETCH + _SPARE_STRETCHES


class Holding(Struct, gc=False, eq=False):
    run: Run
    announced: Counts = NONE
    claimed: Counts = NONE
    remembered: int = 0
    visits: tuple[tuple[int, int], ...] = ()  # The remembered blocks, by when they were last used.
    is_text: bool = False
    named: int = 0  # The blocks that have a handle, which outlasts doubt.
    stored_at: int = 0
    shown: int = 0  # What the run has been told.


class History:
    """Least recently used out first, like the cache that it stands for."""

    def __init__(self) -> None:
        # Oldest first. The collector would walk an OrderedDict, and leaves this one alone.
        self.visits: dict[int, Holding] = {}
        self._oldest: list[int] = []  # A dict is slow to find its first after many deletions.
        self.blocks = 0

    def oldest(self) -> int:
        """When its oldest visit was. It must have one."""
        while self._oldest and self._oldest[-1] not in self.visits:
            self._oldest.pop()
        if not self._oldest:
            self._oldest = list(islice(self.visits, _OLDEST_KEPT))[::-1]
        return self._oldest[-1]


class Holdings:
    """A `tier` is the number of a bitmap's field, so 0 is the main cache."""

    def __init__(self, index: BlockIndex, clock: "count[int]") -> None:
        self._index = index
        self._clock = clock
        self._doubts = 0
        self.lane = index.take_lane()
        self.by_run: dict[int, Holding] = {}
        self.handles = [Handles(index) for _ in range(WINDOW + 1)]
        # Events announce the same content under other keys, so text needs a history of its own.
        self.history, self.text_history = History(), History()
        self.copies = 0  # Announced in the main cache.

    def depths(self, path: list[Span]) -> tuple[int, int]:
        """How many leading blocks are announced, and how many are that or remembered."""
        announced = settled = 0
        for run, _, blocks in path:
            holding = self.by_run.get(run.number)
            if holding is None:
                break
            bits = holding.announced[0]
            if announced == settled:
                announced += min(blocks, leading(bits))
            reach = min(blocks, leading(bits | holding.remembered))
            settled += reach
            if reach < blocks:
                break
        return announced, settled

    def announced(self, run: Run) -> int:
        holding = self.by_run.get(run.number)
        return holding.announced[0] & MAIN_BITS if holding else 0

    def in_window(self, path: list[Span]) -> int:
        """A bitmap of the whole path. Blocks that no event has spoken of are given the benefit."""
        marked = depth = 0
        for run, _, blocks in path:
            if holding := self.by_run.get(run.number):
                bits = holding.announced[0] >> WINDOW * RUN_BLOCKS
                bits |= holding.remembered | holding.claimed[0]
                marked |= (bits & bitmap(0, blocks)) << depth
            depth += blocks
        return marked

    def name(self, span: Span, handles: bytes, tier: int, after: Stretch | None = None) -> Holding:
        """Files handles without saying that their blocks are there."""
        run, start, blocks = span
        holding, table = self._holding(run), self.handles[tier]
        bits = bitmap(start + tier * RUN_BLOCKS, blocks)
        if holding.named & bits:
            # However many copies a block has, its handle is filed once.
            for stretch, known in table.locate(handles):
                if stretch.run is run:
                    table.drop(stretch, known)
        holding.named |= bits
        table.add(run, start, handles, after)
        return holding

    def store(
        self, spans: list[Span], handles: bytes, tier: int, after: Stretch | None = None
    ) -> None:
        at = 0
        for span in spans:
            _, start, blocks = span
            holding = self.name(span, handles[at : at + blocks * KEY_BYTES], tier, after)
            at += blocks * KEY_BYTES
            bits = bitmap(start + tier * RUN_BLOCKS, blocks)
            if tier in (CPU, STORAGE):
                bits &= ~holding.announced[0]  # An offload tier keeps one copy.
            holding.announced = plus(holding.announced, bits)
            if not tier:
                self.copies += blocks
                holding.stored_at = next(self._clock)
                if holding.remembered & bits:
                    self._forget(holding, bits)
            self._show(holding)

    def append(self, parent: bytes, handle: bytes, tokens: bytes) -> bool:
        """Stores one block if it lengthens its parent's run, as each block of an answer does."""
        table = self.handles[0]
        stretch = table.ends.get(parent)
        if stretch is None:
            return False
        run, block = stretch.run, stretch.live.bit_length()
        if block * KEY_BYTES != len(run.keys) or block == RUN_BLOCKS:
            return False
        self._index.append(run, next_key(run.keys, tokens))
        table.add(run, block, handle, stretch)
        # The block is new to the index, so nothing else can know of it.
        holding, bit = self._holding(run), 1 << block
        holding.named |= bit
        holding.announced = (holding.announced[0] | bit, *holding.announced[1:])
        holding.stored_at = next(self._clock)
        self.copies += 1
        self._show(holding)
        return True

    def evict(self, handles: bytes, tier: int) -> None:
        """Takes one copy of each, starting from the last."""
        table, shift = self.handles[tier], tier * RUN_BLOCKS
        for stretch, found in table.locate(handles):
            holding = self._holding(stretch.run)
            bits = found << shift
            counts = holding.announced
            gone = bits & ~spared(counts) if len(counts) > 1 else bits
            if not tier:
                self.copies -= (bits & counts[0]).bit_count()
            holding.announced = minus(counts, bits)
            holding.named &= ~gone
            if holding.remembered & gone:
                self._forget(holding, gone)
            table.drop(stretch, gone >> shift)
            self._show(holding)

    def count(self, holding: Holding, announced: Counts) -> None:
        self.copies += main_copies(announced) - main_copies(holding.announced)
        holding.announced = announced
        self._show(holding)

    def refute(self, run: Run, bits: int, since: int) -> None:
        """These blocks missed, so they have at most the one copy that the request has made."""
        if holding := self.by_run.get(run.number):
            held, *spares = holding.announced
            if holding.stored_at < since and held & bits:
                # That copy's event is yet to come, and would be counted as a second.
                self.remember(run, held & bits)
                held &= ~bits
            self.count(holding, (held, *(digit & ~bits for digit in spares)))

    def claim(self, spans: list[Span]) -> None:
        for run, start, blocks in spans:
            holding = self._holding(run)
            holding.claimed = plus(holding.claimed, bitmap(start, blocks))
            self._show(holding)

    def unclaim(self, spans: list[Span]) -> None:
        for run, start, blocks in spans:
            holding = self.by_run[run.number]
            holding.claimed = minus(holding.claimed, bitmap(start, blocks))
            self._show(holding)

    def remember(self, run: Run, bits: int, *, is_text: bool = False) -> None:
        """What is given last is the last to go."""
        holding = self._holding(run)
        if holding.remembered & bits:
            self._forget(holding, bits)
        if not holding.remembered:
            holding.is_text = is_text
        history = self.text_history if holding.is_text else self.history
        now = next(self._clock)
        history.visits[now] = holding
        history.blocks += bits.bit_count()
        holding.visits += ((now, bits),)
        holding.remembered |= bits
        self._show(holding)

    def trim_history(self, history: History, blocks: int, budget: int = 1 << 62) -> None:
        """Keeps at most `blocks`, in no more room than `budget` blocks are given."""
        blocks, visits = max(0, min(blocks, budget)), _stretch_limit(budget)
        for _ in range(_TRIM_STEPS):
            excess = RUN_BLOCKS if len(history.visits) > visits else history.blocks - blocks
            if excess <= 0:
                return
            when = history.oldest()
            holding = history.visits[when]
            bits = dict(holding.visits)[when]
            if bits.bit_count() > excess:
                # The engine evicts a prompt's tail before its head.
                cut = bits.bit_length() - excess
                while (bits >> cut).bit_count() < excess:
                    cut -= 1
                bits = bits >> cut << cut
            self._forget(holding, bits)
            self._show(holding)

    def trim_handles(self, tier: int, budget: int) -> int:
        """Drops the oldest once there are too many, and returns how many blocks that was."""
        table, stretches = self.handles[tier], _stretch_limit(budget)
        before = table.blocks
        if before <= budget and len(table.stretches) <= stretches:
            return 0
        # A dict finds its oldest entry slowly after many deletions, so make room in batches.
        blocks, stretches = budget - min(budget // 16, 4096), stretches - min(stretches // 16, 64)
        for stretch in table.oldest(_TRIM_STEPS):
            if table.blocks <= blocks and len(table.stretches) <= stretches:
                break
            holding, kept = self._holding(stretch.run), ~(stretch.live << tier * RUN_BLOCKS)
            holding.named &= kept
            table.drop(stretch, stretch.live)
            self.count(holding, tuple(digit & kept for digit in holding.announced))
        return before - table.blocks

    def doubt(self) -> None:
        """Turns announced blocks into history, and keeps their handles."""
        self._doubts += 1
        if self._doubts == 1:
            self._index.begin(self._demote())

    def discard(self) -> None:
        """The lane must be out of use already, as emptying it may take many calls."""
        self._index.begin(self._empty())

    def _demote(self) -> Iterator[None]:
        while self._doubts:
            self._doubts = 1  # Any more that arrive meanwhile call for one more pass.
            for number in reversed(list(self.by_run)):
                if holding := self.by_run.get(number):
                    if bits := holding.announced[0] & MAIN_BITS:
                        self.remember(holding.run, bits)
                    self.count(holding, NONE)
                yield
            self._doubts -= 1

    def _empty(self) -> Iterator[None]:
        for table in self.handles:
            for stretch in table.oldest(len(table.stretches)):
                table.drop(stretch, stretch.live)
                yield
        while self.by_run:
            _, holding = self.by_run.popitem()
            self._forget(holding, holding.remembered)
            holding.run.move(self.lane, holding.shown, 0)
            self._index.release(holding.run)
            yield
        self._index.free_lane(self.lane)

    def _holding(self, run: Run) -> Holding:
        holding = self.by_run.get(run.number)
        if holding is None:
            holding = self.by_run[run.number] = Holding(run)
            run.users += 1
        return holding

    def _forget(self, holding: Holding, bits: int) -> None:
        history = self.text_history if holding.is_text else self.history
        history.blocks -= (holding.remembered & bits).bit_count()
        holding.remembered &= ~bits
        visits = []
        for when, visited in holding.visits:
            if rest := visited & ~bits:
                visits.append((when, rest))
            else:
                del history.visits[when]
        holding.visits = tuple(visits)

    def _show(self, holding: Holding) -> None:
        bits = holding.announced[0] | holding.remembered | holding.claimed[0]
        if bits != holding.shown:
            holding.run.move(self.lane, holding.shown, bits)
            holding.shown = bits
        if not (bits or holding.named):
            del self.by_run[holding.run.number]
            self._index.release(holding.run)
