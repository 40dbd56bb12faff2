"""A figure at several sizes, and whether it grows faster than its job needs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, TypeAlias

from msgspec import Struct

# For noise and the CPU's caches. In a tenfold step, n log n takes 1.2 of it and n² would take 10.
TOLERANCE = 1.5

Need: TypeAlias = Literal["constant", "linear"]


class Figure(Struct, frozen=True):
    name: str
    values: list[float | None]  # One for each size.
    need: Need
    ok: bool


class Series(Struct, frozen=True):
    sizes: list[int]
    figures: list[Figure]
    # Of the requests, at the worst size. A picker that is behind skips that work, and seems cheap.
    tokenised_share: float

    @property
    def did_whole_job(self) -> bool:
        return self.tokenised_share >= 0.95

    @property
    def ok(self) -> bool:
        return self.did_whole_job and all(figure.ok for figure in self.figures)


def judged(
    name: str, sizes: Sequence[int], values: Sequence[float | None], need: Need, noise: float = 0
) -> Figure:
    """Judges each step from one size to the next. A value under `noise` counts as that much."""
    known = [(n, max(v, noise)) for n, v in zip(sizes, values, strict=True) if v is not None]
    ok = all(
        after <= TOLERANCE * before * (larger / smaller if need == "linear" else 1)
        for (smaller, before), (larger, after) in pairwise(known)
    )
    return Figure(name, [value and round(value, 3) for value in values], need, ok)
