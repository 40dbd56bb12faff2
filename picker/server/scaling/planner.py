"""One model's recent load, and the pods that it calls for."""

from collections import deque
from collections.abc import Collection, Sequence
from math import ceil, inf, sqrt
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from picker.core import PodMetrics
from picker.server.scaling.activity import TICK_S, Activity, PodActivity
from picker.server.scaling.reuse import ReuseDistances
from picker.server.scaling.sizing import (
    Load,
    Targets,
    fewest_pods,
    size_weighted_mean,
    utilisation_limit,
)
from picker.server.scaling.step_cost import StepCost, StepCostFit

_Array: TypeAlias = NDArray[np.float64]


def _ticks(seconds: float) -> int:
    return max(1, round(seconds / TICK_S))


_HISTORY = _ticks(7200)  # Shows how bursty the traffic is.
_PRESENT = _ticks(300)  # Gives the load, unless that has plainly changed since.
_RECENT = _ticks(30)  # Shows an overload.
_LEAST = _ticks(15)
_MINUTE = _ticks(60)
_APART = _ticks(120)  # Further than most bursts last.
_SAMPLED_REQUESTS = 512
_MIN_ANSWER_S = 2.0
_CATCH_UP_S = 120.0  # In which a backlog should be worked off.
_MAX_UNSERVED = 3.0  # Times the served load. Beyond that, the next pods will show.
# The rest of the pods' caches goes on prefixes that several hold, and on uneven filling.
_USABLE_CACHE = 0.85
_MAX_UNSETTLED_GROWTH = 4  # The smaller batches that follow will settle what a step costs.
_NEARLY_IDLE = 0.25
_LATE_SHARE = 0.1  # The targets are P90s.
_MIN_LATE = 3  # Fewer can be chance, in one replica's part of the traffic.
_LEAST_GROWTH = 0.1  # An HPA ignores any rise up to this.


class _Tick(NamedTuple):
    """The fields that follow a pool's `Activity` in a row of the history."""

    pods: float
    served: float  # This and the rest are of this replica's own requests.
    shed: float
    held_s: float  # The time that the served ones spent in our queue.
    queued: float  # Those that are in it now.


_ACTIVITY = len(Activity._fields)
_BUSY, _STEPS, _RUNNING, _WAITING = map(
    Activity._fields.index, ("busy", "steps", "running", "waiting")
)
_PODS, _QUEUED = (_ACTIVITY + _Tick._fields.index(name) for name in ("pods", "queued"))


class Planner:
    """Told of scrapes and requests, and ticked every `TICK_S`. A data-parallel rank is a pod here.

    Amounts come from the pods. Requests give only shapes and shares, which a part of the traffic
    shows as well as all of it.
    """

    def __init__(self) -> None:
        self._pods: dict[str, PodActivity] = {}
        self._fit = StepCostFit()
        self._reuse = ReuseDistances()
        self._history: _Array = np.zeros((0, _ACTIVITY + len(_Tick._fields)))
        self._prefills: deque[int] = deque(maxlen=_SAMPLED_REQUESTS)
        self._served = self._shed = 0
        self._held_s = 0.0
        self._ticks = 0
        self._holds: deque[tuple[int, float]] = deque(maxlen=_SAMPLED_REQUESTS)  # Tick and length.
        self._cache_tokens = 0.0  # Of a mean pod.
        self._answer_tokens = 0  # The pods' mean, for a response that showed no usage.
        self._sequence_limit = inf
        self._missed_ticks = 0

    def scraped(self, pod: str, metrics: PodMetrics, now_s: float) -> None:
        if pod not in self._pods:
            self._pods[pod] = PodActivity()
        self._pods[pod].scraped(metrics, now_s)

    def served(
        self,
        keys: Sequence[int],
        prompt_tokens: int,
        cached_tokens: int,
        output_tokens: int | None,
        held_s: float = 0.0,
    ) -> None:
        """A request that has ended, with a key for each `KEY_TOKENS` and its time in our queue."""
        self._served += 1
        self._held_s += held_s
        self._holds.append((self._ticks, held_s))
        self._prefills.append(max(1, prompt_tokens - cached_tokens))
        self._reuse.add(
            keys, prompt_tokens, self._answer_tokens if output_tokens is None else output_tokens
        )

    def shed(self) -> None:
        """A request that was turned away for lack of room, or whose client gave up waiting."""
        self._shed += 1

    def tick(self, members: Collection[str], queued: int = 0) -> None:
        """`queued` is the number of requests that our queue holds for these pods."""
        self._ticks += 1
        self._pods = {name: self._pods[name] for name in members if name in self._pods}
        pods = self._pods.values()
        heard = [activity for pod in pods if (activity := pod.take())]
        if not heard or 2 * len(heard) < len(pods):
            self._missed_ticks += 1
            if self._missed_ticks >= _RECENT:
                self._history = self._history[:0]
            return
        self._missed_ticks = 0
        self._fit.add(heard)
        sizes = [pod.cache_tokens for pod in pods if pod.cache_tokens]
        self._cache_tokens = sum(sizes) / len(sizes) if sizes else 0.0
        self._reuse.tick(TICK_S, self._cache_tokens * len(members))
        if limits := [pod.sequence_limit for pod in pods if pod.sequence_limit]:
            self._sequence_limit = max(limits)
        if max(each.running for each in heard) > 1.01 * self._sequence_limit:
            self._sequence_limit = inf
        # A pod that did not answer is taken to be as busy as the others.
        pool = np.sum(heard, axis=0) * len(pods) / len(heard)
        own = _Tick(len(members), self._served, self._shed, self._held_s, queued)
        self._history = np.vstack((self._history[1 - _HISTORY :], np.concatenate((pool, own))))
        self._served, self._shed, self._held_s = 0, 0, 0.0
        usual, _ = _mean(self._history[-_PRESENT:])
        self._answer_tokens = round(usual.output_tokens / usual.requests) if usual.requests else 0

    def desired_pods(self, targets: Targets) -> int | None:
        """None while the load or the pods' speed is unknown, or if no number of pods would do."""
        history = self._history
        if len(history) < _LEAST:
            return None
        cost = self._fit.cost()
        if cost is None:
            # Whatever a step costs, one pod has time for all that these did.
            is_light = history[-_MINUTE:, _BUSY].mean() < _NEARLY_IDLE
            return 1 if len(history) >= _MINUTE and is_light else None
        recent = history[-_RECENT:]
        # New pods have not yet had their chance, so they are not what is found wanting.
        pods = int(recent[:, _PODS].min())
        if utilisation_limit(cost, targets) <= 0:
            # Unless that is settled, the cause may be the size of the batches.
            return None if cost.is_settled else ceil(1.25 * pods)
        needed = fewest_pods(self._load(cost, targets), cost, targets)
        if not cost.is_settled:
            needed = min(needed, _MAX_UNSETTLED_GROWTH * pods)
        late_share = self._late_share(targets)
        if late_share or _is_overloaded(recent, cost, targets):
            return max(needed, pods + 1 + int(pods * max(late_share, _LEAST_GROWTH)))
        return needed

    def _late_share(self, targets: Targets) -> float:
        """The share of requests that our own queue makes late, or 0 while the target allows them.

        The pods look calm meanwhile: a client that waits for one answer sends no more.
        """
        holds_s = [held_s for tick, held_s in self._holds if tick >= self._ticks - _RECENT]
        _, own = _mean(self._history[-_RECENT:])
        # Holds that have not ended. By Little's law, a queue of this length is too long a wait.
        standing = float(self._history[-_LEAST:, _QUEUED].min())
        if standing <= targets.ttft_s * own.served / TICK_S:
            standing = 0.0
        shares = (
            (sum(held_s > targets.ttft_s for held_s in holds_s), len(holds_s)),
            (standing, standing + own.served * _RECENT),
        )
        ended, waiting = (late / of if late >= _MIN_LATE else 0.0 for late, of in shares)
        return max(ended if ended > _LATE_SHARE else 0.0, waiting)

    def _load(self, cost: StepCost, targets: Targets) -> Load:
        history = self._history
        works = history[:, _BUSY] - cost.step_s * history[:, _STEPS]
        usual, _ = _mean(history[-_PRESENT:])
        answer_tokens = usual.output_tokens / usual.requests if usual.requests else 0.0
        answer_s = max(_MIN_ANSWER_S, answer_tokens * targets.tpot_s)
        present = _ticks_since_change(works[-_PRESENT:], _burstiness(works, _RECENT))
        pool, own = _mean(history[-present:])
        work = max(float(works[-present:].mean()), 0.0)

        prefills = np.array(self._prefills, float)
        if not len(prefills) and pool.requests:
            prefills = np.array([pool.prefill_tokens / pool.requests])
        # Independent arrivals give this much. Traffic that comes in bursts shows more.
        random = pool.prefill_tokens * cost.token_s**2 * size_weighted_mean(prefills) / answer_s
        span = _ticks(min(answer_s, 60))
        seen = _burstiness(works, span) ** 2 * work * max(1, span * TICK_S / answer_s)
        demand = 1 + _unserved(history[-_RECENT:])

        room = self._cache_tokens * pool.running / pool.kv_tokens if pool.kv_tokens else inf
        usable_tokens = _USABLE_CACHE * self._cache_tokens
        hits = self._reuse.hit_share(own.pods * usable_tokens)
        return Load(
            work=demand * work,
            burst_work=sqrt(demand * max(random, seen)),
            minute_burst_work=_burstiness(works, _MINUTE) * sqrt(demand * work),
            answer_s=answer_s,
            prompt_tokens=demand * pool.prompt_tokens,
            prefill_tokens=demand * pool.prefill_tokens,
            output_tokens=demand * pool.output_tokens,
            requests=demand * pool.requests,
            prefills=prefills,
            max_running=min(room, self._sequence_limit),
            more_misses=lambda pods: hits - self._reuse.hit_share(pods * usable_tokens),
        )


def _mean(rows: _Array) -> tuple[Activity, _Tick]:
    values = rows.mean(axis=0).tolist()
    return Activity(*values[:_ACTIVITY]), _Tick(*values[_ACTIVITY:])


def _burstiness(works: _Array, span: int) -> float:
    """The standard deviation of the work over `span` ticks, at a mean work of 1.

    It compares nearby moments, and takes a quantile, so that a trend or a step is no burst.
    Zero while the history is too short.
    """
    if len(works) < 2 * _APART + span:
        return 0.0
    means = np.convolve(works, np.ones(span) / span, "valid")
    before, after = means[:-_APART], means[_APART:]
    gaps = np.abs(after - before) / np.sqrt(np.maximum(before + after, 0.1))
    place = int(0.8 * len(gaps))
    return float(np.partition(gaps, place)[place] / 1.28)  # As for a normal distribution.


def _ticks_since_change(works: _Array, burstiness: float) -> int:
    """How many of the last ticks show the present load: all, unless it has moved beyond chance."""
    count = len(works)
    if count < 2 * _LEAST:
        return count
    lengths = np.arange(_LEAST, count - _LEAST + 1)
    sums = np.cumsum(works[::-1])[lengths - 1]
    after, before = sums / lengths, (works.sum() - sums) / (count - lengths)
    level = max(float(works.mean()), 0.0)
    noise = max(burstiness * sqrt(level * _RECENT), float(np.median(np.abs(np.diff(works)))), 1e-9)
    scores = np.abs(after - before) / (noise * np.sqrt(1 / lengths + 1 / (count - lengths)))
    best = int(scores.argmax())
    has_changed = scores[best] > 4.5 and abs(after[best] - before[best]) > 0.2 * level
    return int(lengths[best]) if has_changed else count


def _unserved(recent: _Array) -> float:
    """Demand that the pods' counters do not show yet, as a share of what they do show.

    It is a queue that grows or stands, at the pods or in the picker, and requests turned away.
    """
    pool, own = _mean(recent)
    waiting = recent[:, _WAITING]
    standing = float(waiting[-_LEAST:].min())
    if standing < own.pods:  # Some always wait for the step that is under way.
        queued = 0.0
    else:
        span_s = TICK_S * (len(recent) - 1)
        growth, more_running = np.maximum(recent[-1] - recent[0], 0)[[_WAITING, _RUNNING]] / span_s
        started = pool.requests + more_running  # Pods count a request only once it has ended.
        queued = float((growth + standing / _CATCH_UP_S) / max(started, 1e-3))
    # A replica that has served nothing lately is taken to have served one request.
    ours = (own.shed + own.held_s / _CATCH_UP_S) / max(own.served, 1 / len(recent))
    return min(queued + ours, _MAX_UNSERVED)


def _is_overloaded(recent: _Array, cost: StepCost, targets: Targets) -> bool:
    """Whether the mean request is missing a target now, for a reason that more pods would ease."""
    pool, own = _mean(recent)
    if pool.running + pool.waiting < 2 * pool.busy:
        return False
    is_slow = pool.output_tokens > 0 and pool.running > targets.tpot_s * (
        pool.output_tokens + pool.prefill_tokens * cost.token_s / targets.tpot_s
    )
    return is_slow or pool.waiting > max(targets.ttft_s * pool.requests, own.pods)
