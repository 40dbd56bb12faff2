"""Dates with times of day, in the spellings of logs and spreadsheets, as seconds from the first."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from picker.errors import InputError

_DAY_S = 86_400
_MAX_CHARACTERS = 80
_STAMP = re.compile(
    r"(?P<date>.*?)[\sT,_]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d):(?P<second>[0-6]\d([.,]\d+)?)"
    r"\s*(?P<half>[AP]M)?\s*(Z|UTC|GMT)?((?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?",
    re.IGNORECASE | re.ASCII,
)
_DATE_FORMATS = [
    "%Y %m %d",
    "%Y%m%d",
    *(
        f"{weekday}{day_and_month} {year}"
        for weekday in ("", "%a ", "%A ")
        for day_and_month in ("%m %d", "%d %m", "%d %b", "%b %d", "%d %B", "%B %d")
        for year in ("%Y", "%y")
    ),
]
_NUMBER = re.compile(r"\d{1,20}(\.\d*)?([eE][-+]?\d)?", re.ASCII)
# What a bare number counts, by its size: each range covers the years 2000 to 2100, or more.
_UNITS_S = [
    (36_526, 73_051, "86400"),
    (1e11, 1e14, "1e-3"),
    (1e14, 1e17, "1e-6"),
    (1e17, 1e20, "1e-9"),
]


def seconds_from_first(path: Path, stamps: list[tuple[int, str]]) -> list[float]:
    """`stamps` are line numbers with their texts. The result is exact to a microsecond."""
    if all(_NUMBER.fullmatch(text) for _, text in stamps):
        numbers = [Decimal(text) for _, text in stamps]
        least = min(numbers)
        unit_s = next((unit for low, high, unit in _UNITS_S if low <= least < high), "1")
        times_s = [number * Decimal(unit_s) for number in numbers]
    else:
        parts = [_date_and_seconds(path, *stamp) for stamp in stamps]
        days = _day_numbers(path, {date: line for line, date, _ in reversed(parts)})
        times_s = [days[date] * _DAY_S + seconds for _, date, seconds in parts]
    first_s = min(times_s)
    return [round(float(time_s - first_s), 6) for time_s in times_s]


def _date_and_seconds(path: Path, line: int, text: str) -> tuple[int, str, Decimal]:
    found = _STAMP.fullmatch(text) if len(text) < _MAX_CHARACTERS else None
    if found is None:
        raise InputError(
            f"{path}, line {line}: {text[:_MAX_CHARACTERS]!r} is not a date and a time with "
            "seconds, such as 2023-11-16 18:15:46.68"
        )
    hour = int(found["hour"])
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].upper() == "PM")
    minutes = 60 * hour + int(found["minute"])
    if found["sign"]:
        ahead = 60 * int(found["hours"]) + int(found["minutes"] or 0)
        minutes -= ahead if found["sign"] == "+" else -ahead
    date = re.sub(r"[-/.,\s]+", " ", found["date"]).strip()
    return line, date, 60 * minutes + Decimal(found["second"].replace(",", "."))


def _day_numbers(path: Path, lines: dict[str, int]) -> dict[str, int]:
    """Days from the earliest, for each date. Whether day or month comes first may not matter."""
    readings = [_days_in(spelling, lines) for spelling in _DATE_FORMATS]
    whole = [days for days in readings if len(days) == len(lines)]
    if not whole:
        date = min(lines.keys() - max(readings, key=len).keys(), key=lines.__getitem__)
        raise InputError(f"{path}, line {lines[date]}: {date!r} is not a date like the others")
    if any(days != whole[0] for days in whole):
        date = max(lines, key=lines.__getitem__)
        raise InputError(
            f"{path}, line {lines[date]}: {date!r} may start with the day or the month; "
            "save dates as 2023-11-16"
        )
    return whole[0]


def _days_in(spelling: str, dates: dict[str, int]) -> dict[str, int]:
    days = {}
    for date in dates:
        with suppress(ValueError):
            days[date] = datetime.strptime(date, spelling).replace(tzinfo=UTC).toordinal()
    first = min(days.values(), default=0)
    return {date: day - first for date, day in days.items()}
