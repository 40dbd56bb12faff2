"""Counts of copies for all of a run's blocks at once."""

from typing import TypeAlias

from picker.core.index.tree import MAIN_BITS

# A count for each block: a bitmap of those with any, then the binary digits of their spares.
Counts: TypeAlias = tuple[int, ...]

NONE: Counts = (0,)


def spared(counts: Counts) -> int:
    bits = 0
    for digit in counts[1:]:
        bits |= digit
    return bits


def plus(counts: Counts, bits: int) -> Counts:
    digits = [counts[0] | bits]
    carry = counts[0] & bits
    for digit in counts[1:]:
        digits.append(digit ^ carry)
        carry &= digit
    return (*digits, carry) if carry else tuple(digits)


def minus(counts: Counts, bits: int) -> Counts:
    if len(counts) == 1:
        return (counts[0] & ~bits,)
    borrow = spared(counts) & bits
    digits = [counts[0] & ~(bits ^ borrow)]
    for digit in counts[1:]:
        digits.append(digit ^ borrow)
        borrow &= ~digit
    return tuple(digits) if digits[-1] else tuple(digits[:-1])


def main_copies(counts: Counts) -> int:
    copies = (counts[0] & MAIN_BITS).bit_count()
    for power, digit in enumerate(counts[1:]):
        copies += (digit & MAIN_BITS).bit_count() << power
    return copies
