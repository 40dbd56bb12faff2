"""Searches over many runs: the highest rate (goodput), and the fewest pods, that hold a target."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil, inf
from statistics import fmean
from typing import NamedTuple, TypeAlias

from picker.analysis.sim.results import Served, Summary, Target, summarise
from picker.analysis.sim.setup import Setup
from picker.analysis.sim.simulation import simulate
from picker.analysis.traces import RateOutOfRangeError, Workload, block_keys

AtRate: TypeAlias = Callable[[float], Workload]

MAX_PODS = 1024
_TOLERANCE = 1.015
_MAX_TRIALS = 30
_MAX_STEP = 2.0
_REACH = 1000  # times the first rate tried, either way
# Near its limit, latency grows about as this power of the rate.
_ELASTICITY = 2.5
_EVENNESS = 0.85  # the share of its capacity that a well-routed fleet can use
_MIN_WORK_S = 0.005
# A fleet that starts idle takes several requests' lifetimes to fill, and holds any rate till then.
_MIN_LIFETIMES = 10
_MIN_REQUESTS = 100

# The settings of `prefix-hash` that are tried.
# Each reaches just past a system prompt of a common length: 512, 2,048 and 4,096 tokens.
_HASHED_TOKENS = (1024, 2560, 4608)
# Shares of the requests in flight on an evenly loaded pod that just holds the target.
_LIMIT_SHARES = (1.1, 0.0, 0.8, 0.95, 1.3, 1.7, 3.0, 100.0)
# Times the rate reached so far. Some limits show their worth only well past it.
_PROBE_FACTORS = (1.3, 1.0)


class Goodput(NamedTuple):
    rate_rps: float  # the highest that was tried and held; zero if none did
    bounded: bool  # False if no rate within reach broke the target, as on a very short trace


def strain(workload: Workload, setup: Setup, target: Target) -> float:
    """The worst ratio of a latency to its limit. Rough when far above 1."""
    run = simulate(workload, setup, give_up_on=target)
    found = target.strain(run.summary)
    return max(found, _TOLERANCE) if run.abandoned else found


def likely_goodput_rps(workload: Workload, setup: Setup, target: Target, seen: Summary) -> float:
    """Where to start a search, from the work that a request took in a run at any rate."""
    work_s = (seen.prefill_work_s + seen.decode_work_s) / seen.requests if seen.requests else 0.0
    busy_share = _EVENNESS * max(0.1, 1 - setup.profile.step_s / target.tpot_s)
    speed = sum(1 / pod.slowdown for pod in workload.pods)
    return busy_share * speed / max(work_s, _MIN_WORK_S)


def highest_rate(strain_at: Callable[[float], float], start_rps: float) -> Goodput:
    """Finds where strain reaches 1, to within 1.5%. A good start saves trials."""
    held_rps, held_strain = 0.0, 0.0
    broke_rps, broke_strain = inf, inf
    rate_rps, least_step = start_rps, _TOLERANCE
    for _ in range(_MAX_TRIALS):
        try:
            found = strain_at(rate_rps)
        except RateOutOfRangeError:
            break
        if found <= 1:
            held_rps, held_strain = rate_rps, found
        else:
            broke_rps, broke_strain = rate_rps, found
        if broke_rps <= held_rps * _TOLERANCE * (1 + 1e-9):
            break
        if held_rps and broke_rps < inf:
            # The inverse of time per token falls in a straight line as the rate grows.
            share = (1 / held_strain - 1) / (1 / held_strain - 1 / broke_strain)
            gap_rps = broke_rps - held_rps
            if share * gap_rps < held_rps * (_TOLERANCE - 1) / 3 and broke_strain < _MAX_STEP:
                break
            rate_rps = held_rps + min(max(0.9 * share, 0.2), 0.8) * gap_rps
            continue
        step = min(max(max(found, 1 / found) ** (1 / _ELASTICITY), least_step), _MAX_STEP)
        least_step = min(least_step**2, _MAX_STEP)  # so that a flat stretch is soon crossed
        rate_rps = rate_rps * step if held_rps else rate_rps / step
        if not 1 / _REACH < rate_rps / start_rps < _REACH:
            break
    return Goodput(held_rps, broke_rps < inf)


def fewest_pods(workload: Workload, setup: Setup, target: Target) -> int | None:
    """The smallest fleet that holds the target. None if more pods do not help."""

    def strain_on(pods: int) -> float:
        return strain(workload.on_pods(pods), setup, target)

    too_few, enough = setup.prefill_pods, len(workload.pods)
    most = min(MAX_PODS, len(workload.requests))
    while strain_on(enough) > 1:
        if enough >= most or (
            enough == len(workload.pods) and _out_of_reach(workload, setup, target)
        ):
            return None
        too_few, enough = enough, min(2 * enough, most)
    while enough - too_few > 1:
        pods = (enough + too_few) // 2
        if strain_on(pods) <= 1:
            enough = pods
        else:
            too_few = pods
    return enough


def _out_of_reach(workload: Workload, setup: Setup, target: Target) -> bool:
    """Whether the target breaks even with an idle pod and every possible hit for each request."""
    profile, size = setup.profile, workload.block_size
    seen: set[int] = set()
    best = []
    for number, request in enumerate(workload.requests):
        keys, tokens = block_keys(request, size), request.prompt_tokens
        cached = size * len(seen.intersection(keys[: (tokens - 1) // size]))
        seen.update(keys)
        output = request.output_tokens
        if request.arrival_s >= workload.scored_from_s and tokens + output <= profile.cache_tokens:
            ttft_s = profile.overhead_s + profile.step_s + profile.prefill_work_s(tokens, cached)
            decode_s = (output - 1) * profile.step_s + profile.decode_work_s(tokens, output)
            best.append(Served(number, 0, 0, tokens, cached, output, ttft_s, ttft_s + decode_s))
    return target.strain(summarise(best, profile, workload.scored_requests - len(best))) > 1


class HashTuning(NamedTuple):
    """The two settings that users of `prefix-hash` tune, so that a fair comparison must too."""

    hashed_tokens: int
    limit_share: float

    def applied(self, setup: Setup, workload: Workload, rate_rps: float, target: Target) -> Setup:
        stay_s = target.tpot_s * fmean([request.output_tokens for request in workload.requests])
        limit = ceil(self.limit_share * rate_rps * stay_s / len(workload.pods))
        return replace(setup, hashed_tokens=self.hashed_tokens, overload_threshold=max(1, limit))


class GoodputSearch:
    """Finds one policy's goodput, and remembers the runs that it has made."""

    def __init__(self, at_rate: AtRate, setup: Setup, target: Target) -> None:
        self._at_rate = at_rate
        self._setup = setup
        self._target = target
        self._strains: dict[tuple[HashTuning | None, float], float] = {}

    def goodput(self, start_rps: float, tuning: HashTuning | None = None) -> Goodput:
        return highest_rate(lambda rate_rps: self._strain(tuning, rate_rps), start_rps)

    def tune_hash(self, start_rps: float) -> tuple[HashTuning, Goodput]:
        """The best tuning of `prefix-hash` and its goodput, found one setting at a time."""
        best = HashTuning(_HASHED_TOKENS[0], _LIMIT_SHARES[0])
        found = self.goodput(start_rps, best)
        lengths = [best._replace(hashed_tokens=tokens) for tokens in _HASHED_TOKENS]
        best, found = self._improve(best, found, lengths, found.rate_rps)
        limits = [best._replace(limit_share=share) for share in _LIMIT_SHARES]
        for factor in _PROBE_FACTORS:
            best, found = self._improve(best, found, limits, factor * found.rate_rps)
        return best, found

    def _improve(
        self, best: HashTuning, found: Goodput, options: list[HashTuning], probe_rps: float
    ) -> tuple[HashTuning, Goodput]:
        if not found.rate_rps or not found.bounded:
            return best, found
        rival = min(options, key=lambda tuning: self._strain(tuning, probe_rps))
        rival_found = self.goodput(probe_rps, rival) if rival != best else found
        return (rival, rival_found) if rival_found.rate_rps > found.rate_rps else (best, found)

    def _strain(self, tuning: HashTuning | None, rate_rps: float) -> float:
        if (tuning, rate_rps) not in self._strains:
            workload, setup = self._at_rate(rate_rps), self._setup
            if tuning:
                setup = tuning.applied(setup, workload, rate_rps, self._target)
            self._strains[tuning, rate_rps] = strain(workload, setup, self._target)
        return self._strains[tuning, rate_rps]


def goodput_notes(found: Goodput, at_rate: AtRate, setup: Setup) -> list[str]:
    """Warnings on a goodput, from running its rate once more to see whether it could go on."""
    if not found.rate_rps:
        return ["no rate that was tried held the target"]
    if not found.bounded:
        return [
            "the search hit its bound and every rate tried held"
            " the target: the traffic is too short to give a goodput"
        ]
    workload = at_rate(found.rate_rps)
    run = simulate(workload, setup)
    scored, needed_s = run.scored, _MIN_LIFETIMES * (run.summary.e2e_p90_s or 0.0)
    notes = []
    if workload.scored_s < needed_s or len(scored) < _MIN_REQUESTS:
        notes.append(
            f"the goodput may be overstated, as its run is too short: it scores {len(scored):,} "
            f"requests in {workload.scored_s:.1f} s, and needs {_MIN_REQUESTS} and {needed_s:.0f} s"
        )
    if run.ends_with_growing_queue:
        notes.append("the goodput is overstated, as the queue was still growing when its run ended")
    return notes + workload.delivery_notes(found.rate_rps)
