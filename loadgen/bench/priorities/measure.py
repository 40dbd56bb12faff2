"""Priorities and fairness under overload, through real Envoy and the picker, on simulated pods."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np
import uvloop

from loadgen.client import PATHS, Bodies, ClientSettings, Result, Sender, client_session
from loadgen.pod import DEFAULT_MODEL
from loadgen.stack import running_stack, scaled_pod_flags
from loadgen.vocabulary import load_vocabulary
from picker.analysis.sim import Setup, simulate
from picker.analysis.traces import Request, Segment, generate
from picker.extproc import OBJECTIVE_HEADERS, TENANT_HEADERS

MAX_SLOWDOWN = 1.5
MIN_FAIR_SHARE = 0.9
URGENT = "interactive"
# Each tenant's demand under overload, as a share of the fleet's capacity.
DEMANDS = {URGENT: 0.2, "modest": 0.15, "heavy": 0.45, "flood": 1.2}
# A pod's memory takes about this share of the default run to fill.
WARM_UP_SHARE = 1 / 3

_QUEUE_TIMEOUT_S = 10.0
_GRACE_S = _QUEUE_TIMEOUT_S + 5


class Trial(NamedTuple):
    name: str
    load: float  # times the capacity; the urgent tenant sends the same requests in each
    queued: bool


TRIALS = (
    Trial("half capacity", 0.5, queued=True),
    Trial("twice capacity", 2.0, queued=True),
    Trial("twice capacity, no queue", 2.0, queued=False),
)


@dataclass(frozen=True, slots=True)
class Plan:
    pods: int
    duration_s: float
    budget_s: float
    time_scale: float
    seed: int


@dataclass(frozen=True, slots=True)
class TenantFigures:
    """Of the requests sent after the warm-up. Tokens are prompt tokens."""

    requests: int
    shed: int
    failed: int
    asked_tokens_per_s: float
    served_tokens_per_s: float
    fair_tokens_per_s: float  # its due, of all that was served
    ttft_p90_s: float | None  # of those not shed; None if over a tenth were still waiting


@dataclass(frozen=True, slots=True)
class Measured:
    capacity_rps: float
    trials: dict[str, dict[str, TenantFigures]]
    slowdown: float | None
    worst_fair_share: float
    client_late_p99_s: float
    holds: bool
    simulated: bool = True


def measure(plan: Plan, on_trial: Callable[[], None] = lambda: None) -> Measured:
    capacity_rps = capacity(plan.pods)
    pod_flags = scaled_pod_flags(plan.time_scale)
    trials, late_s = {}, []
    for trial in TRIALS:
        sent = traffic(plan, capacity_rps, trial.load)
        with running_stack(plan.pods, pod_flags, _picker_flags(plan, trial)) as (_, picker):
            results = uvloop.run(_play(picker.url, sent, plan))
        trials[trial.name] = figures(sent, results, plan.duration_s)
        late_s += [result.late_s for result in results]
        on_trial()
    calm, overloaded, _ = trials.values()
    before_s, after_s = calm[URGENT].ttft_p90_s, overloaded[URGENT].ttft_p90_s
    slowdown = after_s / before_s if before_s and after_s else None
    shares = [
        t.served_tokens_per_s / t.fair_tokens_per_s
        for t in overloaded.values()
        if t.fair_tokens_per_s
    ]
    worst_share = min(shares, default=0.0)
    is_sound = not any(t.failed for t in (*calm.values(), *overloaded.values()))
    is_protected = (slowdown or math.inf) <= MAX_SLOWDOWN and not overloaded[URGENT].shed
    holds = is_sound and is_protected and worst_share >= MIN_FAIR_SHARE
    late_p99_s = float(np.percentile(late_s, 99))
    return Measured(capacity_rps, trials, slowdown, worst_share, late_p99_s, holds)


def capacity(pods: int) -> float:
    """Requests a second that the pods finish with work always waiting, by their own model."""
    workload = generate("unshared", rate_rps=100.0 * pods, duration_s=10, pods=pods)
    served = simulate(workload, Setup("round-robin")).served
    ends_s = sorted(each.arrival_s + each.duration_s for each in served)
    steady = ends_s[len(ends_s) // 4 : 3 * len(ends_s) // 4]
    return (len(steady) - 1) / (steady[-1] - steady[0])


def traffic(plan: Plan, capacity_rps: float, load: float) -> list[tuple[str, Request]]:
    """Poisson arrivals of the `unshared` workload's requests, each with its tenant."""
    scale = (load - DEMANDS[URGENT]) / (sum(DEMANDS.values()) - DEMANDS[URGENT])
    sent: list[tuple[str, Request]] = []
    for tenant, demand in DEMANDS.items():
        rate_rps = capacity_rps * demand * (1 if tenant == URGENT else scale)
        random, at_s = Random(f"{tenant} {plan.seed}"), 0.0
        while (at_s := at_s + random.expovariate(rate_rps)) < plan.duration_s:
            prompt = Segment(len(sent), random.randint(1500, 4500))
            sent.append((tenant, Request(at_s, (prompt,), random.randint(100, 300))))
    return sorted(sent, key=lambda each: each[1].arrival_s)


def figures(
    sent: list[tuple[str, Request]], results: list[Result], duration_s: float
) -> dict[str, TenantFigures]:
    from_s = WARM_UP_SHARE * duration_s
    scored: dict[str, list[Result]] = {tenant: [] for tenant in DEMANDS}
    asked, served = dict.fromkeys(DEMANDS, 0.0), dict.fromkeys(DEMANDS, 0.0)
    for (tenant, request), result in zip(sent, results, strict=True):
        tokens_per_s = request.prompt_tokens / (duration_s - from_s)
        if request.arrival_s >= from_s:
            scored[tenant].append(result)
            asked[tenant] += tokens_per_s
        # By when it was served, as the queue's last requests leave after the overload has ended.
        if result.ttft_s is not None and from_s <= request.arrival_s + result.ttft_s < duration_s:
            served[tenant] += tokens_per_s
    fair = fair_shares(asked, sum(served.values()))
    return {
        tenant: TenantFigures(
            len(own),
            sum(result.error == "HTTP 429" for result in own),
            sum(result.error not in (None, "HTTP 429") for result in own),
            *(asked[tenant], served[tenant], fair[tenant]),
            _p90(result.ttft_s or math.inf for result in own if result.error is None),
        )
        for tenant, own in scored.items()
    }


def fair_shares(asked: dict[str, float], total: float) -> dict[str, float]:
    """The urgent tenant first. The rest evenly, with what one does not ask for going to others."""
    shares = {URGENT: min(asked[URGENT], total)}
    for tenant in sorted(asked.keys() - {URGENT}, key=asked.__getitem__):
        even = (total - sum(shares.values())) / (len(asked) - len(shares))
        shares[tenant] = min(asked[tenant], even)
    return shares


def _p90(values: Iterable[float]) -> float | None:
    ordered = sorted(values)
    found = ordered[math.ceil(0.9 * len(ordered)) - 1] if ordered else math.inf
    return found if found < math.inf else None


def _picker_flags(plan: Plan, trial: Trial) -> list[str]:
    queue = [
        f"--queue-budget={plan.budget_s / plan.time_scale}",
        f"--queue-timeout={_QUEUE_TIMEOUT_S / plan.time_scale}",
        f"--priorities={URGENT}=1",
    ]
    return ["--trust-client-headers", *(queue if trial.queued else ())]


async def _play(url: str, sent: list[tuple[str, Request]], plan: Plan) -> list[Result]:
    """Requests that are still open a little after the last has left are cut off."""
    settings, results = ClientSettings(time_scale=plan.time_scale), []
    bodies = Bodies(
        load_vocabulary(None), model=DEFAULT_MODEL, api=settings.api, streamed=True, seed=plan.seed
    )
    async with AsyncExitStack() as stack:
        senders = {}
        for tenant in DEMANDS:
            session = await stack.enter_async_context(client_session(settings))
            session.headers.update({TENANT_HEADERS[0]: tenant, OBJECTIVE_HEADERS[0]: tenant})
            senders[tenant] = Sender(session, url + PATHS[settings.api], settings, lambda _: None)
        group = await stack.enter_async_context(asyncio.TaskGroup())
        tasks, start_s = [], time.monotonic()
        for tenant, request in sent:
            body, due_s = bodies.make(request), start_s + request.arrival_s / plan.time_scale
            await asyncio.sleep(due_s - time.monotonic())
            results.append(Result(request.arrival_s))
            tasks.append(group.create_task(senders[tenant].send(body, due_s, results[-1])))
            await asyncio.sleep(0)  # let it leave before the next body is made
        if tasks:
            await asyncio.wait(tasks, timeout=_GRACE_S / plan.time_scale)
        for task in tasks:
            task.cancel()
    return results
