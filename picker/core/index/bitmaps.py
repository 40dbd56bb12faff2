"""Sets of a node's blocks as the bits of an integer, and counts of their copies likewise."""

from typing import TypeAlias

NODE_BLOCKS = 256
# A bitmap has one field of NODE_BLOCKS bits for each place where a pod can hold a block: a tier.
# Those from WINDOW on are a hybrid model's other groups, by their numbers.
MAIN, CPU, STORAGE, WINDOW = range(4)
MAIN_BITS = (1 << NODE_BLOCKS) - 1

Counts: TypeAlias = tuple[int, ...]  # Copies of each block of a node. `pod_blocks` has a picture.
NO_COPIES: Counts = (0,)


def bitmap(start: int, blocks: int) -> int:
    """So many consecutive blocks from `start`."""
    return ((1 << blocks) - 1) << start


def leading_ones(bits: int) -> int:
    """How many blocks come before the first one that is missing."""
    return (bits ^ (bits + 1)).bit_length() - 1


def match_length(bits: int, tiers: int) -> int:
    """How many of a node's leading blocks are held in the tiers up to this one."""
    if tiers:
        bits |= bits >> NODE_BLOCKS | (bits >> 2 * NODE_BLOCKS if tiers > CPU else 0)
    return leading_ones(bits & MAIN_BITS)


def with_spares(counts: Counts) -> int:
    """The bitmap of blocks with more than one copy."""
    bits = 0
    for digit in counts[1:]:
        bits |= digit
    return bits


def plus(counts: Counts, bits: int) -> Counts:
    """The counts with one more copy of each of these blocks: binary addition, on all at once."""
    digits = [counts[0] | bits]
    carry = counts[0] & bits
    for digit in counts[1:]:
        digits.append(digit ^ carry)
        carry &= digit
    return (*digits, carry) if carry else tuple(digits)


def minus(counts: Counts, bits: int) -> Counts:
    """The counts with one copy fewer of each of these blocks. A spare goes first."""
    if len(counts) == 1:
        return (counts[0] & ~bits,)
    borrow = with_spares(counts) & bits
    digits = [counts[0] & ~(bits ^ borrow)]
    for digit in counts[1:]:
        digits.append(digit ^ borrow)
        borrow &= ~digit
    return tuple(digits) if digits[-1] else tuple(digits[:-1])


def main_copies(counts: Counts) -> int:
    """The sum of the counts in the main tier."""
    copies = (counts[0] & MAIN_BITS).bit_count()
    for power, digit in enumerate(counts[1:]):
        copies += (digit & MAIN_BITS).bit_count() << power
    return copies
