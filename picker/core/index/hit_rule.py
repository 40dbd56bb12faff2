"""The engine's hit rule: how much of a matched prefix a pod will really reuse.

An engine's layers form cache groups, and a hit must suit them all. The main group, which has full
attention, needs every block up to the hit. A sliding-window group needs only the last window, and a
Mamba group only the state saved at the hit's end, which we treat as a window of one block. Here the
match is six blocks, and the hit four:

    main group    a b c d e f
    window of 2   . . c d . f
    state         . . . d . f

Two layouts are *sparse*: a hit needs only some of the blocks that the index has for its prefix.

- With no full attention, the main group is itself a window.
- With a match unit, hits can end within a block, so the index's blocks are units. The engine holds
  one at the end of each of its own blocks, and one at the end of a prompt: a *tail*.

On a hybrid model, two things can make a prediction too high. Pending and inferred blocks are taken
to be in every group. And where a group's blocks are smaller than the main group's, only those that
end where a main block does are followed, so a window that has lost another still counts.

A look-up gives the match, and this rule may only ever shorten it: large pools are screened on that
assumption. Lengths here are in the index's blocks, and bit 0 of a bitmap is a prompt's first.
"""

from dataclasses import dataclass, field
from math import lcm
from typing import NamedTuple, Self

from picker.core.index.bitmaps import MAIN, bitmap, leading_ones
from picker.core.index.pod_blocks import PodBlocks
from picker.core.index.tree import Span

MAX_DROP_VOTES = 2


def longest_hit(prompt_tokens: int, block_size: int) -> int:
    """The most blocks that can hit. An engine always computes a prompt's last token."""
    return (prompt_tokens - 1) // block_size


def _every(span: int, blocks: int) -> int:
    """A bitmap of the last block of each whole span among so many blocks."""
    return bitmap(0, blocks // span * span) // bitmap(0, span) << span - 1 if span <= blocks else 0


class SlidingWindow(NamedTuple):
    """A group that needs only the blocks just before a hit's end."""

    span: int  # It is marked at every so many blocks: where its own and the main group's both end.
    length: int
    covers_dropped_block: bool = False  # With speculation, it must reach a block past the hit.

    @classmethod
    def of(cls, tokens: int, block_size: int, main_block_size: int) -> Self:
        """The window of so many tokens, in a group with this block size."""
        step = lcm(block_size, main_block_size)
        span = step // main_block_size
        steps = max(1, -(-(tokens - 1) // step))  # The token being computed is the window's last.
        return cls(span, span * steps, tokens > 1 and block_size == main_block_size)

    def reusable(self, marked: int, match_length: int) -> int:
        """The longest hit within the match that ends with a whole window of `marked` blocks."""
        marks = _every(self.span, match_length)
        held, missing = marks & marked, marks & ~marked
        while end := held.bit_length():
            gap = (missing & bitmap(0, end)).bit_length()
            if gap <= max(0, end - self.length):
                return end
            held &= bitmap(0, gap)
        return 0


SAVED_STATE = SlidingWindow(1, 1)


@dataclass(slots=True)
class HitRule:
    """One pod's cache layout, as far as its events, metrics and reported hits have shown it."""

    is_hybrid: bool = False
    has_unknown_group: bool = False
    windows: dict[int, SlidingWindow] = field(default_factory=dict)  # By tier.
    is_sparse: bool = False
    units_per_block: int = 1
    speculates: bool = False
    drop_votes: int = 1  # Above zero, its speculation is of a kind that drops a block.

    @property
    def is_upper_bound(self) -> bool:
        """Whether the pod has groups that we cannot follow, so that it may reuse less."""
        return self.has_unknown_group or (self.is_hybrid and not self.windows)

    @property
    def dropped_blocks(self) -> int:
        """EAGLE and MTP compute the last matching block again, and n-gram speculation does not."""
        return int(self.speculates and self.drop_votes > 0)

    def vote_on_drop(self, extra_blocks: int) -> None:
        """Learns the kind of speculation from how far a reported hit exceeded our prediction."""
        dropped = self.dropped_blocks - extra_blocks
        if dropped in (0, 1):
            votes = self.drop_votes + (1 if dropped else -1)
            self.drop_votes = max(1 - MAX_DROP_VOTES, min(MAX_DROP_VOTES, votes))

    def match_and_hit(self, blocks: PodBlocks, path: list[Span], match: int) -> tuple[int, int]:
        """Of a look-up's match: what a later request could reuse, and what every group accepts."""
        dropped = self.dropped_blocks
        if self.is_sparse and self.units_per_block > 1:
            match = max(0, self._reach(blocks.held(path, MAIN), match + dropped) - dropped)
        marked: dict[SlidingWindow, int] = {}
        for tier, window in self.windows.items():
            marked[window] = marked.get(window, -1) & blocks.held(path, tier)
        hit, before = match, None
        while hit and hit != before:  # Where one group stops, another may lack its window.
            before = hit
            for window, bits in marked.items():
                past = dropped if window.covers_dropped_block else 0
                hit = max(0, window.reusable(bits, hit + past) - past)
        # A window is kept where two prompts diverge, but only a full group can show where that is.
        return hit if MAIN in self.windows else match, hit

    def hit_length(self, blocks: PodBlocks, path: list[Span], longest: int) -> int:
        """One pod's hit, without a look-up."""
        held = blocks.held(path, MAIN) & bitmap(0, longest)
        match = held.bit_length() if self.is_sparse else leading_ones(held)
        return self.match_and_hit(blocks, path, max(0, match - self.dropped_blocks))[1]

    def kept(self, blocks: int) -> int:
        """A bitmap of what the main group keeps of a prompt with so many blocks to store."""
        if not (self.is_sparse and blocks):
            return bitmap(0, blocks)
        if window := self.windows.get(MAIN):
            return bitmap(0, blocks) ^ bitmap(0, max(0, blocks - window.length))
        return _every(self.units_per_block, blocks) | 1 << blocks - 1

    def _reach(self, held: int, longest: int) -> int:
        """The end of the engine's leading whole blocks, or of the furthest tail in the next."""
        missing = _every(self.units_per_block, longest) & ~held
        end = leading_ones(~missing) if missing else longest
        return (held & bitmap(0, end)).bit_length()
