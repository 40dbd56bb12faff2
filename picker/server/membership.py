"""Keeps the fleet's members in step with the pool: a list, a file or Kubernetes."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from picker.core import TrafficRules
from picker.discovery import PoolMember, parse_endpoints, read_endpoints_file, watch_endpoints_file
from picker.server.settings import Settings
from picker.tasks import supervise

if TYPE_CHECKING:
    from picker.discovery.kubernetes import Discovery, RuleWatcher

_Pool = Mapping[str, PoolMember]
_NO_RULES = TrafficRules()


def written_pool(settings: Settings) -> _Pool | None:
    """The pool of `--endpoints` or `--endpoints-file`, as it is now."""
    if settings.endpoints_file is not None:
        return read_endpoints_file(settings.endpoints_file)
    if settings.endpoints is not None:
        return dict.fromkeys(parse_endpoints(settings.endpoints), PoolMember())
    return None


class Membership:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._discovery: Discovery | None = None
        self._rule_watcher: RuleWatcher | None = None
        self._set_members: Callable[[_Pool], None] = lambda _: None
        self._watcher: asyncio.Task[None] | None = None
        settings.require_pool()
        self.written = written_pool(settings)
        self._started_s = time.monotonic()
        self.known = False
        self.cordoned: frozenset[str] = frozenset()

    def age_s(self) -> float | None:
        """Until the first answer it counts from start-up, so that never syncing shows too."""
        if self._discovery is None:
            return None
        age_s = self._discovery.age_s()
        return time.monotonic() - self._started_s if age_s is None else age_s

    async def start(self, set_members: Callable[[_Pool], None]) -> None:
        self._set_members = set_members
        on_change = self._on_change
        settings = self._settings
        if self.written is not None:
            on_change(self.written)
            if path := settings.endpoints_file:
                self._watcher = supervise(partial(watch_endpoints_file, path, on_change))
            return
        # The Kubernetes client is slow to import, and most of a picker's memory.
        from picker.discovery.kubernetes import Discovery, RuleWatcher

        self._discovery = Discovery(
            on_change,
            # llm-d's charts name a pool beside a selector, where the name is only a label.
            pool_name=None if settings.endpoint_selector else settings.pool_name,
            namespace=settings.pool_namespace,
            pool_group=settings.pool_group,
            selector=settings.endpoint_selector,
            target_ports=settings.target_ports,
            kubeconfig=settings.kubeconfig,
        )
        await self._discovery.start()
        if settings.pool_name and not settings.shadow:
            namespace = self._discovery.namespace
            self._rule_watcher = RuleWatcher(settings.pool_name, namespace, settings.kubeconfig)
            self._watcher = supervise(self._rule_watcher.run)

    def follow(self, endpoints: Iterable[str]) -> None:
        """Takes up a reloaded list of endpoints, whose names have been resolved."""
        self.written = dict.fromkeys(endpoints, PoolMember())
        self._on_change(self.written)

    def rules(self) -> TrafficRules:
        return self._rule_watcher.rules if self._rule_watcher else _NO_RULES

    @property
    def rules_known(self) -> bool:
        return self._rule_watcher is None or self._rule_watcher.settled

    def _on_change(self, pool: _Pool) -> None:
        self.cordoned = frozenset(pod for pod, member in pool.items() if member.cordoned)
        self._set_members(pool)
        self.known = True

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        if self._discovery:
            await self._discovery.close()
