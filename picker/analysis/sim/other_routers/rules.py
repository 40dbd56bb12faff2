"""The rules of AWS, vllm-router, SGLang, SMG, llm-d and the LMetric paper."""

from math import ceil, sqrt
from random import Random

from xxhash import xxh3_64_intdigest

from picker.analysis.sim.balancer import Arrival
from picker.analysis.sim.other_routers.base import RULED_OUT, OtherRouter, PodView


class PrefixHash(OtherRouter):
    """The pod that the leading tokens hash to, or past a concurrency limit the least loaded."""

    def __init__(self, rng: Random, block_size: int, hashed_tokens: int, limit: int) -> None:
        super().__init__(rng, block_size, 0)
        self._hashed_blocks = max(1, hashed_tokens // block_size)
        self._limit = limit

    def route(self, arrival: Arrival, now_s: float) -> int:
        keys = arrival.keys[: self._hashed_blocks]
        pod = max(self._pods, key=lambda each: _mix(keys[-1], each.number)) if keys else None
        if pod is None or pod.in_flight >= self._limit:
            pod = self._pods[self._lowest([float(pod.in_flight) for pod in self._pods])]
        pod.in_flight += 1
        self._served_by[arrival.number] = pod
        self._queued_tokens[arrival.number] = 0
        return pod.number


def _mix(key: int, pod: int) -> int:
    return xxh3_64_intdigest(pod.to_bytes(4), key)


# These three began as one program, and still share these settings.
_MATCH_SHARE = 0.3
_IMBALANCE_REQUESTS = 64
_IMBALANCE_RATIO = 1.5


class VllmRouter(OtherRouter):
    def _history_tokens(self) -> int:
        return 1 << 22

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        loads = [float(pod.in_flight) for pod in self._pods]
        if self._goes_by_load(arrival, matched, loads):
            return loads
        longest = max(matched)
        pairs = zip(loads, matched, strict=True)
        return [load if tokens == longest else RULED_OUT for load, tokens in pairs]

    def _goes_by_load(self, arrival: Arrival, matched: list[int], loads: list[float]) -> bool:
        low, high = min(loads), max(loads)
        imbalanced = high - low > _IMBALANCE_REQUESTS and high > low * _IMBALANCE_RATIO
        return imbalanced or max(matched) <= _MATCH_SHARE * arrival.prompt_tokens


class Sglang(VllmRouter):
    """A match leads to the pod that was first sent it, whichever others hold it too."""

    def __init__(self, rng: Random, block_size: int, cache_tokens: int) -> None:
        super().__init__(rng, block_size, cache_tokens)
        self._first_pod: dict[int, int] = {}

    def _reserve(self, arrival: Arrival, pod: PodView, matched_tokens: int, now_s: float) -> None:
        super()._reserve(arrival, pod, matched_tokens, now_s)
        for key in reversed(arrival.keys):
            if key in self._first_pod:
                break
            self._first_pod[key] = pod.number

    def _history_tokens(self) -> int:
        return 1 << 24

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        loads = [float(pod.in_flight) for pod in self._pods]
        if self._goes_by_load(arrival, matched, loads):
            return loads
        owner = self._first_pod[arrival.keys[max(matched) // self._block_size - 1]]
        return [0.0 if pod.number == owner else RULED_OUT for pod in self._pods]

    def _lowest(self, costs: list[float]) -> int:
        return costs.index(min(costs))


class Smg(OtherRouter):
    scrape_interval_s = 10.0

    def _history_tokens(self) -> int:
        return 1 << 21  # its one tree for the fleet, shared out among eight pods

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        pods = [pod for pod in self._pods if pod.waiting < 8 and pod.kv_usage < 0.8] or self._pods
        mean = sum([pod.in_flight for pod in pods]) / len(pods)
        margin = min(_IMBALANCE_REQUESTS, max(4, ceil(2 * sqrt(mean))))
        limit = max(_IMBALANCE_RATIO * mean, mean + margin)
        waits_s = [RULED_OUT] * len(self._pods)
        for pod in pods:
            if pod.in_flight <= limit:
                waits_s[pod.number] = self._expected_wait_s(pod)
        longest = max([matched[pod.number] for pod in pods])
        if longest <= _MATCH_SHARE * arrival.prompt_tokens:
            return waits_s
        # Its tree is of characters, so the match runs on by chance into one holder's earlier tail.
        holder = self._rng.choice([pod for pod in pods if matched[pod.number] == longest])
        if holder.in_flight > limit:
            return waits_s
        return [0.0 if pod is holder else RULED_OUT for pod in self._pods]

    def _expected_wait_s(self, pod: PodView) -> float:
        requests = max(pod.in_flight, pod.running + pod.waiting + pod.sent_since_scrape)
        return requests * 1024 / 2000 + 0.15 * pod.kv_usage / max(1 - pod.kv_usage, 0.001)


class _LlmDHistory(OtherRouter):
    def _history_tokens(self) -> int:
        # It keeps an entry for each of vLLM's 16-token blocks, but an entry spans 64 tokens.
        return 4 * self._cache_tokens


class LlmD(_LlmDHistory):
    scrape_interval_s = 0.05
    _WEIGHTS = (3, 2, 2)  # matched share, queue, free KV

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        prefix, queue, free = self._WEIGHTS
        waiting = [pod.waiting for pod in self._pods]
        per_waiting = queue / (max(waiting) - min(waiting) or 1)
        shares = self._matched_shares(arrival, matched)
        return [
            per_waiting * pod.waiting + free * pod.kv_usage - prefix * share
            for pod, share in zip(self._pods, shares, strict=True)
        ]


class LlmDPrecise(LlmD):
    reads_events = True
    _WEIGHTS = (2, 1, 1)


class LlmDTokens(_LlmDHistory):
    _STICKY_SHARE = 0.8
    _MAX_BEHIND_TOKENS = 18 * 15_928  # 18 s at the prefill speed that it assumes

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        sticky = [share >= self._STICKY_SHARE for share in self._matched_shares(arrival, matched)]
        kept = [pod.queued_tokens for pod in self._pods if sticky[pod.number]]
        least = min(pod.queued_tokens for pod in self._pods)
        keep_all = not kept or min(kept) - least > self._MAX_BEHIND_TOKENS
        # Its scorer can credit a partial match, but nothing makes the match known by then, and
        # the real program spreads such prompts as if there were none.
        return [
            pod.queued_tokens if keep_all or sticky[pod.number] else RULED_OUT for pod in self._pods
        ]


class LMetric(OtherRouter):
    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        return [
            max(1, self._prefill_tokens(pod, arrival.prompt_tokens - tokens)) * (pod.in_flight + 1)
            for pod, tokens in zip(self._pods, matched, strict=True)
        ]

    def _prefill_tokens(self, pod: PodView, uncached: int) -> int:
        return uncached


class LMetricQueued(LMetric):
    def _prefill_tokens(self, pod: PodView, uncached: int) -> int:
        return uncached + pod.queued_tokens
