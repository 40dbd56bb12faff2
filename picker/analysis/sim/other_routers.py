"""Our reading of other routers' rules, at their default settings. For comparison only.

docs/simulator.md lists each rule, and where a choice was open it went in the other router's
favour. To add one, subclass `OtherRouter`, write its `_costs`, and give it a row in
`OTHER_ROUTERS`.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Container
from math import ceil, sqrt
from random import Random

from xxhash import xxh3_64_intdigest

from picker.analysis.sim.balancer import Arrival, Balancer
from picker.core import PodMetrics

_RULED_OUT = float("inf")


def _leading_blocks(held: Container[int], keys: list[int]) -> int:
    """How many leading keys are held. Tails are evicted first, so bisection finds the end."""
    if not keys or keys[0] not in held:
        return 0
    return bisect_left(keys, True, 1, key=lambda key: key not in held)


class History:
    """An index of the blocks that were routed to a pod, least recently used out first."""

    def __init__(self, capacity_blocks: int) -> None:
        self._capacity_blocks = capacity_blocks
        self._order: OrderedDict[int, None] = OrderedDict()

    def depth(self, keys: list[int]) -> int:
        return _leading_blocks(self._order, keys)

    def add(self, keys: list[int]) -> None:
        order = self._order
        for key in reversed(keys):
            if key in order:
                order.move_to_end(key)
            else:
                order[key] = None
        for _ in range(len(order) - self._capacity_blocks):
            order.popitem(last=False)


class Counted:
    """An index in which a block stays until each of its copies is removed."""

    def __init__(self) -> None:
        self._copies: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._copies)

    def depth(self, keys: list[int]) -> int:
        return _leading_blocks(self._copies, keys)

    def add(self, keys: list[int]) -> None:
        self._copies.update(keys)

    def remove(self, keys: list[int]) -> None:
        copies = self._copies
        for key in keys:
            if (left := copies.pop(key) - 1) > 0:
                copies[key] = left


class PodView:
    """What another router knows of one pod."""

    def __init__(self, number: int, index: History | Counted) -> None:
        self.number = number
        self.index = index
        self.in_flight = 0
        self.queued_tokens = 0  # uncached, of requests that have shown no first token
        self.sent_since_scrape = 0
        self.running = 0
        self.waiting = 0
        self.kv_usage = 0.0


class OtherRouter(Balancer):
    def __init__(self, rng: Random, block_size: int, cache_tokens: int) -> None:
        self._rng = rng
        self._block_size = block_size
        self._cache_tokens = cache_tokens
        self._pods: list[PodView] = []
        self._served_by: dict[int, PodView] = {}
        self._queued_tokens: dict[int, int] = {}

    def add_pod(self, now_s: float) -> None:
        blocks = self._history_tokens() // self._block_size
        index = Counted() if self.reads_events else History(blocks)
        self._pods.append(PodView(len(self._pods), index))

    def route(self, arrival: Arrival, now_s: float) -> int:
        matched = [pod.index.depth(arrival.keys) * self._block_size for pod in self._pods]
        pod = self._pods[self._lowest(self._costs(arrival, matched))]
        if not self.reads_events:
            pod.index.add(arrival.keys)
        uncached = arrival.prompt_tokens - matched[pod.number]
        pod.in_flight += 1
        pod.sent_since_scrape += 1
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
        view = self._pods[pod]
        view.running, view.waiting = metrics.running or 0, metrics.waiting or 0
        view.kv_usage = metrics.kv_usage or 0.0
        view.sent_since_scrape = 0

    def stored(self, pod: int, keys: list[int], parent: int | None, now_s: float) -> None:
        self._pods[pod].index.add(keys)

    def removed(self, pod: int, keys: list[int], now_s: float) -> None:
        index = self._pods[pod].index
        assert isinstance(index, Counted)
        index.remove(keys)

    def _history_tokens(self) -> int:
        return self._cache_tokens

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        """One for each pod, given the tokens that it is thought to hold. The lowest wins."""
        raise NotImplementedError

    def _lowest(self, costs: list[float]) -> int:
        lowest = min(costs)
        if costs.count(lowest) == 1:
            return costs.index(lowest)
        return self._rng.choice([pod for pod, cost in enumerate(costs) if cost == lowest])

    def _matched_shares(self, arrival: Arrival, matched: list[int]) -> list[float]:
        keyed_tokens = len(arrival.keys) * self._block_size or 1
        return [tokens / keyed_tokens for tokens in matched]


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
        return [load if tokens == longest else _RULED_OUT for load, tokens in pairs]

    def _goes_by_load(self, arrival: Arrival, matched: list[int], loads: list[float]) -> bool:
        low, high = min(loads), max(loads)
        imbalanced = high - low > _IMBALANCE_REQUESTS and high > low * _IMBALANCE_RATIO
        return imbalanced or max(matched) <= _MATCH_SHARE * arrival.prompt_tokens


class Sglang(VllmRouter):
    """A match leads to the pod that was first sent it, whichever others hold it too."""

    def __init__(self, rng: Random, block_size: int, cache_tokens: int) -> None:
        super().__init__(rng, block_size, cache_tokens)
        self._first_pod: dict[int, int] = {}

    def route(self, arrival: Arrival, now_s: float) -> int:
        pod = super().route(arrival, now_s)
        for key in reversed(arrival.keys):
            if key in self._first_pod:
                break
            self._first_pod[key] = pod
        return pod

    def _history_tokens(self) -> int:
        return 1 << 24

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        loads = [float(pod.in_flight) for pod in self._pods]
        if self._goes_by_load(arrival, matched, loads):
            return loads
        owner = self._first_pod[arrival.keys[max(matched) // self._block_size - 1]]
        return [0.0 if pod.number == owner else _RULED_OUT for pod in self._pods]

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
        waits_s = [_RULED_OUT] * len(self._pods)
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
        return [0.0 if pod is holder else _RULED_OUT for pod in self._pods]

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
            pod.queued_tokens if keep_all or sticky[pod.number] else _RULED_OUT
            for pod in self._pods
        ]


class Dynamo(OtherRouter):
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

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        # The prompt's own length is the same for every pod, so it is left out of both parts.
        return [
            (pod.queued_tokens - tokens) / self._block_size
            + (len(active) + pod.in_flight - active.depth(arrival.keys))
            for pod, active, tokens in zip(self._pods, self._active, matched, strict=True)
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


OTHER_ROUTERS: dict[str, type[OtherRouter]] = {
    "sglang": Sglang,
    "smg": Smg,
    "vllm-router": VllmRouter,
    "llm-d": LlmD,
    "llm-d-precise": LlmDPrecise,
    "llm-d-tokens": LlmDTokens,
    "dynamo": Dynamo,
    "lmetric": LMetric,
    "lmetric-queued": LMetricQueued,
}
