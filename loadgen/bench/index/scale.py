"""A full index: its memory, and the longest that any one call into it holds the event loop."""

import gc
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

import msgspec

from loadgen.bench.index.events import BLOCK_SIZE, STEP_BLOCKS, Layout, Publisher
from loadgen.stack import peak_memory_mib
from picker.core import (
    CacheCleared,
    CacheRestorer,
    EventsLost,
    MetricsScraped,
    PodAdded,
    PodMetrics,
    PodRemoved,
    Request,
    Router,
    export_cache,
)
from picker.engines import in_slices
from picker.engines.vllm import EventReader

_CHURN = 0.02  # The share of a full index that is then replaced.


class Filled(msgspec.Struct, frozen=True):
    layout: str
    pods: int
    offered_blocks: int
    held_blocks: int
    dropped_blocks: int
    memory_mib: float  # The growth of the process's peak, over the whole run.
    store_us_per_block: float
    replace_us_per_block: float
    longest_cpu_ms: dict[str, float]  # By kind of call.
    longest_wall_ms: float  # Of any, which on a busy machine includes waiting for a core.


class _Stopwatch:
    def __init__(self) -> None:
        self.total_s: dict[str, float] = defaultdict(float)
        self.longest_s: dict[str, float] = defaultdict(float)
        self.longest_wall_s = 0.0

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        wall_s, cpu_s = time.perf_counter(), time.thread_time()
        yield
        spent_s = time.thread_time() - cpu_s
        self.longest_wall_s = max(self.longest_wall_s, time.perf_counter() - wall_s)
        self.total_s[kind] += spent_s
        self.longest_s[kind] = max(self.longest_s[kind], spent_s)


def fill(layout: Layout, blocks: int) -> Filled:
    """Needs a process of its own. The index has its default budget."""
    steps = -(-round(blocks * layout.share) // (layout.pods * STEP_BLOCKS))
    churn_steps = max(1, round(steps * _CHURN))
    router, watch = Router(Random(0)), _Stopwatch()
    names = [f"pod-{number}" for number in range(layout.pods)]
    sources = [(Publisher(layout, seed), EventReader(name)) for seed, name in enumerate(names, 1)]
    shape = PodMetrics(block_size=BLOCK_SIZE, cache_tokens=steps * STEP_BLOCKS * BLOCK_SIZE)

    def hear(kind: str, reader: EventReader, payload: bytes) -> None:
        with watch.timing(kind):
            first, *later = in_slices(reader.read(payload))
            for fact in first:
                router.observe(fact, 0)
        for facts in later:  # As in the server, the loop is handed back between slices.
            with watch.timing(kind):
                for fact in facts:
                    router.observe(fact, 0)

    for name, (publisher, reader) in zip(names, sources, strict=True):
        router.observe(PodAdded(name), 0)
        router.observe(MetricsScraped(name, shape), 0)
        hear("store", reader, publisher.shared_prefix())
    gc.collect()
    gc.freeze()  # As the server does once it has started.
    before_mib = peak_memory_mib([os.getpid()])
    for kind, count in (("store", steps), ("replace", churn_steps)):
        held_blocks = sum(pod.indexed_blocks for pod in router.pods.values())
        for _ in range(count):
            for publisher, reader in sources:
                hear(kind, reader, publisher.step(evicting=kind == "replace"))
    dropped_blocks = sum(pod.cache.dropped_blocks for pod in router.pods.values())
    _disturb(router, names, watch)
    step_blocks = layout.pods * STEP_BLOCKS
    return Filled(
        layout.name,
        layout.pods,
        steps * step_blocks,
        held_blocks,
        dropped_blocks,
        peak_memory_mib([os.getpid()]) - before_mib,
        1e6 * watch.total_s["store"] / (steps * step_blocks),
        1e6 * watch.total_s["replace"] / (churn_steps * step_blocks),
        {kind: 1e3 * seconds for kind, seconds in watch.longest_s.items()},
        1e3 * watch.longest_wall_s,
    )


def _disturb(router: Router, names: list[str], watch: _Stopwatch) -> None:
    """Does each thing that touches the whole of a pod's cache."""

    def settle(kind: str) -> None:
        while router.index.tree.has_deferred_work:
            with watch.timing(kind):
                router.preview(Request(router.prompt(bytes(4096))), 0)

    with watch.timing("collection"):
        gc.collect()
    for kind, fact in (
        ("lost events", EventsLost(names[0])),
        ("reset", CacheCleared(names[1])),
        ("pod removal", PodRemoved(names[2])),
    ):
        with watch.timing(kind):
            router.observe(fact, 0)
        settle(kind)
    for name in (names[0], names[3]):  # One is all history by now.
        with watch.timing("hand-over"):
            pieces = export_cache(router.pods[name].cache)
            restorer = CacheRestorer(router.pods[names[1]].cache)
        while True:
            # The two ends run on the loops of two replicas.
            with watch.timing("hand-over"):
                piece = next(pieces, None)
            with watch.timing("hand-over"):
                if piece is None:
                    restorer.close()
                    break
                restorer.add(piece)
        settle("hand-over")
    with watch.timing("collection"):
        gc.collect()
