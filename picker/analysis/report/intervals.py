"""95% intervals."""

from math import ceil, floor, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Z = 1.96
_BATCHES = 10
_T_FOR_TEN = 2.262


class Interval(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


def ratio_interval(parts: NDArray[np.float64], wholes: NDArray[np.float64]) -> Interval | None:
    """The interval of sum over sum, from ten batches, since neighbours in time are alike."""
    total = wholes.sum()
    if total <= 0:
        return None
    value = float(parts.sum() / total)
    if len(parts) < _BATCHES:
        return Interval(value)
    residuals = [batch.sum() for batch in np.array_split(parts - value * wholes, _BATCHES)]
    margin = float(_T_FOR_TEN * np.std(residuals, ddof=1) * sqrt(_BATCHES) / total)
    return Interval(value, value - margin, min(1.0, value + margin))


def chance_interval(successes: int, trials: int) -> Interval:
    """Wilson's interval for a proportion."""
    value, weight = successes / trials, _Z * _Z / trials
    centre = (value + weight / 2) / (1 + weight)
    margin = sqrt(weight * (value * (1 - value) + weight / 4)) / (1 + weight)
    return Interval(
        value, max(0.0, min(value, centre - margin)), min(1.0, max(value, centre + margin))
    )


def quantile_levels(level: float, samples: int) -> tuple[float, float, float]:
    """The sample quantiles that estimate and bracket a true one."""
    margin = _Z * sqrt(samples * level * (1 - level))
    low, high = floor(samples * level - margin), ceil(samples * level + margin)
    return level, max(0.0, low / samples), min(1.0, high / samples)
