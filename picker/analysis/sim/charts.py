"""Small charts as self-contained SVG, fit for a file of their own or for a web page."""

from collections.abc import Callable, Sequence
from html import escape
from math import ceil, floor, log10
from typing import NamedTuple

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_INK, _FAINT_INK, _GRID = "#1f2328", "#59636e", "#e3e6ea"
_PANEL_WIDTH, _PANEL_HEIGHT = 320, 250
_MIN_WIDTH = 640
_MARGIN = 16
_CHARACTER_WIDTH = 7


def plain(value: float) -> str:
    return f"{value / 1000:.3g}k" if value >= 1000 else f"{value:.3g}"


def percent(value: float) -> str:
    return f"{value * 100:.3g}%"


class Axis(NamedTuple):
    label: str
    text: Callable[[float], str] = plain
    log: bool = False  # its values must then be above zero


class Point(NamedTuple):
    x: float
    y: float
    hollow: bool = False


class Panel(NamedTuple):
    axis: Axis
    series: dict[str, list[Point]]
    limit: float | None = None  # drawn as a dashed line


def line_chart(title: str, caption: str, x_axis: Axis, panels: Sequence[Panel]) -> str:
    """Panels side by side over one x axis. A series has the same colour in each."""
    names = list(dict.fromkeys(name for panel in panels for name in panel.series))
    colours = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(names)}
    width = max(_MIN_WIDTH, _PANEL_WIDTH * len(panels))
    parts, x, y = [], _MARGIN, 66
    for name, colour in colours.items():
        entry_width = 30 + _CHARACTER_WIDTH * len(name)
        if x + entry_width > width:
            x, y = _MARGIN, y + 18
        parts.append(f'<circle cx="{x + 5}" cy="{y - 4}" r="5" fill="{colour}"/>')
        parts.append(_text(x + 15, y, name))
        x += entry_width
    panel_width = width / max(1, len(panels))
    for index, panel in enumerate(panels):
        parts += _panel(panel, x_axis, colours, index * panel_width, y + 12, panel_width)
    return _svg(title, caption, width, y + 12 + _PANEL_HEIGHT, parts)


def bar_chart(
    title: str, caption: str, axis: Axis, bars: dict[str, float], *, origin: float = 0.0
) -> str:
    """Horizontal bars that grow from `origin`, either way."""
    left = 2 * _MARGIN + _CHARACTER_WIDTH * min(30, max(map(len, bars), default=0))
    ticks = _linear_ticks(min([origin, *bars.values()]), max([origin, *bars.values()]))
    scale = _scale(ticks[0], ticks[-1], left, _MIN_WIDTH - 70, log=False)
    top, bottom = 60, 60 + 24 * len(bars)
    parts = [_text((left + _MIN_WIDTH - 70) / 2, bottom + 36, axis.label, "middle", _FAINT_INK)]
    for tick in ticks:
        parts.append(_line(scale(tick), top, scale(tick), bottom, _GRID))
        parts.append(_text(scale(tick), bottom + 16, axis.text(tick), "middle", _FAINT_INK))
    for index, (name, value) in enumerate(bars.items()):
        y = top + 24 * index
        start, end = sorted((scale(origin), scale(value)))
        parts += [
            _text(left - 8, y + 16, name[:30], "end"),
            f'<rect x="{start:.1f}" y="{y + 4}" width="{end - start:.1f}" height="16" '
            f'fill="{_COLOURS[value < origin]}"/>',
            _text(end + 6, y + 16, axis.text(value)),
        ]
    parts.append(_line(scale(origin), top, scale(origin), bottom, _INK))
    return _svg(title, caption, _MIN_WIDTH, bottom + 48, parts)


def _panel(
    panel: Panel, x_axis: Axis, colours: dict[str, str], left: float, top: float, width: float
) -> list[str]:
    parts = [_text(left + _MARGIN, top + 14, panel.axis.label, weight=600)]
    points = [point for series in panel.series.values() for point in series]
    if not points:
        return parts
    xs = sorted({point.x for point in points})
    ys = [point.y for point in points] + ([] if panel.limit is None else [panel.limit])
    ticks = _log_ticks(min(ys), max(ys)) if panel.axis.log else _linear_ticks(min(0, *ys), max(ys))
    x0, x1, bottom = left + 56, left + width - 22, top + _PANEL_HEIGHT - 46
    to_x = _scale(xs[0], xs[-1], x0 + 6, x1 - 6, log=x_axis.log)
    to_y = _scale(ticks[0], ticks[-1], bottom, top + 30, log=panel.axis.log)
    for tick in ticks:
        parts.append(_line(x0, to_y(tick), x1, to_y(tick), _GRID))
        parts.append(_text(x0 - 6, to_y(tick) + 4, panel.axis.text(tick), "end", _FAINT_INK))
    free_from = left
    for x in xs:
        half_width = _CHARACTER_WIDTH * len(x_axis.text(x)) / 2
        if to_x(x) - half_width >= free_from:
            parts.append(_text(to_x(x), bottom + 17, x_axis.text(x), "middle", _FAINT_INK))
            free_from = to_x(x) + half_width + 4
    parts.append(_text((x0 + x1) / 2, bottom + 35, x_axis.label, "middle", _FAINT_INK))
    if panel.limit is not None:
        y = to_y(panel.limit)
        parts.append(_line(x0, y, x1, y, _FAINT_INK, ' stroke-dasharray="4 4"'))
    # The first series matters most, so it is drawn last, on top.
    for name, series in reversed(panel.series.items()):
        stroke = f'stroke="{colours[name]}" stroke-width="2"'
        path = " ".join(f"{to_x(point.x):.1f},{to_y(point.y):.1f}" for point in series)
        parts.append(f'<polyline points="{path}" fill="none" {stroke}/>')
        parts += [
            f'<circle cx="{to_x(point.x):.1f}" cy="{to_y(point.y):.1f}" r="3" {stroke} '
            f'fill="{"#fff" if point.hollow else colours[name]}"/>'
            for point in series
        ]
    return parts


def _linear_ticks(low: float, high: float) -> list[float]:
    span = high - low or 1.0
    unit = 10.0 ** floor(log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 6)
    first = floor(low / step + 1e-9)
    return [step * n for n in range(first, max(ceil(high / step - 1e-9), first + 1) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    decades = range(floor(log10(low)) - 1, ceil(log10(high)) + 2)
    factors = (1, 2, 5) if high / low < 50 else (1, 3) if high / low < 1000 else (1,)
    ticks = [factor * 10.0**decade for decade in decades for factor in factors]
    first = max(tick for tick in ticks if tick <= low)
    last = min(tick for tick in ticks if tick >= high)
    return [tick for tick in ticks if first <= tick <= last]


def _scale(
    low: float, high: float, start: float, end: float, *, log: bool
) -> Callable[[float], float]:
    warp = log10 if log else float
    span = warp(high) - warp(low)
    return lambda value: start + (end - start) * ((warp(value) - warp(low)) / span if span else 0.5)


def _line(x0: float, y0: float, x1: float, y1: float, colour: str, extra: str = "") -> str:
    ends = f'x1="{x0:.1f}" y1="{y0:.1f}" x2="{x1:.1f}" y2="{y1:.1f}"'
    return f'<line {ends} stroke="{colour}"{extra}/>'


def _text(
    x: float,
    y: float,
    text: str,
    anchor: str = "start",
    colour: str = _INK,
    *,
    weight: int = 400,
    size: int = 12,
) -> str:
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}" '
        f'font-size="{size}" font-weight="{weight}">{_markup(text)}</text>'
    )


def _markup(text: str) -> str:
    # XML has no way to write most control characters.
    return escape("".join(each if each.isprintable() else " " for each in text))


def _svg(title: str, caption: str, width: float, height: float, parts: list[str]) -> str:
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {height:g}" '
        f'width="{width:g}" role="img" font-family="system-ui, sans-serif">',
        f"<title>{_markup(title)}. {_markup(caption)}</title>",
        # A background of its own keeps it readable on a dark page.
        f'<rect width="{width:g}" height="{height:g}" fill="#fff"/>',
        _text(_MARGIN, 24, title, weight=600, size=16),
        _text(_MARGIN, 43, caption, colour=_FAINT_INK),
    )
    return "\n".join((*head, *parts, "</svg>\n"))
