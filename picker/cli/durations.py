"""Lengths of time, as flags take them."""

import re

_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m|h|$)"
_UNIT_S = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600}


def seconds(value: object) -> float:
    text = str(value).strip()
    if not re.fullmatch(f"(?:{_DURATION_PART}){{1,4}}", text):
        raise ValueError(f"{value!r} is not a time such as 30, 30s or 2m")
    return sum(float(count) * _UNIT_S[unit] for count, unit in re.findall(_DURATION_PART, text))
