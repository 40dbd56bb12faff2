"""Notes on a run or a search whose figures could mislead."""

import numpy as np
from numpy.typing import NDArray

from picker.analysis.sim.results import MAX_TOO_LARGE_SHARE, Run
from picker.analysis.sim.search import AtRate, Goodput
from picker.analysis.sim.setup import Setup
from picker.analysis.sim.simulation import Progress, simulate
from picker.analysis.traces.traffic import Workload

# A fleet that starts idle takes several requests' lifetimes to fill, and holds any rate till then.
_MIN_LIFETIMES = 10
_MIN_REQUESTS = 100
_MIN_DELIVERED_SHARE = 0.9
_MAX_WAIT_GROWTH = 0.03  # seconds of wait gained in each second


def refusal_notes(run: Run) -> list[str]:
    if not run.too_large:
        return []
    note = f"{run.too_large:,} requests exceed a pod's cache and were refused"
    if run.summary.too_large_share > MAX_TOO_LARGE_SHARE:
        note += f"; over {MAX_TOO_LARGE_SHARE:.0%} misses the target, see --cache-tokens"
    return [note]


def delivery_notes(workload: Workload, rate_rps: float | None) -> list[str]:
    """Chats start from none, and some workloads reach their rate late."""
    delivered_rps = workload.delivered_rps
    if not rate_rps or delivered_rps is None or delivered_rps >= _MIN_DELIVERED_SHARE * rate_rps:
        return []
    return [
        f"the scored part of the run delivered {delivered_rps:.3g} requests a second, "
        f"not the full {rate_rps:.3g}"
    ]


def goodput_notes(
    found: Goodput, at_rate: AtRate, setup: Setup, progress: Progress | None = None
) -> list[str]:
    """Runs the rate that was found once more, to see whether it could have gone on."""
    if not found.rate_rps:
        return ["no rate that was tried held the target"]
    if not found.bounded:
        return [
            "the search hit its bound and every rate tried held"
            " the target: the traffic is too short to give a goodput"
        ]
    workload = at_rate(found.rate_rps)
    run = simulate(workload, setup, progress=progress)
    scored = [each for each in run.served if each.arrival_s >= workload.scored_from_s]
    needed_s = _MIN_LIFETIMES * (run.summary.e2e_p90_s or 0.0)
    notes = []
    if workload.scored_s < needed_s or len(scored) < _MIN_REQUESTS:
        notes.append(
            f"the goodput may be overstated, as its run is too short: it scores {len(scored):,} "
            f"requests in {workload.scored_s:.1f} s, and needs {_MIN_REQUESTS} and {needed_s:.0f} s"
        )
    if scored and queue_grows(*np.array([(s.arrival_s, s.ttft_s) for s in scored]).T):
        notes.append("the goodput is overstated, as the queue was still growing when its run ended")
    return notes + delivery_notes(workload, found.rate_rps)


def queue_grows(arrivals_s: NDArray[np.float64], ttfts_s: NDArray[np.float64]) -> bool:
    """Whether the wait rises in step with time, and so would never stop rising."""
    fifth = len(ttfts_s) // 5
    if not fifth:
        return False
    first_s, last_s = np.median(ttfts_s[:fifth]), np.median(ttfts_s[-fifth:])
    passed_s = np.median(arrivals_s[-fifth:]) - np.median(arrivals_s[:fifth])
    return bool(last_s - first_s > max(_MAX_WAIT_GROWTH * passed_s, first_s / 2))
