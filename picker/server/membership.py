"""Keeps the fleet's members in step with the pool: a list, a file or Kubernetes."""

import asyncio
import gc
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from picker.core import TrafficRules
from picker.discovery import (
    START_UP_WAIT_S,
    NamedPool,
    PoolMember,
    parse_endpoints,
    read_endpoints_file,
    watch_endpoints_file,
)
from picker.server.settings import Settings
from picker.tasks import supervise

if TYPE_CHECKING:
    from picker.discovery.kubernetes import Discovery, RuleWatcher

_Pool = Mapping[str, PoolMember]
_NO_RULES = TrafficRules()
# A collection walks the whole pool, so it waits until this share of the pool has left.
_DEPARTED_SHARE = 0.25
UNWIND_S = 1.0  # For a departed pod's tasks to end, and its sockets to close.


def written_pool(settings: Settings, *, needs_every_name: bool = True) -> _Pool | None:
    """The pods of `--endpoints` or `--endpoints-file`, as they are now."""
    named = _named_pool(settings, 0 if needs_every_name else START_UP_WAIT_S)
    if named is None:
        return None
    named.close()
    if needs_every_name:
        named.require_every_name()
    return named.pods


def _named_pool(settings: Settings, wait_s: float) -> NamedPool | None:
    if settings.endpoints_file is not None:
        named = NamedPool(read_endpoints_file(settings.endpoints_file))
    elif settings.endpoints is not None:
        named = NamedPool(dict.fromkeys(parse_endpoints(settings.endpoints), PoolMember()))
    else:
        return None
    named.resolve(wait_s)
    return named


class Departures:
    """Runs the garbage collector after pods have left.

    A pod's watcher, event streams and tasks refer to one another, so only a full collection frees
    them. Python times those by allocations, and can let hundreds of pods leave between two.
    """

    def __init__(self) -> None:
        self._members: set[tuple[str, str | None]] = set()
        self._departed = 0
        self._timer: asyncio.TimerHandle | None = None

    def note(self, pool: _Pool) -> None:
        # A new pod can take an old address.
        before, self._members = self._members, {(pod, each.identity) for pod, each in pool.items()}
        self._departed += len(before - self._members)
        if self._departed > _DEPARTED_SHARE * len(pool) and self._timer is None:
            self._departed = 0
            self._timer = asyncio.get_running_loop().call_later(UNWIND_S, self._collect)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _collect(self) -> None:
        self._timer = None
        gc.collect()


class Membership:
    def __init__(self, settings: Settings, *, needs_every_name: bool = False) -> None:
        """Blocks while it looks up host names. Unless it needs them all, the rest join later."""
        self._settings = settings
        self._discovery: Discovery | None = None
        self._rule_watcher: RuleWatcher | None = None
        self._set_members: Callable[[_Pool], None] = lambda _: None
        self._watchers: list[asyncio.Task[None]] = []
        self._departures = Departures()
        settings.require_pool()
        self._named = _named_pool(settings, 0 if needs_every_name else START_UP_WAIT_S)
        if self._named and needs_every_name:
            self._named.require_every_name()
        self._started_s = time.monotonic()
        self.known = False
        self.cordoned: frozenset[str] = frozenset()

    @property
    def written(self) -> _Pool | None:
        """The pods of a list or a file."""
        return self._named.pods if self._named else None

    @property
    def unresolved_names(self) -> tuple[str, ...]:
        return self._named.unresolved if self._named else ()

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
        if named := self._named:
            on_change(named.pods)
            self._watchers.append(supervise(partial(named.follow, on_change)))
            if path := settings.endpoints_file:
                self._watchers.append(supervise(partial(watch_endpoints_file, path, named.rewrite)))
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
            self._watchers.append(supervise(self._rule_watcher.run))

    def follow(self, endpoints: Iterable[str]) -> None:
        """Takes up a reloaded list of endpoints."""
        if self._named:
            self._named.rewrite(dict.fromkeys(endpoints, PoolMember()))

    def rules(self) -> TrafficRules:
        return self._rule_watcher.rules if self._rule_watcher else _NO_RULES

    @property
    def rules_known(self) -> bool:
        return self._rule_watcher is None or self._rule_watcher.settled

    def _on_change(self, pool: _Pool) -> None:
        self.cordoned = frozenset(pod for pod, member in pool.items() if member.cordoned)
        self._set_members(pool)
        self._departures.note(pool)
        self.known = True

    async def close(self) -> None:
        self._departures.close()
        for watcher in self._watchers:
            watcher.cancel()
            await asyncio.wait([watcher])
        if self._named:
            self._named.close()
        if self._discovery:
            await self._discovery.close()
