"""Bounds the bytes of request bodies that are held, over all requests."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

# A quarter of the room is kept for bodies up to this size, so a few huge uploads stop no others.
ORDINARY_BODY_BYTES = 1 << 20


class BodyBudget(Collector):
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._denials = 0
        self.held_bytes = 0

    def grow(self, from_bytes: int, to_bytes: int) -> bool:
        """Whether one body may grow so. A body that is alone always may, or it never could."""
        others = self.held_bytes - from_bytes
        ordinary = to_bytes <= ORDINARY_BODY_BYTES
        if others and others + to_bytes > self._limit_bytes * (1 if ordinary else 0.75):
            self._denials += 1
            return False
        self.held_bytes = others + to_bytes
        return True

    def give_back(self, size_bytes: int) -> None:
        self.held_bytes -= size_bytes

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "picker_buffered_bytes", "Request bodies that wait for a pick.", self.held_bytes
        )
        yield CounterMetricFamily(
            "picker_buffers_full", "Bodies that --max-buffered-mb had no room for.", self._denials
        )
