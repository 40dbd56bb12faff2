"""A goodput from a few live runs: two rates on either side of the target, and a line between."""

from collections.abc import Callable
from math import inf, log

# From one rate to the next. Each step is wider, in case the first rate was far off.
_STEPS = (1.12, 1.2, 1.5)


def live_goodput(strain_at: Callable[[float], float], likely_rps: float) -> float | None:
    """The rate at which strain reaches 1. None if all the rates tried fall on one side of it.

    Two runs are enough when the answer is within 6% of `likely_rps`.
    """
    rate_rps = likely_rps / _STEPS[0] ** 0.5
    last = (rate_rps, strain_at(rate_rps))
    holds = last[1] <= 1
    for step in _STEPS:
        rate_rps = rate_rps * step if holds else rate_rps / step
        tried = (rate_rps, strain_at(rate_rps))
        if (tried[1] <= 1) != holds:
            return _crossing(*sorted((last, tried)))
        last = tried
    return None


def _crossing(held: tuple[float, float], missed: tuple[float, float]) -> float:
    """Each is a rate and its strain, which is taken to grow as some power of the rate."""
    (held_rps, held_strain), (missed_rps, missed_strain) = held, missed
    if missed_strain == inf or held_strain <= 0:
        return held_rps
    share = -log(held_strain) / log(missed_strain / held_strain)
    return float(held_rps * (missed_rps / held_rps) ** share)
