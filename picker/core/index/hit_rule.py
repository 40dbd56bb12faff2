"""The engine's hit rule: how much of a matched prefix a pod will really reuse.

A look-up gives the match length: the prompt's leading blocks that are in the pod's full-attention
group. For a dense model that is the hit. A hybrid model has further cache groups, and each can
shorten it. A new kind of group belongs in `HitRule`, and may only ever shorten the match: large
pools are screened on that assumption.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from picker.core.index.bitmaps import bitmap
from picker.core.index.pod_blocks import PodBlocks
from picker.core.index.tree import Span


def longest_hit(prompt_tokens: int, block_size: int) -> int:
    """The most blocks that can hit. An engine always computes a prompt's last token."""
    return (prompt_tokens - 1) // block_size


class SlidingWindow(NamedTuple):
    """A sliding-window group, measured in blocks of the main cache."""

    span: int  # Of one of the group's blocks, which is marked at the last main block that it spans.
    length: int

    @classmethod
    def of(cls, tokens: int, block_size: int, main_block_size: int) -> Self | None:
        """The window of so many tokens. None if its blocks do not line up with the main ones."""
        span, remainder = divmod(block_size, main_block_size)
        if remainder or not span:
            return None
        # The token being computed is the window's last.
        return cls(span, span * max(1, -(-(tokens - 1) // block_size)))

    def reusable(self, marked: int, match_length: int) -> int:
        """The longest hit within the match that ends with a whole window of `marked` blocks."""
        span, length = self
        if span > match_length:
            return 0
        marks = bitmap(0, match_length // span * span) // bitmap(0, span) << span - 1
        held, missing = marks & marked, marks & ~marked
        while end := held.bit_length():
            gap = (missing & bitmap(0, end)).bit_length()
            if gap <= max(0, end - length):
                return end
            held &= bitmap(0, gap)
        return 0


@dataclass(slots=True)
class HitRule:
    """One pod's cache groups, as far as its events have shown them."""

    is_hybrid: bool = False
    window: SlidingWindow | None = None

    @property
    def is_upper_bound(self) -> bool:
        """Whether the pod has groups that we cannot follow, so that it may reuse less."""
        return self.is_hybrid and not self.window

    def hit_length(self, blocks: PodBlocks, path: list[Span], match_length: int) -> int:
        """How many of the path's leading blocks every group accepts."""
        if not self.window:
            return match_length
        return self.window.reusable(blocks.in_window(path), match_length)
