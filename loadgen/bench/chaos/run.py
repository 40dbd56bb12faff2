"""One chaos run: a calm spell, and then one fault after another until the requests are sent."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from random import Random

import aiohttp
import msgspec
import uvloop

from loadgen.bench.chaos.faults import FAULTS, Harm, Scene
from loadgen.bench.chaos.stack import Stack
from loadgen.bench.chaos.traffic import TURNS, Sent, Traffic, hit_rate, repeated_share
from loadgen.bench.chaos.verdicts import (
    MAX_POINTS_LOST,
    MAX_RECOVERY_S,
    Aftermath,
    FaultResult,
    Record,
    Verdict,
    check,
    fault_result,
    judge,
)
from loadgen.stack import own_cpu_s
from picker.records import LogReader

_CALM_ROUNDS = 4
# The pods hold each chat about twice over, so that they evict and yet can spare one of them.
_CACHE_TOKENS_PER_CHAT = 1024
_CONTROL_TIMEOUT_S = 30
_LOG_FLUSH_S = 2.0


class Plan(msgspec.Struct, frozen=True):
    requests: int
    rate_rps: float
    chats: int
    pods: int
    replicas: int
    faults: tuple[str, ...]
    fault_s: float
    seed: int


class ChaosResult(msgspec.Struct, frozen=True, kw_only=True):
    simulated: bool = True
    ok: bool
    plan: Plan
    requests: int
    failed: int
    aborted: dict[str, int]
    records: int
    calm_hit_rate: float
    repeated_share: float
    duration_s: float
    cores_used: float
    verdicts: dict[str, Verdict]
    checks: dict[str, Verdict]
    faults: list[FaultResult]


def run_chaos(plan: Plan, folder: Path, on_fault: Callable[[int], None]) -> ChaosResult:
    """`on_fault` hears how many requests have been sent so far."""
    start_s, start_cpu_s = time.monotonic(), own_cpu_s()
    with ExitStack() as running:
        cache_tokens = _CACHE_TOKENS_PER_CHAT * max(plan.chats, 2 * TURNS) // plan.pods
        stack = Stack(folder, plan.pods, plan.replicas, cache_tokens, running)
        doors = [replica.door for replica in stack.replicas]
        traffic = Traffic(doors, plan.chats, plan.rate_rps, plan.seed)
        calm, faults = uvloop.run(_play(plan, stack, traffic, on_fault))
        time.sleep(_LOG_FLUSH_S)
    duration_s, cpu_s = time.monotonic() - start_s, own_cpu_s() - start_cpu_s

    logged = defaultdict(list)
    for record in LogReader(stack.log_dir).decisions():
        has_error = isinstance(record.error, str)
        logged[record.request_id or ""].append(Record(record.endpoint, record.completed, has_error))
    sent = traffic.sent
    verdicts, checks = judge(sent, faults, logged), check(sent, faults, logged)
    return ChaosResult(
        ok=all(verdict.holds for verdict in (verdicts | checks).values()),
        plan=plan,
        requests=len(sent),
        failed=sum(each.error is not None for each in sent),
        aborted=Counter(str(each.abort) for each in traffic.aborts),
        records=sum(map(len, logged.values())),
        calm_hit_rate=hit_rate(calm),
        repeated_share=repeated_share(calm),
        duration_s=round(duration_s, 1),
        cores_used=round(cpu_s / duration_s, 2),
        verdicts=verdicts,
        checks=checks,
        faults=[fault_result(sent, each) for each in faults],
    )


async def _play(
    plan: Plan, stack: Stack, traffic: Traffic, on_fault: Callable[[int], None]
) -> tuple[list[Sent], list[Aftermath]]:
    rng, faults = Random(plan.seed), list[Aftermath]()
    control = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True),
        timeout=aiohttp.ClientTimeout(total=_CONTROL_TIMEOUT_S),
    )
    async with control, traffic.flowing():
        rounds = traffic.rounds()
        await anext(rounds)  # It finds the caches cold.
        calm = [turn for _ in range(_CALM_ROUNDS) for turn in await anext(rounds)]
        for name, turn in _schedule(plan.faults, rng):
            on_fault(sent := len(traffic.sent))
            if sent >= plan.requests and len(faults) >= len(plan.faults):
                break
            harm = Harm(name, time.monotonic())
            lasts_s = plan.fault_s * rng.uniform(0.5, 1.5)
            await FAULTS[name](Scene(stack, traffic, control, turn, lasts_s, harm))
            harm.ended_s = time.monotonic()
            recovery_s, rate = await _recovery(stack, traffic, hit_rate(calm), harm.ended_s)
            # After each fault, because the next can kill the replica that holds a leak.
            async with traffic.paused():
                faults.append(Aftermath(harm, recovery_s, rate, await stack.leftovers(control)))
            if faults[-1].leftovers:
                break  # Every later fault would be blamed for them too.
            # Or the next fault would find nothing open.
            await asyncio.sleep(plan.chats / plan.rate_rps / 2)
    return calm, faults


async def _recovery(
    stack: Stack, traffic: Traffic, calm_hit_rate: float, since_s: float
) -> tuple[float | None, float]:
    """Until two rounds in a row had the old hit rate, with every pod and replica in use."""
    rounds = traffic.rounds()
    latest = await anext(rounds)
    while True:
        earlier, latest = latest, await anext(rounds)
        turns, waited_s = earlier + latest, time.monotonic() - since_s
        served = [turn for turn in turns if not turn.error]
        in_use = len({turn.pod for turn in served}), len({turn.door for turn in served})
        if waited_s > MAX_RECOVERY_S:
            return None, hit_rate(turns)
        is_whole = in_use == (len(stack.pods), len(stack.replicas))
        if is_whole and hit_rate(turns) >= calm_hit_rate - MAX_POINTS_LOST:
            return round(waited_s, 1), hit_rate(turns)


def _schedule(names: tuple[str, ...], rng: Random) -> Iterator[tuple[str, int]]:
    first_turns = {name: rng.randrange(1000) for name in names}
    for lap in count():
        for name in rng.sample(names, len(names)):
            yield name, first_turns[name] + lap
