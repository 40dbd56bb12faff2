"""Chart geometry in percent, so that a chart fits any width and its text keeps its size."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_MAX_TILES = 120
_Point = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    tone: str
    points: Sequence[tuple[float, float | None]]  # None leaves a gap.


@dataclass(frozen=True, slots=True)
class Line:
    name: str
    tone: str
    path: str
    dots: list[_Point]


@dataclass(frozen=True, slots=True)
class LineChart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(
    title: str,
    series: Sequence[Series],
    x_ticks: Sequence[tuple[float, str]],
    y_label: Callable[[float], str],
    *,
    top: float | None = None,
) -> LineChart | None:
    """A chart from the first x tick to the last. Values above `top` are drawn at it."""
    drawn = [each for each in series if any(y is not None for _, y in each.points)]
    if not drawn:
        return None
    y_ticks = _round_ticks(top or max(y or 0 for each in drawn for _, y in each.points) or 1)
    left, right, height = x_ticks[0][0], x_ticks[-1][0], y_ticks[-1]

    def across(x: float) -> float:
        return round(100 * (x - left) / (right - left), 2) if right > left else 50

    def down(y: float) -> float:
        return round(100 - 100 * min(y, height) / height, 2)

    lines = []
    for each in drawn:
        spans = itertools.groupby(each.points, lambda point: point[1] is not None)
        runs = [[(across(x), down(y or 0)) for x, y in run] for known, run in spans if known]
        path = " ".join("M" + "L".join(f"{x},{y}" for x, y in run) for run in runs)
        dots = [run[0] for run in runs if len(run) == 1]
        lines.append(Line(each.name, each.tone, path, dots))
    return LineChart(
        title,
        lines,
        [(across(x), label) for x, label in x_ticks],
        [(down(y), y_label(y) if y else "0") for y in y_ticks],
    )


def fleet_tiles(counts: Sequence[int]) -> tuple[int, list[int]]:
    """Replicas to a tile, and tiles for each count. A count above 0 never vanishes."""
    scale = max(1, math.ceil(sum(counts) / _MAX_TILES))
    return scale, [max(1, round(count / scale)) if count > 0 else 0 for count in counts]


def _round_ticks(highest: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(highest / 4))
    step = next(power * n for n in (1, 2, 2.5, 5, 10, 20) if power * n * 4 >= highest)
    return [step * n for n in range(math.ceil(highest / step) + 1)]
