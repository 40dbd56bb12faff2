"""The pool's traffic rules, from InferenceObjectives and InferenceModelRewrites if installed."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from picker.core import RewriteRule, Rewrites, TrafficRules
from picker.discovery.kubernetes.api import Connection, Refused
from picker.discovery.kubernetes.informer import DEFAULT_TIMING, Informer, Query, Timing
from picker.discovery.kubernetes.objects import Resource
from picker.tasks import supervise

# Where both are installed, the first is used alone.
_APIS = ("llm-d.ai/v1alpha2", "inference.networking.x-k8s.io/v1alpha2")
_LOOK_AGAIN_S = 30.0
_MAX_WEIGHT = 1_000_000

_log = logging.getLogger(__name__)


class _PoolRef(Struct, frozen=True):
    name: str = ""


class _ObjectiveSpec(Struct, frozen=True, rename="camel"):
    pool_ref: _PoolRef = _PoolRef()
    priority: int | None = None


class _Objective(Resource, frozen=True):
    spec: _ObjectiveSpec = _ObjectiveSpec()


class _ModelMatch(Struct, frozen=True):
    value: str = ""


class _Match(Struct, frozen=True):
    model: _ModelMatch = _ModelMatch()


class _Target(Struct, frozen=True, rename="camel"):
    model_rewrite: str = ""
    weight: int | None = None


class _Rule(Struct, frozen=True):
    matches: tuple[_Match, ...] | None = None
    targets: tuple[_Target, ...] | None = None


class _RewriteSpec(Struct, frozen=True, rename="camel"):
    pool_ref: _PoolRef = _PoolRef()
    rules: tuple[_Rule, ...] | None = None


class _Rewrite(Resource, frozen=True):
    spec: _RewriteSpec = _RewriteSpec()


_Dated = tuple[str, str, tuple[RewriteRule, ...]]


class RuleWatcher:
    def __init__(
        self,
        pool_name: str,
        namespace: str,
        kubeconfig: Path | None,
        timing: Timing = DEFAULT_TIMING,
        look_again_s: float = _LOOK_AGAIN_S,
    ) -> None:
        self._pool_name = pool_name
        self._namespace = namespace
        self._kubeconfig = kubeconfig
        self._timing = timing
        self._look_again_s = look_again_s
        self._unknown = {"inferenceobjectives", "inferencemodelrewrites"}
        self.rules = TrafficRules()

    @property
    def settled(self) -> bool:
        """Each kind has been listed, or found to be out of reach."""
        return not self._unknown

    async def run(self) -> None:
        objectives = self._follow(
            "inferenceobjectives", _Objective, self._priority, self._set_priorities
        )
        rewrites = self._follow("inferencemodelrewrites", _Rewrite, self._dated, self._set_rewrites)
        # A fault in one ends the other, so that running this again does not watch twice.
        async with asyncio.TaskGroup() as group:
            group.create_task(objectives)
            group.create_task(rewrites)

    async def _follow(
        self,
        plural: str,
        kind: type[Resource],
        keep: Callable[[Any], Any],
        on_change: Callable[[Mapping[str, Any]], None],
    ) -> None:
        def changed(kept: Mapping[str, Any]) -> None:
            on_change(kept)
            self._unknown.discard(plural)

        path: str | None = None
        watching: asyncio.Task[None] | None = None
        try:
            while True:
                # When the API server cannot say, what we have stands.
                with contextlib.suppress(Exception):
                    if (found := await self._find(plural)) != path or found is None:
                        path = found
                        if watching:
                            watching.cancel()
                        if found is None:
                            changed({})
                        else:
                            query = Query(found, {}, f"{plural} in {self._namespace}", {})
                            informer = Informer(
                                self._kubeconfig, query, kind, keep, changed, self._timing
                            )
                            watching = supervise(informer.run)
                await asyncio.sleep(1 if plural in self._unknown else self._look_again_s)
        finally:
            if watching:
                watching.cancel()
                await asyncio.wait([watching])

    async def _find(self, plural: str) -> str | None:
        async with contextlib.aclosing(await Connection.open(self._kubeconfig)) as connection:
            for api in _APIS:
                path = f"/apis/{api}/namespaces/{self._namespace}/{plural}"
                try:
                    async with connection.get(path, {"limit": 1}, self._timing.list_timeout_s):
                        return path
                except Refused as refusal:
                    if refusal.code not in (403, 404):
                        raise
        if plural in self._unknown:
            _log.info("%s are not installed, or we may not list them: going on without", plural)
        return None

    def _priority(self, objective: _Objective) -> int | None:
        spec = objective.spec
        return spec.priority or 0 if spec.pool_ref.name == self._pool_name else None

    def _dated(self, rewrite: _Rewrite) -> _Dated | None:
        if rewrite.spec.pool_ref.name != self._pool_name:
            return None
        rules = tuple(filter(None, map(_rule_of, rewrite.spec.rules or ())))
        return rewrite.metadata.creation_timestamp or "", rewrite.metadata.name, rules

    def _set_priorities(self, priorities: Mapping[str, int]) -> None:
        self.rules = TrafficRules(dict(priorities), self.rules.rewrites)

    def _set_rewrites(self, dated: Mapping[str, _Dated]) -> None:
        oldest_first = sorted(dated.values(), key=lambda each: each[:2])
        rewrites = Rewrites.of(rule for _, _, rules in oldest_first for rule in rules)
        self.rules = TrafficRules(self.rules.priorities, rewrites)


def _rule_of(rule: _Rule) -> RewriteRule | None:
    """Targets share equally unless any has a weight, and then those with none get nothing."""
    targets = [target for target in rule.targets or () if target.model_rewrite]
    weights = tuple(min(max(target.weight or 0, 0), _MAX_WEIGHT) for target in targets)
    if not targets:
        return None
    return RewriteRule(
        tuple(match.model.value for match in rule.matches or ()),
        tuple(target.model_rewrite for target in targets),
        weights if any(weights) else (1,) * len(targets),
    )
