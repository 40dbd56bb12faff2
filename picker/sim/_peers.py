"""Our reading of other routers' rules, at their default settings. For comparison only.

docs/simulator.md lists each rule, and where a choice was open it went in the peer's favour.
"""

from collections.abc import Sequence
from random import Random

from xxhash import xxh3_64_intdigest

from picker.core._observations import PodMetrics
from picker.sim._balancer import Arrival, Balancer
from picker.sim._peer_indexes import Counted, History


class PodView:
    """What a peer knows of one pod."""

    def __init__(self, number: int, index: History | Counted) -> None:
        self.number = number
        self.index = index
        self.in_flight = 0
        self.queued_tokens = 0  # uncached, of requests that have shown no first token
        self.waiting = 0
        self.kv_usage = 0.0


class Peer(Balancer):
    def __init__(self, rng: Random, block_size: int, cache_tokens: int) -> None:
        self._rng = rng
        self._block_size = block_size
        self._history_tokens = cache_tokens
        self._pods: list[PodView] = []
        self._served_by: dict[int, PodView] = {}
        self._queued_tokens: dict[int, int] = {}

    def add_pod(self, now_s: float) -> None:
        blocks = self._history_tokens // self._block_size
        index = Counted() if self.reads_events else History(blocks)
        self._pods.append(PodView(len(self._pods), index))

    def route(self, arrival: Arrival, now_s: float) -> int:
        matched = [pod.index.depth(arrival.keys) * self._block_size for pod in self._pods]
        pod = self._pods[self._lowest(self._costs(arrival, matched))]
        if not self.reads_events:
            pod.index.add(arrival.keys)
        uncached = arrival.prompt_tokens - matched[pod.number]
        pod.in_flight += 1
        pod.queued_tokens += uncached
        self._served_by[arrival.number] = pod
        self._queued_tokens[arrival.number] = uncached
        return pod.number

    def first_token(self, number: int, now_s: float) -> None:
        self._served_by[number].queued_tokens -= self._queued_tokens.pop(number)

    def finish(self, number: int, cached_tokens: int | None, now_s: float) -> None:
        pod = self._served_by.pop(number)
        pod.in_flight -= 1
        pod.queued_tokens -= self._queued_tokens.pop(number, 0)

    def scraped(self, pod: int, metrics: PodMetrics, now_s: float) -> None:
        self._pods[pod].waiting = metrics.waiting or 0
        self._pods[pod].kv_usage = metrics.kv_usage or 0.0

    def stored(self, pod: int, keys: list[int], now_s: float) -> None:
        self._pods[pod].index.add(keys)

    def removed(self, pod: int, keys: list[int], now_s: float) -> None:
        index = self._pods[pod].index
        assert isinstance(index, Counted)
        index.remove(keys)

    def _costs(self, arrival: Arrival, matched: list[int]) -> Sequence[float]:
        """One for each pod, given the tokens that it is thought to hold. The lowest wins."""
        raise NotImplementedError

    def _lowest(self, costs: Sequence[float]) -> int:
        lowest = min(costs)
        if costs.count(lowest) == 1:
            return costs.index(lowest)
        return self._rng.choice([pod for pod, cost in enumerate(costs) if cost == lowest])

    def _matched_shares(self, arrival: Arrival, matched: list[int]) -> list[float]:
        keyed_tokens = len(arrival.keys) * self._block_size or 1
        return [tokens / keyed_tokens for tokens in matched]


_RULED_OUT = float("inf")


class PrefixHash(Peer):
    """The pod that the leading tokens hash to, or past a concurrency limit the least loaded."""

    def __init__(self, rng: Random, block_size: int, hashed_tokens: int, limit: int) -> None:
        super().__init__(rng, block_size, 0)
        self._hashed_blocks = max(1, hashed_tokens // block_size)
        self._limit = limit

    def route(self, arrival: Arrival, now_s: float) -> int:
        keys = arrival.keys[: self._hashed_blocks]
        pod = max(self._pods, key=lambda pod: _mix(keys[-1], pod.number)) if keys else None
        if pod is None or pod.in_flight >= self._limit:
            pod = self._pods[self._lowest([pod.in_flight for pod in self._pods])]
        pod.in_flight += 1
        self._served_by[arrival.number] = pod
        self._queued_tokens[arrival.number] = 0
        return pod.number


def _mix(key: int, pod: int) -> int:
    return xxh3_64_intdigest(pod.to_bytes(4), key)


class Sglang(Peer):
    _MATCH_SHARE = 0.3
    _IMBALANCE_REQUESTS = 64
    _IMBALANCE_RATIO = 1.5
    _TREE_TOKENS = 1 << 24  # 2**26 characters, whatever the pod's cache holds

    def __init__(self, rng: Random, block_size: int, cache_tokens: int) -> None:
        super().__init__(rng, block_size, self._TREE_TOKENS)

    def _costs(self, arrival: Arrival, matched: list[int]) -> Sequence[float]:
        loads = [pod.in_flight for pod in self._pods]
        low, high, longest = min(loads), max(loads), max(matched)
        imbalanced = high - low > self._IMBALANCE_REQUESTS and high > low * self._IMBALANCE_RATIO
        if imbalanced or longest <= self._MATCH_SHARE * arrival.prompt_tokens:
            return loads
        pairs = zip(loads, matched, strict=True)
        return [load if tokens == longest else _RULED_OUT for load, tokens in pairs]


class LlmD(Peer):
    scrape_interval_s = 0.05
    _WEIGHTS = (3, 2, 2)  # matched share, queue, free KV

    def _costs(self, arrival: Arrival, matched: list[int]) -> Sequence[float]:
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


class LlmDTokens(Peer):
    _STICKY_SHARE = 0.8
    _MAX_BEHIND_TOKENS = 18 * 15_928  # 18 s at the prefill speed that it assumes

    def _costs(self, arrival: Arrival, matched: list[int]) -> Sequence[float]:
        sticky = [share >= self._STICKY_SHARE for share in self._matched_shares(arrival, matched)]
        kept = [pod.queued_tokens for pod in self._pods if sticky[pod.number]]
        least = min(pod.queued_tokens for pod in self._pods)
        keep_all = not kept or min(kept) - least > self._MAX_BEHIND_TOKENS
        return [
            pod.queued_tokens - tokens if keep_all or sticky[pod.number] else _RULED_OUT
            for pod, tokens in zip(self._pods, matched, strict=True)
        ]


class Dynamo(Peer):
    reads_events = True

    def __init__(self, rng: Random, block_size: int, cache_tokens: int) -> None:
        super().__init__(rng, block_size, cache_tokens)
        self._active: list[Counted] = []  # a block that several requests share counts once
        self._keys: dict[int, list[int]] = {}

    def add_pod(self, now_s: float) -> None:
        super().add_pod(now_s)
        self._active.append(Counted())

    def route(self, arrival: Arrival, now_s: float) -> int:
        pod = super().route(arrival, now_s)
        self._active[pod].add(arrival.keys)
        self._keys[arrival.number] = arrival.keys
        return pod

    def finish(self, number: int, cached_tokens: int | None, now_s: float) -> None:
        self._active[self._served_by[number].number].remove(self._keys.pop(number))
        super().finish(number, cached_tokens, now_s)

    def _costs(self, arrival: Arrival, matched: list[int]) -> Sequence[float]:
        # The prompt's own length is the same for every pod, so it is left out of both parts.
        return [
            (pod.queued_tokens - tokens) / self._block_size
            + (len(active) + pod.in_flight - active.depth(arrival.keys))
            for pod, active, tokens in zip(self._pods, self._active, matched, strict=True)
        ]


class LMetric(Peer):
    def _costs(self, arrival: Arrival, matched: list[int]) -> Sequence[float]:
        return [
            max(1, self._prefill_tokens(pod, arrival.prompt_tokens - tokens)) * (pod.in_flight + 1)
            for pod, tokens in zip(self._pods, matched, strict=True)
        ]

    def _prefill_tokens(self, pod: PodView, uncached: int) -> int:
        return uncached


class LMetricQueued(LMetric):
    def _prefill_tokens(self, pod: PodView, uncached: int) -> int:
        return uncached + pod.queued_tokens


PEERS: dict[str, type[Peer]] = {
    "sglang": Sglang,
    "llm-d": LlmD,
    "llm-d-precise": LlmDPrecise,
    "llm-d-tokens": LlmDTokens,
    "dynamo": Dynamo,
    "lmetric": LMetric,
    "lmetric-queued": LMetricQueued,
}
