"""The same requests in pools of each size, and the work that a pool makes with no request."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from itertools import pairwise
from random import Random
from statistics import median

import aiohttp

from loadgen.bench.growth.deployment import Deployment, deployed
from loadgen.bench.growth.meter import Meter
from loadgen.bench.growth.verdicts import Series, judged
from loadgen.bench.overhead import Shape
from loadgen.pod import PodSettings
from loadgen.stack import heap_mib, peak_memory_mib, scratch_folder
from loadgen.vocabulary import load_vocabulary
from picker.core import MetricsScraped, PodAdded, PodMetrics, Router
from picker.records import Fingerprinter, LogWriter
from picker.server import LiveConfig, Metrics, Recorder, Settings

SHAPE = Shape(2000, 200, chunks=4)

_REQUESTS = 200
_PAGES = 5
_SNAPSHOTS = 5
_PROGRESS_S = 0.25


async def by_pods(
    session: aiohttp.ClientSession,
    sizes: Sequence[int],
    settings: PodSettings,
    rounds: int,
    advance: Callable[[], None],
) -> Series:
    vocabulary = load_vocabulary(settings.tokenizer)
    async with AsyncExitStack() as running:
        pools = []
        for size in sizes:
            pools.append(
                pool := await running.enter_async_context(deployed(session, size, settings))
            )
            # Every pod holds the shared tokens, so a pick has to weigh them all.
            await pool.send_to((p.url, SHAPE.body(vocabulary, p.endpoint)) for p in pool.pods)
            await pool.send(SHAPE.body(vocabulary, f"warm {n}") for n in range(_REQUESTS // 10))
            advance()
        running.callback(asyncio.create_task(_keep_busy(pools)).cancel)
        meter = Meter([pool.pid for pool in pools])
        for number in range(rounds):
            bodies = [SHAPE.body(vocabulary, f"{number} {n}") for n in range(_REQUESTS)]
            for pool in pools:
                async with meter.turn(pool.pid, "request", _REQUESTS):
                    await pool.send(bodies)
                async with meter.turn(pool.pid, "page", _PAGES):
                    for _ in range(_PAGES):
                        await pool.metrics_page()
            advance()
        heaps_mib = [heap_mib(pool.pid) for pool in pools]
        peaks_mib = [peak_memory_mib([pool.pid]) for pool in pools]
        tokenised_share = min([await pool.tokenised_share() for pool in pools])
    steps = pairwise(zip(sizes, heaps_mib, strict=True))
    per_pod_kib = [
        None,
        *(1024 * (high - low) / (more - few) for (few, low), (more, high) in steps),
    ]
    figures = [
        judged("A request, CPU ms", sizes, meter.each_ms("request"), "constant"),
        judged("Scrapes and checks, CPU ms a second", sizes, meter.background_ms_per_s(), "linear"),
        judged("/metrics, CPU ms", sizes, meter.each_ms("page"), "linear"),
        judged("A snapshot, CPU ms", sizes, [_snapshot_ms(size) for size in sizes], "linear"),
        judged("Peak memory, MiB", sizes, peaks_mib, "linear"),
        judged("Heap for each pod added, KiB", sizes, per_pod_kib, "constant"),
    ]
    return Series(list(sizes), figures, tokenised_share)


async def _keep_busy(pools: list[Deployment]) -> None:
    """Has every pod report a request under way. An idle pod's scrapes are fewer, and not parsed."""
    while True:
        for pool in pools:
            for pod in pool.pods:
                pod.runner.metrics.running = 1
                pod.runner.metrics.output_tokens += 1
        await asyncio.sleep(_PROGRESS_S)


def _snapshot_ms(pods: int) -> float:
    """Timed in this process, as a large pool's snapshots are minutes apart."""
    router = Router(Random(0))
    for name in map(str, range(pods)):
        router.observe(PodAdded(name), 0)
        router.observe(MetricsScraped(name, PodMetrics(running=1, waiting=0, kv_usage=0.5)), 0)
    spent_s = []
    with scratch_folder() as folder:
        log = LogWriter(folder, 1 << 30)
        recorder = Recorder(LiveConfig(Settings()), Fingerprinter(bytes(32)), Metrics(), log)
        for _ in range(_SNAPSHOTS):
            started_s = time.thread_time()
            recorder.snapshot(router, 0, {})
            spent_s.append(time.thread_time() - started_s)
        log.close()
    return 1000 * median(spent_s)
