"""Rendering. Escaping is always on, since clients choose the names of models and tenants."""

import datetime
import functools
import re
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from picker.analysis.calculators import counted, number, percent, seconds, times, usd
from picker.analysis.pages.drawing import fleet_tiles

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
    for write in (number, percent, usd, times, seconds, counted, in_unit, utc, with_code):
        environment.filters[write.__name__] = _or_unknown(write)
    environment.globals["fleet_tiles"] = fleet_tiles
    return environment
