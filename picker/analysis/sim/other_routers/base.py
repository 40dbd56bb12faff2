"""What the other routers share: an index of each pod's blocks, and a count of its load."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Container
from random import Random

from picker.analysis.sim.balancer import Arrival, Balancer
from picker.core import PodMetrics

RULED_OUT = float("inf")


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

    def route(self, arrival: Arrival, now_s: float) -> int | None:
        matched = [self._matched_tokens(arrival, pod) for pod in self._pods]
        pod = self._pods[self._lowest(self._costs(arrival, matched))]
        self._reserve(arrival, pod, matched[pod.number], now_s)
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

    def _matched_tokens(self, arrival: Arrival, pod: PodView) -> int:
        return pod.index.depth(arrival.keys) * self._block_size

    def _reserve(self, arrival: Arrival, pod: PodView, matched_tokens: int, now_s: float) -> None:
        """Counts a request against the pod that it goes to."""
        if not self.reads_events:
            pod.index.add(arrival.keys)
        uncached = arrival.prompt_tokens - matched_tokens
        pod.in_flight += 1
        pod.sent_since_scrape += 1
        pod.queued_tokens += uncached
        self._served_by[arrival.number] = pod
        self._queued_tokens[arrival.number] = uncached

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
