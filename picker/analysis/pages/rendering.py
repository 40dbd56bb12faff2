"""Rendering. Escaping is always on, since clients choose the names of models and tenants."""

import datetime
import functools
import re
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from picker.analysis.calculators import wording as _wording
from picker.analysis.pages import drawing as _drawing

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


def _in_unit(value: float, unit: str) -> str:
    if unit == "share":
        return _wording.percent(value)
    if unit == "×":
        return _wording.times(value)
    return f"{_wording.number(value)} {unit}"


def _with_code(text: str) -> Markup:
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
    formats: dict[str, Callable[..., str]] = {
        "number": _wording.number,
        "percent": _wording.percent,
        "usd": _wording.usd,
        "times": _wording.times,
        "seconds": _wording.seconds,
        "counted": _wording.counted,
        "in_unit": _in_unit,
        "utc": utc,
        "with_code": _with_code,
    }
    environment.filters |= {name: _or_unknown(write) for name, write in formats.items()}
    environment.globals |= {"wording": _wording, "fleet_tiles": _drawing.fleet_tiles}
    return environment
