"""The CPU of a whole pick in pools of each size: keys, look-up, pricing, reserving and release."""

import statistics
import time
from random import Random
from typing import NamedTuple

import msgspec

from loadgen.bench.index.events import BLOCK_SIZE
from picker.core import (
    TOKEN_BYTES,
    KeysStored,
    MetricsScraped,
    PodAdded,
    PodMetrics,
    Request,
    Router,
)

POOL_SIZES = (10, 100, 1000)

_ROUNDS = 9
_IN_FLIGHT_PER_POD = 2
_PICK_INTERVAL_S = 0.001


class Shape(NamedTuple):
    shared_tokens: int
    new_tokens: int
    ragged: bool = False  # Each pod holds another length of the prefix, and not all of it.


SHAPES = (
    Shape(0, 8000),
    Shape(8000, 50),
    Shape(8000, 50, ragged=True),
    Shape(95_000, 5000),
    Shape(95_000, 5000, ragged=True),
)


class Picks(msgspec.Struct, frozen=True):
    shared_tokens: int
    new_tokens: int
    ragged: bool
    cpu_us: dict[int, float]  # By the pool's size.


class _Pool:
    def __init__(self, shape: Shape, pods: int) -> None:
        self._rng = Random(0)
        self._router = router = Router(Random(0))
        self._shape = shape
        self._shared = self._rng.randbytes(shape.shared_tokens * TOKEN_BYTES)
        self._now_s = 0.0
        keys = router.prompt(self._shared).keys(BLOCK_SIZE)
        for name in map(str, range(pods)):
            router.observe(PodAdded(name), 0)
            router.observe(MetricsScraped(name, PodMetrics(block_size=BLOCK_SIZE)), 0)
            if keys:
                depth = self._rng.randint(1, len(keys)) if shape.ragged else len(keys)
                router.observe(KeysStored(name, keys[:depth], BLOCK_SIZE), 0)
            for _ in range(_IN_FLIGHT_PER_POD):
                if reservation := router.place(Request(streamed=True), name, 0):
                    router.first_token(reservation, 0)

    def pick_s(self, picks: int) -> float:
        """The new requests end unserved, so that every pick meets the same caches."""
        router, new_bytes = self._router, self._shape.new_tokens * TOKEN_BYTES
        contents = [self._shared + self._rng.randbytes(new_bytes) for _ in range(picks)]
        started_s = time.thread_time()
        for content in contents:
            self._now_s += _PICK_INTERVAL_S
            reservation = router.route(Request(router.prompt(content), streamed=True), self._now_s)
            assert reservation is not None, "the pool has pods"
            router.finish(reservation, served=False)
        return (time.thread_time() - started_s) / picks


def measure_picks(shape: Shape, picks: int) -> Picks:
    """The median of rounds, in which the sizes take turns."""
    pools = {size: _Pool(shape, size) for size in POOL_SIZES}
    rounds = [{size: pool.pick_s(picks) for size, pool in pools.items()} for _ in range(_ROUNDS)]
    cpu_us = {size: 1e6 * statistics.median(each[size] for each in rounds) for size in pools}
    return Picks(*shape, cpu_us)
