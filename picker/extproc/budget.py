"""Bounds the bytes of request bodies that are held, over all requests."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

# A quarter of the room is kept for bodies up to this size, so a few huge uploads stop no others.
ORDINARY_BODY_BYTES = 1 << 20
# Room kept for a body on its way is free again after this, or a few stalled uploads would take all.
PROMISE_S = 20.0


class BodyBudget(Collector):
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._denials = 0
        self._promises: dict[object, tuple[float, int]] = {}  # When each lapses, and its bytes.
        self.held_bytes = 0

    def grow(self, from_bytes: int, to_bytes: int) -> bool:
        """Whether one body may grow so. A body that is alone always may, or it never could."""
        self._drop_lapsed()
        others = self.held_bytes - from_bytes
        ordinary = to_bytes <= ORDINARY_BODY_BYTES
        if others and others + to_bytes > self._limit_bytes * (1 if ordinary else 0.75):
            self._denials += 1
            return False
        self.held_bytes = others + to_bytes
        return True

    def promise(self, owner: object, size_bytes: int) -> bool:
        """Whether there is room for a body that is still on its way."""
        if has_room := self.grow(0, size_bytes):
            self._promises[owner] = time.monotonic() + PROMISE_S, size_bytes
        return has_room

    def redeem(self, owner: object) -> int:
        """The bytes still kept for this owner, who now has to give them back."""
        return self._promises.pop(owner, (0, 0))[1]

    def _drop_lapsed(self) -> None:
        while self._promises:
            owner, (lapses_s, _) = next(iter(self._promises.items()))
            if lapses_s > time.monotonic():
                return
            self.give_back(self.redeem(owner))

    def give_back(self, size_bytes: int) -> None:
        self.held_bytes -= size_bytes

    def collect(self) -> Iterator[Metric]:
        self._drop_lapsed()
        yield GaugeMetricFamily(
            "picker_buffered_bytes", "Request bodies that wait for a pick.", self.held_bytes
        )
        yield CounterMetricFamily(
            "picker_buffers_full", "Bodies that --max-buffered-mb had no room for.", self._denials
        )
