"""One process's memory over a run, and whether it has stopped growing."""

from collections.abc import Sequence
from statistics import linear_regression, median

import msgspec

SAMPLES = 600
# Allocators take memory in steps of up to 256 KiB. A limit much lower would need a run of hours.
MAX_MIB_PER_HOUR = 1.0

_LEVELS = 20


class Memory(msgspec.Struct, frozen=True):
    process: str
    heap_mib: list[float]  # The median of each twentieth of the run.
    growth: float  # From the twentieth that ends at half time to the last.
    mib_per_hour: float  # The slope of a least-squares line through the last half.
    bytes_per_request: float  # The same slope, for each request that its replica served.
    flat: bool


def memory(
    process: str, samples_mib: Sequence[float], duration_s: float, requests: float
) -> Memory:
    """The samples are evenly spaced. The first half is for caches to fill."""
    step = len(samples_mib) // _LEVELS
    levels = [median(samples_mib[n * step : (n + 1) * step]) for n in range(_LEVELS)]
    late = samples_mib[len(samples_mib) // 2 :]
    mib_per_run = linear_regression(range(len(late)), late).slope * len(samples_mib)
    mib_per_hour = mib_per_run * 3600 / duration_s
    return Memory(
        process,
        heap_mib=[round(level, 2) for level in levels],
        growth=round(levels[-1] / levels[_LEVELS // 2 - 1] - 1, 5),
        mib_per_hour=round(mib_per_hour, 3),
        bytes_per_request=round(mib_per_run * 2**20 / max(1, requests), 1),
        flat=mib_per_hour <= MAX_MIB_PER_HOUR,
    )
