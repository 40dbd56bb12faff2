"""Dynamo 1.6.1's KV router: its default cost, and the two-tier policy that it ships beside that."""

from collections import deque
from random import Random

from picker.analysis.sim.balancer import Arrival
from picker.analysis.sim.other_routers.base import RULED_OUT, Counted, OtherRouter, PodView


class Dynamo(OtherRouter):
    """The fewest blocks: those still to prefill, and those of the prompts in flight."""

    reads_events = True

    def __init__(self, rng: Random, block_size: int, cache_tokens: int) -> None:
        super().__init__(rng, block_size, cache_tokens)
        self._active: list[Counted] = []  # a block that several requests share counts once
        self._keys: dict[int, list[int]] = {}

    def add_pod(self, now_s: float) -> None:
        super().add_pod(now_s)
        self._active.append(Counted())

    def finish(self, number: int, cached_tokens: int | None, now_s: float) -> None:
        self._active[self._served_by[number].number].remove(self._keys.pop(number))
        super().finish(number, cached_tokens, now_s)

    def _reserve(self, arrival: Arrival, pod: PodView, matched_tokens: int, now_s: float) -> None:
        super()._reserve(arrival, pod, matched_tokens, now_s)
        self._active[pod.number].add(arrival.keys)
        self._keys[arrival.number] = arrival.keys

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        # The prompt's own length is the same for every pod, so it is left out of both parts.
        return [
            (pod.queued_tokens - tokens) / self._block_size
            + (len(active) - active.depth(arrival.keys))
            for pod, active, tokens in zip(self._pods, self._active, matched, strict=True)
        ]


class DynamoTwoTier(OtherRouter):
    """`dynamo-two-tier-cost-fn` at its defaults, with `--router-predicted-ttl-secs 5`."""

    reads_events = True
    _MATCH_SHARE = 0.5
    _IMBALANCE_REQUESTS = 32
    _IMBALANCE_RATIO = 1.1
    _PREDICTED_S = 5.0  # a prompt counts as cached on its pod for this long, events or none

    def __init__(self, rng: Random, block_size: int, cache_tokens: int) -> None:
        super().__init__(rng, block_size, cache_tokens)
        self._predicted: list[Counted] = []
        self._expiries: deque[tuple[float, int, list[int]]] = deque()  # time, pod, keys

    def add_pod(self, now_s: float) -> None:
        super().add_pod(now_s)
        self._predicted.append(Counted())

    def route(self, arrival: Arrival, now_s: float) -> int | None:
        while self._expiries and self._expiries[0][0] <= now_s:
            _, pod, keys = self._expiries.popleft()
            self._predicted[pod].remove(keys)
        return super().route(arrival, now_s)

    def _matched_tokens(self, arrival: Arrival, pod: PodView) -> int:
        predicted = self._predicted[pod.number].depth(arrival.keys) * self._block_size
        return max(predicted, super()._matched_tokens(arrival, pod))

    def _reserve(self, arrival: Arrival, pod: PodView, matched_tokens: int, now_s: float) -> None:
        super()._reserve(arrival, pod, matched_tokens, now_s)
        self._predicted[pod.number].add(arrival.keys)
        self._expiries.append((now_s + self._PREDICTED_S, pod.number, arrival.keys))

    def _costs(self, arrival: Arrival, matched: list[int]) -> list[float]:
        loads = [float(pod.in_flight) for pod in self._pods]
        low, high, longest = min(loads), max(loads), max(matched)
        imbalanced = high - low > self._IMBALANCE_REQUESTS and high > low * self._IMBALANCE_RATIO
        if imbalanced or longest <= self._MATCH_SHARE * arrival.prompt_tokens:
            return loads
        pairs = zip(loads, matched, strict=True)
        return [load if tokens == longest else RULED_OUT for load, tokens in pairs]
