"""A hybrid model's sliding-window group: a hit must end where the pod still has a whole window."""

from typing import NamedTuple

from picker.core.index.tree import bitmap


class Window(NamedTuple):
    """In the main cache's blocks. A window's block is marked at the last of those it spans."""

    span: int
    length: int

    def reusable(self, marked: int, depth: int) -> int:
        """The longest hit of at most `depth` blocks."""
        span, length = self
        if span > depth:
            return 0
        marks = bitmap(0, depth // span * span) // bitmap(0, span) << span - 1
        held, missing = marks & marked, marks & ~marked
        while end := held.bit_length():
            gap = (missing & bitmap(0, end)).bit_length()
            if gap <= max(0, end - length):
                return end
            held &= bitmap(0, gap)
        return 0


def window_of(tokens: int, block_size: int, main_block_size: int) -> Window | None:
    """None if its blocks do not line up with the main cache's."""
    span, remainder = divmod(block_size, main_block_size)
    if remainder or not span:
        return None
    # The token being computed is the window's last.
    return Window(span, span * max(1, -(-(tokens - 1) // block_size)))
