"""Writes the metrics page one family at a time, so that a large pool's holds up no request."""

import asyncio
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector


@dataclass(frozen=True, slots=True)
class _Alone(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


async def render_page(registry: Collector) -> bytes:
    """State can change between two of a collector's families."""
    parts = []
    for family in registry.collect():
        parts.append(generate_latest(_Alone(family)))
        await asyncio.sleep(0)
    return b"".join(parts)
