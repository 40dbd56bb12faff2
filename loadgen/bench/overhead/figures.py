"""What one router's meters and answers come to."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from loadgen.bench.overhead.load import Meter
from loadgen.bench.overhead.routers import Running
from loadgen.client import Result
from loadgen.stack import peak_memory_mib


class Cost(msgspec.Struct, frozen=True):
    cpu_ms: float  # Per request: all that the processes used while they had requests.
    net_cpu_ms: float  # Less what they would have used in that time with none.
    idle_cores: float
    memory_mib: float


class Figures(msgspec.Struct, frozen=True):
    router: Cost  # The picker alone, or the whole of a proxy.
    envoy: Cost | None
    requests: int
    errors: dict[str, int]
    hit_rate: float | None
    reads_per_answer: float  # Nears the number of chunks as long as they arrive apart.
    timed_requests: int
    latency_p50_ms: float | None  # To the first chunk of a stream, or else to the whole answer.
    latency_p99_ms: float | None
    token_sources: list[str]  # From our decision log: shows that the picker did its whole job.
    added_p50_ms: float | None = None
    added_p99_ms: float | None = None

    def against(self, direct: "Figures") -> "Figures":
        return msgspec.structs.replace(
            self,
            added_p50_ms=_less(self.latency_p50_ms, direct.latency_p50_ms),
            added_p99_ms=_less(self.latency_p99_ms, direct.latency_p99_ms),
        )


class Use(msgspec.Struct, frozen=True):
    cpu_ms: float  # Per request.
    cores: float


def machine_use(busy: Meter) -> dict[str, Use]:
    """What each part took of the machine, and their `total`."""
    used_s = {
        "router": busy.router_s,
        "envoy": busy.envoy_s,
        "pods": busy.pods_s,
        "client": busy.client_s,
    }
    used_s["total"] = sum(used_s.values())
    requests = len(busy.results) or 1
    return {part: Use(1000 * s / requests, s / busy.wall_s) for part, s in used_s.items()}


def count_errors(results: Iterable[Result]) -> dict[str, int]:
    return Counter(each.error for each in results if each.error)


def hit_rate(results: Sequence[Result]) -> float | None:
    prompt_tokens = sum(each.prompt_tokens or 0 for each in results)
    cached_tokens = sum(each.cached_tokens or 0 for each in results)
    return cached_tokens / prompt_tokens if prompt_tokens else None


def figures(router: Running, busy: Meter, idle: Meter, timed: Sequence[Result]) -> Figures:
    results = busy.results
    answers = len(results) or 1
    sent = {id(each): each for each in (*results, *timed)}  # a stream is in both

    def cost(pids: list[int], busy_s: float, idle_s: float) -> Cost:
        idle_cores = idle_s / idle.wall_s
        net_s = max(0.0, busy_s - idle_cores * busy.wall_s)
        to_ms_each = 1000 / answers
        return Cost(busy_s * to_ms_each, net_s * to_ms_each, idle_cores, peak_memory_mib(pids))

    waits_s = [wait_s for each in timed if (wait_s := each.ttft_s or each.duration_s)]
    p50_ms, p99_ms = 1000 * np.percentile(waits_s, (50, 99)) if waits_s else (None, None)
    return Figures(
        router=cost(router.router_pids, busy.router_s, idle.router_s),
        envoy=cost(router.envoy_pids, busy.envoy_s, idle.envoy_s) if router.envoy_pids else None,
        requests=len(results),
        errors=count_errors(sent.values()),
        hit_rate=hit_rate(results),
        reads_per_answer=sum(each.reads for each in results) / answers,
        timed_requests=len(waits_s),
        latency_p50_ms=p50_ms and float(p50_ms),
        latency_p99_ms=p99_ms and float(p99_ms),
        token_sources=router.token_sources(),
    )


def _less(value: float | None, base: float | None) -> float | None:
    return None if value is None or base is None else value - base
