"""The times that `--since` and `--until` take: ISO 8601, or an age such as 24h."""

import datetime
import re
from dataclasses import dataclass

from picker.errors import InputError

_UNIT_S = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
}
_PART = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([a-z]+) ?")
# Months and years have no fixed length, so there is no M before the T.
_ISO_DURATION = re.compile(r"p((?:[\d.]+[wd])*)(?:t((?:[\d.]+[hms])+))?")
_UNIX_SECONDS = re.compile(r"\d{10}(\.\d+)?")
_UNIX_MILLISECONDS = re.compile(r"\d{13}")  # As in Grafana's addresses.
_CAPITAL_M = re.compile(r"[^Pp]*\d ?M\b")


@dataclass(frozen=True, slots=True)
class When:
    """A fixed time, or an age, which moves with the clock."""

    seconds: float
    is_age: bool = False

    def at(self, now: float) -> float:
        return now - self.seconds if self.is_age else self.seconds


def parse_when(flag: str, text: str) -> When:
    """A time with no zone is UTC, as are all that a report prints."""
    typed = " ".join(text.split()).lower()
    if (age_s := _age_s(typed)) is not None:
        if _CAPITAL_M.match(text):
            raise InputError(f"{flag}: M could be minutes or months; write 30m, or days as in 30d")
        return When(age_s, is_age=True)
    if _UNIX_SECONDS.fullmatch(typed):
        return When(float(typed))
    if _UNIX_MILLISECONDS.fullmatch(typed):
        return When(int(typed) / 1000)
    try:
        time = datetime.datetime.fromisoformat(re.sub(r" ?(utc|gmt)$", "", typed).upper())
        return When(time.replace(tzinfo=time.tzinfo or datetime.UTC).timestamp())
    except (ValueError, OverflowError):
        raise InputError(
            f"{flag} takes an ISO 8601 time such as 2026-03-01T09:00Z, or an age such as 90m, 24h "
            f"or 7d, not {text[:40]!r}"
        ) from None


def iso_time(time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"


def _age_s(typed: str) -> float | None:
    if typed == "now":
        return 0
    if duration := _ISO_DURATION.fullmatch(typed):
        typed = "".join(duration.groups(""))
    typed = re.sub(r"^(now)? ?- ?| ago$", "", typed)
    parts = _PART.findall(typed)
    if not parts or _PART.sub("", typed) or any(unit not in _UNIT_S for _, unit in parts):
        return None
    return sum(float(amount) * _UNIT_S[unit] for amount, unit in parts)
