"""The fewest pods that hold the latency targets under a given load.

Work is the time that tokens cost, without each step's fixed cost. A pod that spends a share `u` of
its time on work has the rest left for steps, so it gives a token every `step_s / (1 - u)`. The
target per token thus sets a ceiling on `u`, which must hold through a burst. The running requests
must also fit in the pods, and prompts must not queue for too long.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from picker.server.scaling.step_cost import StepCost

_MAX_UTILISATION = 0.95
# A target is a P90, to be held in 99 minutes of 100. These margins are in standard deviations: for
# the P90 within a minute, for an unlucky minute on top of that, and for a whole minute's burst.
# They were set with `picker-loadgen bench scaling`.
_Z_P90, _Z_UNLUCKY, _Z_MINUTE = 1.28, 1.3, 3.5
# Shares of requests that may expect to be late, and three times late: 10% and 1%, less the room for
# an unlucky minute.
_LATE_SHARES = ((1, 0.03), (3, 0.002))


class Targets(NamedTuple):
    """P90 seconds to the first token, and for each later one. The defaults are the simulator's."""

    ttft_s: float = 2.0
    tpot_s: float = 0.06


@dataclass(frozen=True, slots=True)
class Load:
    """One model's demand. Work is in pod-seconds a second, and tokens are for each second."""

    work: float
    burst_work: float  # The standard deviation of `work`, over one answer's time.
    minute_burst_work: float  # The same over a minute, which long conversations raise.
    answer_s: float
    prompt_tokens: float
    prefill_tokens: float
    output_tokens: float
    requests: float
    prefills: NDArray[np.float64]  # The uncached tokens of some requests.
    max_running: float  # On one pod, by its cache or its engine's limit. Infinite if unknown.
    # The share of prompt tokens that so many pods would miss, beyond today's misses.
    more_misses: Callable[[int], float]


def utilisation_limit(cost: StepCost, targets: Targets) -> float:
    """Zero or less where even an idle pod is too slow."""
    return min(_MAX_UTILISATION, 1 - cost.step_s / targets.tpot_s)


def size_weighted_mean(sizes: NDArray[np.float64]) -> float:
    """The size of the one that a random token belongs to."""
    return float(sizes @ sizes / max(sizes.sum(), 1))


def fewest_pods(load: Load, cost: StepCost, targets: Targets) -> int:
    # With a pod for each running request, more pods make nothing faster.
    alone = load.work + load.output_tokens * cost.step_s
    alone += max(0.0, load.more_misses(1)) * load.prompt_tokens * cost.token_s
    most = max(1, ceil(alone + _Z_P90 * sqrt(alone)))
    return 1 + bisect_left(range(1, most), True, key=lambda n: _holds(n, load, cost, targets))


def _holds(pods: int, load: Load, cost: StepCost, targets: Targets) -> bool:
    more_tokens = max(load.more_misses(pods) * load.prompt_tokens, -load.prefill_tokens)
    more_work = more_tokens * cost.token_s
    work = max(load.work + more_work, 0.0)
    prefill_work = (load.prefill_tokens + more_tokens) * cost.token_s
    # A new miss is taken to be of a whole prompt.
    prompt_s = cost.token_s * load.prompt_tokens / load.requests if load.requests else 0.0
    added = max(more_work, 0.0)
    variance = load.burst_work**2 + added * prompt_s / load.answer_s
    known_s = cost.token_s * size_weighted_mean(load.prefills)
    stall_s = known_s + (prompt_s - known_s) * added / prefill_work if added else known_s

    z = _Z_P90 + _Z_UNLUCKY * sqrt(min(load.answer_s / 60, 0.5))
    peak = (work + max(z * sqrt(variance), _Z_MINUTE * load.minute_burst_work)) / pods
    limit = utilisation_limit(cost, targets)
    # Prefills are indivisible, so however well they are spread, one pod has part of one more.
    lump = min(stall_s / load.answer_s / 4, limit / 2) * (1 - 1 / pods)
    if peak + lump > limit:
        return False
    token_gap_s = cost.step_s / (1 - peak)
    running = load.output_tokens / pods * token_gap_s
    if running + _Z_P90 * sqrt(running / pods) > load.max_running:
        return False
    # A prompt also waits for the step that is under way.
    alone_s = load.prefills * cost.token_s + 1.5 * token_gap_s
    return _starts_in_time(pods, prefill_work, stall_s, alone_s, targets.ttft_s)


def _starts_in_time(
    pods: int, prefill_work: float, stall_s: float, alone_s: NDArray[np.float64], ttft_s: float
) -> bool:
    """Prefills as one queue before all pods: a prompt waits only while each has one in hand."""
    if prefill_work >= pods:
        return False
    if not len(alone_s) or not stall_s:
        return True
    mean_wait_s = stall_s / 2 / (pods - prefill_work)  # Of those that wait.
    waits = _erlang_c(pods, prefill_work)
    for factor, allowed in _LATE_SHARES:
        spare_s = factor * ttft_s - alone_s
        # A prompt that is late even on an idle pod is no reason for more pods.
        late = waits * np.exp(-spare_s[spare_s > 0] / mean_wait_s).sum() / len(spare_s)
        if late > allowed:
            return False
    return True


def _erlang_c(servers: int, offered: float) -> float:
    """The chance that an arrival finds every server busy."""
    blocked = 1.0
    for count in range(1, servers + 1):
        blocked = offered * blocked / (count + offered * blocked)
        if blocked < 1e-9:
            return 0.0
    return blocked / (1 - offered / servers * (1 - blocked))
