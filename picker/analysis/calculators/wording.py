"""Figures and sentences that read the same in the terminal and on the pages."""


def number(value: float) -> str:
    """At least three significant digits, and every digit of the whole part."""
    if 0 < abs(value) < 1:
        return f"{value:.3g}"
    decimals = 2 if abs(value) < 10 else 1 if abs(value) < 1000 else 0
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def percent(share: float) -> str:
    return f"{round(share * 100, 1) + 0.0:,.1f}".removesuffix(".0") + "%"


def usd(dollars: float) -> str:
    return f"{'−' if round(dollars) < 0 else ''}${abs(dollars):,.0f}"


def times(multiplier: float) -> str:
    return f"{number(multiplier)}×"


def seconds(time_s: float) -> str:
    for unit, size_s in (("days", 86400), ("hours", 3600), ("min", 60)):
        if time_s >= 2 * size_s:
            return f"{number(round(time_s / size_s, 1))} {unit}"
    return f"{number(time_s)} s" if time_s >= 1 else f"{number(time_s * 1000)} ms"


def counted(amount: float, noun: str) -> str:
    return f"{number(amount)} {noun}{'' if amount == 1 else 's'}"
