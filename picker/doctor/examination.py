"""`picker doctor`: watches the pool as the server would, tries each pod, and proves one hit."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from random import Random
from typing import Final, TypeAlias

import aiohttp
from msgspec import Struct

from picker.core import Fact, ModelsListed, PodRemoved, Router, address_of
from picker.discovery import PoolMember
from picker.doctor.checks import check_pod
from picker.doctor.facts import Hit, PodFacts
from picker.doctor.findings import Finding, of_severity
from picker.doctor.pool_checks import EMPTY_POOL, ROUTED_BY_LOAD, UNKNOWN_POOL
from picker.doctor.survey import Survey
from picker.doctor.trial import PodClient, Trial, until
from picker.engines import Fleet
from picker.prompts import PromptReader

WatchPool: TypeAlias = Callable[[Callable[[Mapping[str, PoolMember]], None]], Awaitable[None]]

# Long enough for the scrapes to stop showing our own test requests as load.
_ROUTING_WAIT_S: Final = 3.0


class Diagnosis(Struct, frozen=True):
    """The result of `picker doctor`, and the shape of its JSON."""

    ok: bool
    findings: list[Finding]
    advice: list[Finding]
    pods: list[PodFacts]
    hit: Hit | None  # Proven from end to end.


class Examination:
    """One run of `picker doctor`, with a router, a fleet and a prompt reader of its own."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        *,
        timeout_s: float,
        api_key: str | None = None,
        tokenizer: str | None = None,
        kv_events_port: int | None = None,
        kv_events_replay_port: int | None = None,
        kv_events_bind: str | None = None,
    ) -> None:
        self._router = Router(Random())
        self._reader = PromptReader(session, tokenizer=tokenizer, api_key=api_key)
        self._fleet = Fleet(
            session,
            self._observe,
            api_key=api_key,
            kv_events_port=kv_events_port,
            kv_events_replay_port=kv_events_replay_port,
            kv_events_bind=kv_events_bind,
        )
        self._client = PodClient(session, api_key, timeout_s)
        self._timeout_s = timeout_s
        self._survey = Survey(self._router, self._fleet, self._reader)
        self._pool_is_known = False

    async def run(self, watch_pool: WatchPool) -> Diagnosis:
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self._reader.close)
            cleanup.push_async_callback(self._fleet.close)
            await self._fleet.start()
            await watch_pool(self._set_members)
            if not await until(lambda: self._pool_is_known, self._timeout_s):
                return _diagnosis([UNKNOWN_POOL], [], None)
            if not self._router.pods:
                return _diagnosis([EMPTY_POOL], [], None)
            await until(lambda: self._fleet.probed, float("inf"))  # The fleet bounds this itself.
            await until(lambda: self._reader.settled, self._timeout_s)
            return await self._examine()

    def _set_members(self, pool: Mapping[str, PoolMember]) -> None:
        """Only the first answer counts, so that the report is of one pool."""
        if not self._pool_is_known:
            self._pool_is_known = True
            self._fleet.set_members(pool)

    def _observe(self, fact: Fact) -> None:
        self._router.observe(fact, time.monotonic())
        match fact:
            case ModelsListed():
                self._reader.set_pod(address_of(fact.pod), fact.models)
            case PodRemoved() if fact.pod == address_of(fact.pod):
                self._reader.remove_pod(fact.pod)

    async def _examine(self) -> Diagnosis:
        before = {facts.endpoint: (status, facts) for _, status, facts in self._survey.take()}
        trials = await self._try_all([facts for _, facts in before.values()])
        good = [trial for trial in trials.values() if _is_proof(trial.hit)]
        home = await self._route_a_repeat(good, list(trials.values())) if good else None
        pods = []
        for _, status, facts in self._survey.take():
            if facts.endpoint not in before:
                continue
            earlier, _ = before[facts.endpoint]
            facts.lost_batches = status.bad_frames + status.lost_batches - earlier.lost_batches
            if trial := trials.get(facts.endpoint):
                # With no connection, the batches came by replay.
                heard = status.events_connected and status.event_batches > earlier.event_batches
                _add_trial(facts, trial, heard=heard)
            pods.append(facts)
        findings = [finding for facts in pods for finding in check_pod(facts)]
        if good and home is None:
            findings.append(ROUTED_BY_LOAD)
        return _diagnosis(findings, pods, home.hit if home and _is_proof(home.hit) else None)

    async def _try_all(self, pods: list[PodFacts]) -> dict[str, Trial]:
        """All at once, so that any number of hanging pods cost one timeout."""
        models = {address: model for model in self._reader.models for address in model.pods}
        trials = {}
        for facts in pods:
            name = facts.endpoint
            model = models.get(address_of(name))
            if model and facts.answers and not facts.unsupported_split:
                trials[name] = Trial(self._client, self._router, self._reader, facts, model)
        await asyncio.gather(*(trial.run() for trial in trials.values()))
        return trials

    async def _route_a_repeat(self, good: list[Trial], trials: list[Trial]) -> Trial | None:
        """Repeats a prompt that the router, given all working pods, sends to its holder."""

        def routed_home() -> Trial | None:
            for trial in good:
                rivals = {each.pod for each in trials if each.model is trial.model and each.hit}
                if trial.is_routed_home(rivals):
                    return trial
            return None

        await until(routed_home, _ROUTING_WAIT_S)
        if trial := routed_home():
            await trial.repeat()
        return trial


def _is_proof(hit: Hit | None) -> bool:
    return bool(hit and hit.indexed and hit.predicted_tokens and hit.cached_tokens)


def _add_trial(facts: PodFacts, trial: Trial, *, heard: bool) -> None:
    facts.request_fault, facts.hit, facts.stream_usage = trial.fault, trial.hit, trial.stream_usage
    if trial.hit is None or facts.prefix_caching is False:
        return
    facts.reports_cached_tokens = trial.hit.cached_tokens is not None
    if not (heard or facts.events_fault or facts.refused_event_ports):
        facts.events = "silent"


def _diagnosis(findings: list[Finding], pods: list[PodFacts], hit: Hit | None) -> Diagnosis:
    problems = of_severity(findings, "problem")
    return Diagnosis(not problems, problems, of_severity(findings, "advice"), pods, hit)
