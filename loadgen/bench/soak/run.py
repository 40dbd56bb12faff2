"""Two replicas under light traffic, while their pods are replaced one after another."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from statistics import median

import msgspec

from loadgen.bench.chaos import CHUNK_TOKENS, TIME_SCALE, Door, Replica, Traffic, hit_rate
from loadgen.pod import PodSettings, SimulatedPod, write_tokenizer
from loadgen.stack import ReplicaSlots, family, heap_mib, picking_pids

MAX_GROWTH = 0.02

_PODS = 6
_REPLICAS = 2
_CHATS = 64
_SAMPLES = 600
_LEVELS = 20
_POD = PodSettings(
    cache_tokens=16_384, time_scale=TIME_SCALE, chunk_tokens=CHUNK_TOKENS, digests=True
)
# A pod that has left the pool runs on until the replicas know it, and its requests have ended.
_GRACE_S = 10.0


class Memory(msgspec.Struct, frozen=True):
    process: str
    heap_mib: list[float]  # The median of each twentieth of the run.
    growth: float  # From the twentieth that ends at half time to the last.


class SoakResult(msgspec.Struct, frozen=True, kw_only=True):
    simulated: bool = True
    ok: bool
    duration_s: float
    requests: int
    failed: int
    hit_rate: float
    pods_replaced: int
    pickers: list[Memory]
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
        mains = [replica.process.pid for replica in replicas]
        pids = [picking_pids(pid)[0] for pid in mains]
        pids += [each for pid in mains for each, name in family(pid).items() if name == "envoy"]
        traffic = Traffic([replica.door for replica in replicas], _CHATS, rate_rps, seed=0)
        samples = []
        async with traffic.flowing(), asyncio.TaskGroup() as group:
            churning, start_s = group.create_task(pool.churn(churn_s)), time.monotonic()
            for number in range(1, _SAMPLES + 1):
                await asyncio.sleep(start_s + duration_s * number / _SAMPLES - time.monotonic())
                samples.append([heap_mib(pid) for pid in pids])
                advance(1 / _SAMPLES)
            churning.cancel()
    series = list(zip(*samples, strict=True))
    pickers = [memory("picker", each) for each in series[:_REPLICAS]]
    failed = sum(bool(each.error or each.altered) for each in traffic.turns + traffic.aborts)
    return SoakResult(
        ok=not failed and all(each.growth < MAX_GROWTH for each in pickers),
        duration_s=duration_s,
        requests=len(traffic.turns) + len(traffic.aborts),
        failed=failed,
        hit_rate=hit_rate(traffic.turns),
        pods_replaced=pool.replaced,
        pickers=pickers,
        envoys=[memory("Envoy", each) for each in series[_REPLICAS:]],
    )


def memory(process: str, samples_mib: tuple[float, ...]) -> Memory:
    step = len(samples_mib) // _LEVELS
    levels = [median(samples_mib[n * step : (n + 1) * step]) for n in range(_LEVELS)]
    growth = levels[-1] / levels[_LEVELS // 2 - 1] - 1
    return Memory(process, [round(level, 2) for level in levels], round(growth, 5))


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
