"""Rendering. Escaping is always on, since clients choose the names of models and tenants."""

import datetime
import functools
import re
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from picker.analysis.calculators import counted, number, percent, price, seconds, times, usd
from picker.analysis.pages.drawing import LineChart, Series, fleet_tiles, line_chart
from picker.analysis.report import LIVE_NOTE, LIVE_TITLE, Report, live_statement, statement

UNKNOWN = "not known"


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def static_text(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def utc(time: float, pattern: str = "%d %b %Y, %H:%M") -> str:
    try:
        return datetime.datetime.fromtimestamp(time, datetime.UTC).strftime(pattern)
    except (OverflowError, OSError, ValueError):
        return UNKNOWN


def in_unit(value: float, unit: str) -> str:
    if unit == "share":
        return percent(value)
    if unit == "×":
        return times(value)
    return f"{number(value)} {unit}"


def with_code(text: str) -> Markup:
    """The report's sentences put names and flags in backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def time_charts(report: Report) -> list[LineChart]:
    if len(report.series) < 2:
        return []

    def series(name: str, tone: str, field: str) -> Series:
        return Series(name, tone, [(each.time, getattr(each, field)) for each in report.series])

    first, last = report.series[0].time, report.series[-1].time
    span_s = last - first
    pattern = "%H:%M:%S" if span_s < 600 else "%H:%M" if span_s < 86400 else "%d %b %H:%M"
    ticks = [(time, utc(time, pattern)) for time in (first, (first + last) / 2, last)]
    hits = [
        series("Ceiling", "limit", "ceiling"),
        series("Predicted", "other", "predicted"),
        series("Measured", "main", "measured"),
    ]
    waits = [
        series("90th percentile", "other", "ttft_p90_s"),
        series("Median", "main", "ttft_p50_s"),
    ]
    charts = (
        line_chart("Hit rate", hits, ticks, percent, top=1),
        line_chart("Wait for the first token", waits, ticks, seconds),
        line_chart("Requests a second", [series("Requests", "main", "rps")], ticks, number),
        line_chart("Replicas in the pool", [series("Replicas", "main", "pods")], ticks, number),
    )
    return [chart for chart in charts if chart]


def _or_unknown(write: Callable[..., str]) -> Callable[..., str]:
    return lambda value, *rest: UNKNOWN if value is None else write(value, *rest)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    for write in (number, percent, price, usd, times, seconds, counted, in_unit, utc, with_code):
        environment.filters[write.__name__] = _or_unknown(write)
    for helper in (fleet_tiles, time_charts, statement, live_statement):
        environment.globals[helper.__name__] = helper
    environment.globals.update(LIVE_TITLE=LIVE_TITLE, LIVE_NOTE=LIVE_NOTE)
    return environment
