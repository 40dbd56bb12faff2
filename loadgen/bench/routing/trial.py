"""One router's turn: new pods with empty caches, the same requests, and their simulation."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import uvloop

from loadgen.bench.routing.affinity import Affinity, check_affinity
from loadgen.client import ClientSettings, Result, play, summarise
from loadgen.peers import Router, running_router
from loadgen.pod import DEFAULT_MODEL
from loadgen.stack import own_cpu_s, running_pods, scaled_pod_flags, scratch_folder
from picker.analysis.calculators import PROFILES
from picker.analysis.sim import DEFAULT_TPOT_SLO_S, P99_FACTOR, POLICY_NAMES, Setup, simulate
from picker.analysis.traces import Workload

# An overloaded router's queue could take many times the run's length to drain.
_GIVE_UP_TARGETS = 20
_CLIENT = ClientSettings(model=DEFAULT_MODEL, api="chat", timeout_s=60)


@dataclass(frozen=True, slots=True)
class Plan:
    traffic: Workload
    profile: str
    cache_tokens: int
    time_scale: float
    seed: int

    @property
    def give_up_s(self) -> float:
        """Time for a very late first token, and then the longest answer at the target's pace."""
        longest = max(request.output_tokens for request in self.traffic.requests)
        return _GIVE_UP_TARGETS * self.traffic.ttft_slo_s + longest * DEFAULT_TPOT_SLO_S

    @property
    def pod_flags(self) -> list[str]:
        sizes = [f"--profile={self.profile}", f"--cache-tokens={self.cache_tokens}"]
        return [*sizes, *scaled_pod_flags(self.time_scale)]

    @property
    def client(self) -> ClientSettings:
        timeout_s = self.give_up_s / self.time_scale
        return replace(_CLIENT, time_scale=self.time_scale, seed=self.seed, timeout_s=timeout_s)


class Prediction(msgspec.Struct, frozen=True):
    hit_rate: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    tpot_p90_s: float | None


class Measurement(msgspec.Struct, frozen=True):
    """A request that failed before its first token counts as waiting until the client gives up."""

    errors: int
    errors_by_cause: dict[str, int]
    hit_rate: float | None
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    tpot_p90_s: float | None
    e2e_p50_s: float | None
    holds_target: bool
    busiest_pod_share: float | None
    client_late_p99_s: float | None
    cores_used: float  # by the client, the router and the pods, start-up included


class Trial(msgspec.Struct, frozen=True):
    program: str | None
    affinity: Affinity
    measured: Measurement | None  # None for a peer whose affinity does not work
    predicted: Prediction | None


def run_trial(router: Router, plan: Plan, on_result: Callable[[Result], None]) -> Trial:
    pods, program = len(plan.traffic.pods), str(router.program) if router.program else None
    # On pods and a router of its own, so that nothing learned here helps in the timed run.
    with _fresh_fleet(router, pods, [], time_scale=1.0) as url:
        affinity = check_affinity(url, _CLIENT)
    if program and not affinity.works:
        return Trial(program, affinity, None, None)

    flags = [f"--profile={plan.profile}", f"--cache-tokens={plan.cache_tokens}"]
    start_s, start_cpu_s = time.monotonic(), own_cpu_s()
    with _fresh_fleet(router, pods, flags, plan.time_scale) as url:
        results = uvloop.run(play(url, plan.traffic.requests, plan.client, on_result))
    cores_used = (own_cpu_s() - start_cpu_s) / (time.monotonic() - start_s)
    return Trial(program, affinity, measure(results, plan, cores_used), _predict(router, plan))


def measure(results: list[Result], plan: Plan, cores_used: float) -> Measurement:
    traffic, give_up_s = plan.traffic, plan.give_up_s
    summary = summarise(results, traffic.scored_from_s)
    scored = [result for result in results if result.arrival_s >= traffic.scored_from_s]
    waits_s = [give_up_s if result.ttft_s is None else result.ttft_s for result in scored]
    p50_s, p90_s, p99_s = np.percentile(waits_s, (50, 90, 99)).tolist()
    served = Counter(result.simulated_pod for result in scored if result.simulated_pod)
    return Measurement(
        errors=summary.errors,
        errors_by_cause=summary.errors_by_cause,
        hit_rate=summary.hit_rate,
        ttft_p50_s=p50_s,
        ttft_p90_s=p90_s,
        ttft_p99_s=p99_s,
        tpot_p90_s=summary.tpot_p90_s,
        e2e_p50_s=summary.e2e_p50_s,
        holds_target=(
            not summary.errors
            and p90_s <= traffic.ttft_slo_s
            and p99_s <= P99_FACTOR * traffic.ttft_slo_s
            and (summary.tpot_p90_s or 0.0) <= DEFAULT_TPOT_SLO_S
        ),
        busiest_pod_share=max(served.values()) / served.total() if served else None,
        client_late_p99_s=summary.client_late_p99_s,
        cores_used=cores_used,
    )


def _predict(router: Router, plan: Plan) -> Prediction | None:
    if router.name not in POLICY_NAMES:
        return None
    profile = replace(PROFILES[plan.profile], cache_tokens=plan.cache_tokens)
    summary = simulate(plan.traffic, Setup(router.name, profile, plan.seed)).summary
    return Prediction(summary.hit_rate, summary.ttft_p50_s, summary.ttft_p90_s, summary.tpot_p90_s)


@contextmanager
def _fresh_fleet(router: Router, count: int, flags: list[str], time_scale: float) -> Iterator[str]:
    flags = [*flags, *scaled_pod_flags(time_scale)]
    with (
        scratch_folder() as folder,
        running_pods(folder, count, flags) as pods,
        running_router(router, pods, folder, time_scale) as url,
    ):
        yield url
