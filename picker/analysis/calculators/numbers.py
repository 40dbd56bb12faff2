"""Numbers and names as people type them, and figures as the terminal and the pages show them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from picker.errors import InputError

# Keeps every product and quotient of inputs far from a float's limits.
_SMALLEST, _LARGEST = 1e-9, 1e12
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True, slots=True)
class Allowed:
    """The values that an input may take, and the words for them in an error."""

    description: str
    low: float = _SMALLEST
    high: float = _LARGEST
    whole: bool = False

    def check(self, name: str, value: float) -> Fraction:
        """The value as an exact fraction: 1.3 is 13/10, so 13 replicas never round up to 14."""
        if 0 < value < _SMALLEST or (self.high == _LARGEST and _LARGEST < value < float("inf")):
            raise InputError(f"{name} is out of range; sizes from 1e-9 to 1e12 are allowed")
        if not self.low <= value <= self.high or (self.whole and value != int(value)):
            raise InputError(f"{name} must be {self.description}, not {plain(value)}")
        return exact(value)

    def parse(self, name: str, text: str) -> float:
        text = text.strip()
        if not _DECIMAL.fullmatch(text):
            # 1,024 is a thousand to some and just over one to others.
            hint = " (no commas; use a point for decimals)" if "," in text else ""
            raise InputError(f"{name} must be {self.description}, not {text[:40]!r}{hint}")
        value = self.check(name, float(text))
        return int(value) if value.denominator == 1 else float(value)


POSITIVE = Allowed("a number above 0")
NOT_NEGATIVE = Allowed("a number, 0 or more", low=0)
AT_LEAST_ONE = Allowed("a number, 1 or more", low=1)
COUNT = Allowed("a whole number, 1 or more", low=1, whole=True)
COUNT_OR_NONE = Allowed("a whole number, 0 or more", low=0, whole=True)
SHARE = Allowed("a fraction from 0 to 1, such as 0.25", low=0, high=1)
SKEW = Allowed("a number from 0 to 4", low=0, high=4)


def exact(value: float) -> Fraction:
    return Fraction(str(value))


def plain(value: float) -> str:
    return f"{value:.15g}"


def find(name: str, choices: Iterable[str]) -> str | None:
    wanted = name.strip().casefold()
    return next((choice for choice in choices if choice.casefold() == wanted), None)


def choose(kind: str, name: str, choices: Iterable[str]) -> str:
    """The known spelling of a name given in any letter case."""
    known = list(choices)
    if (found := find(name, known)) is None:
        raise InputError(f"unknown {kind} {name[:60]!r}; choose from {', '.join(known)}")
    return found


def number(value: float) -> str:
    """A figure with at least three significant digits, and every digit of its whole part."""
    if 0 < abs(value) < 1:
        return f"{value:.3g}"
    decimals = 2 if abs(value) < 10 else 1 if abs(value) < 1000 else 0
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def percent(share: float) -> str:
    return f"{round(share * 100, 1) + 0.0:,.1f}".removesuffix(".0") + "%"


def usd(dollars: float) -> str:
    return f"{'−' if round(dollars) < 0 else ''}${abs(dollars):,.0f}"


def price(dollars: float) -> str:
    """Dollars with cents, and with as many more digits as a rate needs to be multiplied out."""
    whole, _, decimals = f"{abs(dollars):,.4f}".rstrip("0").partition(".")
    return f"{'−' if round(dollars, 4) < 0 else ''}${whole}.{decimals:0<2}"


def times(multiplier: float) -> str:
    return f"{number(multiplier)}×"


def seconds(time_s: float) -> str:
    if time_s < 0:
        return f"−{seconds(-time_s)}"
    for unit, size_s in (("days", 86400), ("hours", 3600), ("min", 60)):
        if time_s >= 2 * size_s:
            return f"{number(round(time_s / size_s, 1))} {unit}"
    return f"{number(time_s)} s" if time_s >= 1 else f"{number(time_s * 1000)} ms"


def counted(amount: float, noun: str) -> str:
    return f"{number(amount)} {noun}{'' if amount == 1 else 's'}"
