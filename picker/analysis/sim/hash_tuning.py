"""`prefix-hash` has two settings that its users tune, so a fair comparison tunes them too."""

from dataclasses import replace
from math import ceil
from statistics import fmean
from typing import NamedTuple

from picker.analysis.sim.results import Target
from picker.analysis.sim.search import AtRate, Goodput, highest_rate, strain
from picker.analysis.sim.setup import Setup
from picker.analysis.traces import Workload

# Each reaches just past a system prompt of a common length: 512, 2,048 and 4,096 tokens.
_HASHED_TOKENS = (1024, 2560, 4608)
# Shares of the requests in flight on an evenly loaded pod that just holds the target.
_LIMIT_SHARES = (1.1, 0.0, 0.8, 0.95, 1.3, 1.7, 3.0, 100.0)
# Times the rate reached so far. Some limits show their worth only well past it.
_PROBE_FACTORS = (1.3, 1.0)


class HashTuning(NamedTuple):
    hashed_tokens: int
    limit_share: float

    def applied(self, setup: Setup, workload: Workload, rate_rps: float, target: Target) -> Setup:
        stay_s = target.tpot_s * fmean([request.output_tokens for request in workload.requests])
        limit = ceil(self.limit_share * rate_rps * stay_s / len(workload.pods))
        return replace(setup, hashed_tokens=self.hashed_tokens, overload_threshold=max(1, limit))


class HashSearch:
    def __init__(self, at_rate: AtRate, setup: Setup, target: Target) -> None:
        self._at_rate = at_rate
        self._setup = setup
        self._target = target
        self._strains: dict[tuple[HashTuning, float], float] = {}

    def goodput(self, tuning: HashTuning, start_rps: float) -> Goodput:
        return highest_rate(lambda rate_rps: self._strain(tuning, rate_rps), start_rps)

    def tune(self, start_rps: float) -> tuple[HashTuning, Goodput]:
        """One setting at a time."""
        best = HashTuning(_HASHED_TOKENS[0], _LIMIT_SHARES[0])
        found = self.goodput(best, start_rps)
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
        rival_found = self.goodput(rival, probe_rps) if rival != best else found
        return (rival, rival_found) if rival_found.rate_rps > found.rate_rps else (best, found)

    def _strain(self, tuning: HashTuning, rate_rps: float) -> float:
        if (tuning, rate_rps) not in self._strains:
            workload = self._at_rate(rate_rps)
            setup = tuning.applied(self._setup, workload, rate_rps, self._target)
            self._strains[tuning, rate_rps] = strain(workload, setup, self._target)
        return self._strains[tuning, rate_rps]
