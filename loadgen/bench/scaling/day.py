"""A day's traffic, an autoscaler that follows the signal through it, and hindsight."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, pi
from random import Random
from statistics import fmean

import numpy as np
from msgspec import Struct

from loadgen.bench.scaling.pool import Pool
from picker.analysis.sim import Served, Setup, Target, summarise
from picker.analysis.traces import Request, block_keys, generate
from picker.server.scaling import KEY_TOKENS, TICK_S, Planner, Targets

SWING = 3  # The peak's rate over the trough's.
PICKERS = 2  # Each sees a random share of the requests.
POD_START_S = 180
# As in deploy/autoscaling/scaledobject.yaml.
POLL_S = 15
SCALE_DOWN_WINDOW_S = 300
SCALE_DOWN_PERIOD_S = 120
SCALE_DOWN_SHARE = 0.1
_TOLERANCE = 0.1  # An HPA ignores a smaller difference, unless the cluster says otherwise.

WINDOW_MINUTES = 10  # Hindsight chooses a size for each.
_LEAD_MINUTES = 20  # Served before the day begins, and not scored.
_HINDSIGHT_WARM_UP_MINUTES = 3
_MAX_PODS = 256


@dataclass(frozen=True, slots=True)
class Day:
    """Traffic whose rate goes from a trough to a peak and back, as a cosine."""

    requests: list[Request]
    minutes: range  # Those that are scored.
    setup: Setup
    target: Target

    def between(self, start_s: float, end_s: float) -> list[Request]:
        first, last = (
            bisect_left(self.requests, at_s, key=lambda each: each.arrival_s)
            for at_s in (start_s, end_s)
        )
        return self.requests[first:last]

    def holds(self, served: list[Served]) -> bool:
        return not served or self.target.strain(summarise(served, self.setup.profile)) <= 1


class Outcome(Struct):
    requests: int
    minutes: int
    missed_minutes: list[int]
    held_share: float
    fewest_pods: int
    most_pods: int
    pods_started: int
    replica_hours: float
    # The rest is over the windows in which hindsight was worked out.
    windows: int
    window_replica_hours: float
    hindsight_replica_hours: float
    excess: float


def make_day(workload: str, peak_rps: float, hours: float, setup: Setup) -> Day:
    """The named workload at a steady rate, on a clock that runs faster towards the peak.

    Only a conversation's start follows that clock: a peak has more of them, and not quicker ones.
    """
    day_s, lead_s = 60 * round(60 * hours), 60 * _LEAD_MINUTES
    times_s = np.arange(lead_s + day_s + 120.0)
    rates = (SWING + 1) / 2 - (SWING - 1) / 2 * np.cos(2 * pi * (times_s - lead_s) / day_s)
    steady_s = np.cumsum(rates) / ((SWING + 1) / 2)
    rate_rps = peak_rps * (SWING + 1) / 2 / SWING
    steady = generate(
        workload, rate_rps=rate_rps, duration_s=steady_s[-1], seed=setup.seed, ramps=False
    )
    arrivals_s = np.interp([each.arrival_s for each in steady.requests], steady_s, times_s).tolist()
    requests, shifts_s = [], dict[object, float]()
    for request, at_s in zip(steady.requests, arrivals_s, strict=True):
        if request.conversation is not None:
            shift_s = shifts_s.setdefault(request.conversation, at_s - request.arrival_s)
            at_s = request.arrival_s + shift_s
        requests.append(request._replace(arrival_s=at_s))
    requests.sort(key=lambda each: each.arrival_s)
    minutes = range(_LEAD_MINUTES, _LEAD_MINUTES + day_s // 60)
    return Day(requests, minutes, setup, Target(steady.ttft_slo_s))


class Autoscaler:
    """Kubernetes' rule: up at once, and down in small steps to the most that a window asked for."""

    def __init__(self, pool: Pool) -> None:
        self.starting: list[float] = []  # When each will be ready.
        self.started = 0
        self._pool = pool
        self._asked: deque[int] = deque(maxlen=SCALE_DOWN_WINDOW_S // POLL_S)
        self._next_drop_s = 0.0

    def poll(self, desired: int | None, now_s: float) -> None:
        pool = self._pool
        while self.starting and self.starting[0] <= now_s:
            del self.starting[0]
            pool.add_pod(now_s)
        replicas = len(pool.ready) + len(self.starting)
        if desired is None or abs(desired - replicas) <= _TOLERANCE * replicas:
            desired = replicas
        self._asked.append(min(desired, _MAX_PODS))
        if (more := self._asked[-1] - replicas) > 0:
            self.starting += [now_s + POD_START_S] * more
            self.started += more
        elif (spare := replicas - max(self._asked)) > 0 and now_s >= self._next_drop_s:
            self._next_drop_s = now_s + SCALE_DOWN_PERIOD_S
            for _ in range(min(spare, ceil(SCALE_DOWN_SHARE * replicas))):
                if self.starting:
                    self.starting.pop()
                else:
                    pool.remove_newest_pod(now_s)


def seconds(pool: Pool, requests: list[Request]) -> Iterator[int]:
    """Sends the requests, and stops at each whole second until the last has been answered."""
    waiting = deque(requests)
    now_s = int(requests[0].arrival_s)
    while waiting or not pool.has_answered_all_before(now_s + 1):
        now_s += 1
        while waiting and waiting[0].arrival_s < now_s:
            pool.advance(waiting[0].arrival_s)
            pool.send(waiting.popleft())
        pool.advance(now_s)
        yield now_s


def follow(day: Day, first_pods: int) -> tuple[list[float], list[int], int]:
    """The pods paid for in each minute, the minutes that missed, and how many pods were started."""
    planners, share = [Planner() for _ in range(PICKERS)], Random(day.setup.seed)
    targets = Targets(day.target.ttft_s, day.target.tpot_s)

    def tell(request: Request, served: Served) -> None:
        keys = block_keys(request, KEY_TOKENS)[: served.prompt_tokens // KEY_TOKENS]
        tokens = served.prompt_tokens, served.cached_tokens, served.output_tokens
        share.choice(planners).served(keys, *tokens)

    pool = Pool(day.setup, tell)
    autoscaler = Autoscaler(pool)
    for _ in range(first_pods):
        pool.add_pod(0)
    paid = [0.0] * day.minutes.stop
    for now_s in seconds(pool, day.requests):
        pages = pool.scrape(now_s)
        for planner in planners:
            for pod, metrics in pages.items():
                planner.scraped(str(pod), metrics, now_s)
            if now_s % TICK_S == 0:
                planner.tick([str(pod) for pod in pages])
        if now_s % POLL_S == 0:
            answers = [each.desired_pods(targets) for each in planners]
            autoscaler.poll(max(filter(None, answers), default=None), now_s)
        if (minute := now_s // 60) < len(paid):
            paid[minute] += (pool.alive + len(autoscaler.starting)) / 60
    missed = [minute for minute in day.minutes if not day.holds(pool.by_minute[minute])]
    return paid, missed, autoscaler.started


def hindsight(day: Day, minutes: range, guess: int) -> int:
    """The fewest pods that hold every one of these minutes, if they are there already, and warm."""
    pods = max(1, guess)
    if _holds_throughout(day, minutes, pods):
        while pods > 1 and _holds_throughout(day, minutes, pods - 1):
            pods -= 1
        return pods
    # Some minutes miss on any fleet. They must not make hindsight look expensive.
    larger = (n for n in range(pods + 1, 2 * pods + 2) if _holds_throughout(day, minutes, n))
    return next(larger, pods)


def _holds_throughout(day: Day, minutes: range, pods: int) -> bool:
    pool = Pool(day.setup, lambda *_: None)
    start_s = 60 * max(0, minutes.start - _HINDSIGHT_WARM_UP_MINUTES)
    # Earlier requests fill the caches first, at half their pace, so that no backlog is left.
    earlier = day.between(start_s - 180, start_s)
    requests = [each._replace(arrival_s=2 * each.arrival_s - start_s) for each in earlier]
    for _ in range(pods):
        pool.add_pod(0)
    unjudged = deque(minutes)
    for now_s in seconds(pool, requests + day.between(start_s, 60 * minutes.stop + 30)):
        pool.scrape(now_s)
        end_s = 60 * (unjudged[0] + 1)
        if now_s >= end_s and pool.has_answered_all_before(end_s):
            if not day.holds(pool.by_minute[unjudged.popleft()]):
                return False
            if not unjudged:
                break
    return all(day.holds(pool.by_minute[minute]) for minute in unjudged)


def measure(day: Day, first_pods: int, every: int) -> Outcome:
    """Hindsight is worked out for one window in `every`."""
    paid, missed, started = follow(day, first_pods)
    first = day.minutes.start + (every - 1) // 2 * WINDOW_MINUTES
    starts = range(first, day.minutes.stop - WINDOW_MINUTES + 1, every * WINDOW_MINUTES)
    followed = [fmean(paid[start : start + WINDOW_MINUTES]) for start in starts]
    needed = [
        hindsight(day, range(start, start + WINDOW_MINUTES), round(pods) - 1)
        for start, pods in zip(starts, followed, strict=True)
    ]
    scored = paid[day.minutes.start :]
    return Outcome(
        requests=len(day.between(60 * day.minutes.start, 60 * day.minutes.stop)),
        minutes=len(day.minutes),
        missed_minutes=[minute - day.minutes.start for minute in missed],
        held_share=1 - len(missed) / len(day.minutes),
        fewest_pods=round(min(scored)),
        most_pods=round(max(scored)),
        pods_started=started,
        replica_hours=sum(scored) / 60,
        windows=len(starts),
        window_replica_hours=sum(followed) * WINDOW_MINUTES / 60,
        hindsight_replica_hours=sum(needed) * WINDOW_MINUTES / 60,
        excess=sum(followed) / sum(needed) - 1,
    )
