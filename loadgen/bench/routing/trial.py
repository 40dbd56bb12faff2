"""One run of one router: new pods with empty caches, and the same requests as the others get."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf

import msgspec
import numpy as np
import uvloop

from loadgen.bench.routing.affinity import Affinity, check_affinity
from loadgen.bench.routing.headroom import Headroom, watched
from loadgen.client import ClientSettings, Result, delivered, play_workload, summarise
from loadgen.peers import PLAIN_COST, Router, running_router
from loadgen.pod import DEFAULT_MODEL, PodSettings
from loadgen.stack import Pods, own_cpu_s, running_pods, scaled_pod_flags, scratch_folder
from picker.analysis.sim import DEFAULT_TPOT_SLO_S, P99_FACTOR
from picker.analysis.traces import ENGINE_BLOCK_SIZE, Workload

# An overloaded router's queue could take many times the run's length to drain.
_GIVE_UP_TARGETS = 20
_AGENT_PATIENCE_S = 1800.0
_MAX_ERROR_SHARE = 0.01
# A client or pods this late, as a share of the P90 time to first token, show in the comparison.
_LATE_SHARE = 0.25
_MAX_BUSY = 0.85
_CLIENT = ClientSettings(model=DEFAULT_MODEL, api="chat", timeout_s=60)


@dataclass(frozen=True, slots=True)
class Plan:
    """Times are on the workload's clock."""

    traffic: Workload
    profile: str
    cache_tokens: int
    time_scale: float
    seed: int
    block_size: int = ENGINE_BLOCK_SIZE
    tpot_slo_s: float = DEFAULT_TPOT_SLO_S
    admission_wait_s: float = 0.0

    @property
    def give_up_s(self) -> float:
        """Time for a very late first token, and then the longest answer at the target's pace."""
        longest = max(request.output_tokens for request in self.traffic.requests)
        wait_s = _GIVE_UP_TARGETS * self.traffic.ttft_slo_s + self.admission_wait_s
        if self.traffic.closed_loop:
            wait_s += _AGENT_PATIENCE_S
        return wait_s + longest * self.tpot_slo_s

    @property
    def pod_flags(self) -> list[str]:
        # As in the simulator, only the cache's size limits a prompt.
        longest = max(self.cache_tokens, PodSettings().max_model_len)
        return [
            *(f"--profile={self.profile}", f"--cache-tokens={self.cache_tokens}"),
            *(f"--block-size={self.block_size}", f"--max-model-len={longest}"),
            *scaled_pod_flags(self.time_scale),
        ]

    def picker_flags(self, router: Router) -> list[str]:
        """What lets `cost` hold requests, on the faster clock. Our other routers hold none."""
        if router.name != "cost":
            return ["--admission-wait=0"] if router.name == PLAIN_COST else []
        times_s = {
            "ttft-slo": self.traffic.ttft_slo_s,
            "tpot-slo": self.tpot_slo_s,
            "admission-wait": self.admission_wait_s,
        }
        return [f"--{flag}={time_s / self.time_scale:f}" for flag, time_s in times_s.items()]

    @property
    def client(self) -> ClientSettings:
        timeout_s = self.give_up_s / self.time_scale
        return replace(_CLIENT, time_scale=self.time_scale, seed=self.seed, timeout_s=timeout_s)


class Measurement(msgspec.Struct, frozen=True):
    """A request that failed before its first token counts as waiting until the client gives up."""

    rate_rps: float | None  # None in a closed loop
    errors: int
    errors_by_cause: dict[str, int]
    hit_rate: float | None
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    ttft_max_s: float
    tpot_p90_s: float | None
    e2e_p50_s: float | None
    delivered_rps: float | None
    starved_clients: int | None
    strain: float  # the worst ratio of a latency to its limit; infinite past 1% of errors
    holds_target: bool
    busiest_pod_share: float | None
    client_late_p99_s: float | None
    pods_late_p99_s: float | None
    machine_busy: float | None
    cores_used: float  # by the client, the router and the pods, start-up included
    kept_up: bool


def affinity_of(router: Router, pods: int) -> Affinity:
    """On pods and a router of its own, so that nothing learned here helps in a timed run."""
    with _fresh_fleet(router, pods, scaled_pod_flags(1.0), 1.0, []) as (_, url):
        return check_affinity(url, _CLIENT)


def run_once(router: Router, plan: Plan, on_result: Callable[[Result], None]) -> Measurement:
    start_s, start_cpu_s = time.monotonic(), own_cpu_s()
    count, flags = len(plan.traffic.pods), plan.picker_flags(router)
    with _fresh_fleet(router, count, plan.pod_flags, plan.time_scale, flags) as (pods, url):
        playing = play_workload(url, plan.traffic, plan.client, on_result)
        results, headroom = uvloop.run(watched(playing, pods.endpoints[0]))
    cores_used = (own_cpu_s() - start_cpu_s) / (time.monotonic() - start_s)
    return measure(results, plan, cores_used, headroom)


def measure(
    results: list[Result], plan: Plan, cores_used: float, headroom: Headroom | None = None
) -> Measurement:
    traffic, give_up_s = plan.traffic, plan.give_up_s
    summary, got = summarise(results, traffic.scored_from_s), delivered(results, traffic)
    scored = [result for result in results if result.arrival_s >= traffic.scored_from_s]
    waits_s = [give_up_s if result.ttft_s is None else result.ttft_s for result in scored]
    waits_s = waits_s or [give_up_s]  # every client spent the scored time on an earlier turn
    p50_s, p90_s, p99_s = np.percentile(waits_s, (50, 90, 99)).tolist()
    served = Counter(result.simulated_pod for result in scored if result.simulated_pod)
    strain = max(
        p90_s / traffic.ttft_slo_s,
        p99_s / (P99_FACTOR * traffic.ttft_slo_s),
        (summary.tpot_p90_s or 0.0) / plan.tpot_slo_s,
    )
    pods_late_s, busy = headroom or Headroom()
    pods_late_s = pods_late_s and pods_late_s * plan.time_scale
    late_s = max(summary.client_late_p99_s or 0.0, pods_late_s or 0.0)
    return Measurement(
        rate_rps=None if traffic.closed_loop else traffic.rate_rps,
        errors=summary.errors,
        errors_by_cause=summary.errors_by_cause,
        hit_rate=summary.hit_rate,
        ttft_p50_s=p50_s,
        ttft_p90_s=p90_s,
        ttft_p99_s=p99_s,
        ttft_max_s=max(*waits_s, got.ttft_max_s or 0.0),
        tpot_p90_s=summary.tpot_p90_s,
        e2e_p50_s=summary.e2e_p50_s,
        delivered_rps=got.delivered_rps,
        starved_clients=got.starved_clients,
        strain=inf if summary.errors > _MAX_ERROR_SHARE * len(results) else strain,
        holds_target=not summary.errors and strain <= 1,
        busiest_pod_share=max(served.values()) / served.total() if served else None,
        client_late_p99_s=summary.client_late_p99_s,
        pods_late_p99_s=pods_late_s,
        machine_busy=busy,
        cores_used=cores_used,
        kept_up=late_s <= _LATE_SHARE * min(p90_s, traffic.ttft_slo_s) and (busy or 0) <= _MAX_BUSY,
    )


@contextmanager
def _fresh_fleet(
    router: Router, count: int, pod_flags: list[str], time_scale: float, picker_flags: list[str]
) -> Iterator[tuple[Pods, str]]:
    with (
        scratch_folder() as folder,
        running_pods(folder, count, pod_flags) as pods,
        running_router(router, pods, folder, time_scale, picker_flags) as url,
    ):
        yield pods, url
