"""Two replicas under light traffic, while their pods are replaced one after another."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from itertools import product
from pathlib import Path

import aiohttp
import msgspec

from loadgen.bench.chaos import CHUNK_TOKENS, TIME_SCALE, Door, Replica, Traffic, hit_rate
from loadgen.bench.soak.memory import SAMPLES, Memory, memory
from loadgen.pod import PodSettings, SimulatedPod, write_tokenizer
from loadgen.stack import HOST, ReplicaSlots, family, heap_mib, picking_pids

_PODS = 6
_REPLICAS = 2
_CHATS = 64
_PAGES = ("/metrics", "/status.json")
_SCRAPE_S = 15.0
_POD = PodSettings(
    cache_tokens=16_384, time_scale=TIME_SCALE, chunk_tokens=CHUNK_TOKENS, digests=True
)
# A pod that has left the pool runs on until the replicas know it, and its requests have ended.
_GRACE_S = 10.0


class SoakResult(msgspec.Struct, frozen=True, kw_only=True):
    simulated: bool = True
    ok: bool
    duration_s: float
    requests: int
    failed: int
    hit_rate: float
    pods_replaced: int
    pickers: list[Memory]
    supervisors: list[Memory]
    envoys: list[Memory]


class _Pool:
    """Pods in this process. Each new one has a new address, as it would in a cluster."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.replaced = 0
        self._members: deque[SimulatedPod] = deque()
        self._leaving: deque[tuple[float, SimulatedPod]] = deque()

    async def add(self) -> None:
        await (pod := SimulatedPod(_POD)).start()
        self._members.append(pod)
        if len(self._members) > _PODS:
            self._leaving.append((time.monotonic() + _GRACE_S, self._members.popleft()))
            self.replaced += 1
        draft = self.file.with_suffix(".new")
        draft.write_text("".join(f"{each.endpoint}\n" for each in self._members))
        draft.replace(self.file)

    async def churn(self, every_s: float) -> None:
        while True:
            await asyncio.sleep(every_s)
            await self.add()
            while self._leaving[0][0] < time.monotonic():
                await self._leaving.popleft()[1].stop()

    async def close(self) -> None:
        for pod in (*self._members, *(pod for _, pod in self._leaving)):
            await pod.stop()


async def run_soak(
    folder: Path,
    duration_s: float,
    rate_rps: float,
    churn_s: float,
    advance: Callable[[float], None],
) -> SoakResult:
    """`advance` hears of each share of the run that has passed."""
    pool = _Pool(folder / "pods.txt")
    async with AsyncExitStack() as running:
        running.push_async_callback(pool.close)
        for _ in range(_PODS):
            await pool.add()
        replicas = await _start_replicas(folder, pool.file, running.enter_context(ExitStack()))
        supervisors = [replica.process.pid for replica in replicas]
        workers = [picking_pids(pid)[0] for pid in supervisors]
        envoys = [p for pid in supervisors for p, name in family(pid).items() if name == "envoy"]
        samples: dict[int, list[float]] = {pid: [] for pid in supervisors + workers + envoys}
        traffic = Traffic([replica.door for replica in replicas], _CHATS, rate_rps, seed=0)
        async with traffic.flowing(), asyncio.TaskGroup() as group:
            chores = [*map(group.create_task, (pool.churn(churn_s), _keep_scraping(replicas)))]
            start_s = time.monotonic()
            for number in range(1, SAMPLES + 1):
                await asyncio.sleep(start_s + duration_s * number / SAMPLES - time.monotonic())
                for pid, series in samples.items():
                    series.append(heap_mib(pid))
                advance(1 / SAMPLES)
            for chore in chores:
                chore.cancel()
    sent = traffic.turns + traffic.aborts

    def measured(process: str, pids: list[int]) -> list[Memory]:
        return [memory(process, samples[pid], duration_s, len(sent) / _REPLICAS) for pid in pids]

    pickers, proxies = measured("picker", workers), measured("Envoy", envoys)
    parents = measured("supervisor", supervisors)
    failed = sum(bool(each.error or each.altered) for each in sent)
    return SoakResult(
        ok=not failed and all(each.flat for each in pickers + parents + proxies),
        duration_s=duration_s,
        requests=len(sent),
        failed=failed,
        hit_rate=hit_rate(traffic.turns),
        pods_replaced=pool.replaced,
        pickers=pickers,
        supervisors=parents,
        envoys=proxies,
    )


async def _keep_scraping(replicas: list[Replica]) -> None:
    """Reads the pages as a monitor would. They are most of what a supervisor does."""
    async with aiohttp.ClientSession() as session:
        while True:
            for replica, path in product(replicas, _PAGES):
                url = f"http://{HOST}:{replica.slot.metrics}{path}"
                with suppress(aiohttp.ClientError):  # A replica that has exited ends the run.
                    async with session.get(url) as response:
                        await response.read()
            await asyncio.sleep(_SCRAPE_S)


async def _start_replicas(folder: Path, pool: Path, running: ExitStack) -> list[Replica]:
    flags = [
        f"--endpoints-file={pool}",
        f"--tokenizer={write_tokenizer(folder / 'tokenizer')}",
        "--trust-client-headers",  # Every request names a new tenant.
    ]
    slots = ReplicaSlots(folder, _REPLICAS, flags, linked=True)
    replicas = [Replica(slots, slot, Door(slot.listen)) for slot in slots.slots]
    for replica in replicas:
        replica.start()
        running.callback(replica.kill)
    for replica in replicas:
        await asyncio.to_thread(replica.wait_until_ready)
    return replicas
