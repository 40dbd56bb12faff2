"""The watch on the whole pool. It runs on the event loop that owns the router."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping
from functools import partial

import aiohttp

from picker.core import PodAdded, PodRemoved, Router, address_of
from picker.discovery import PoolMember
from picker.engines.engine import Engine
from picker.engines.events import Observe, Sockets, accept_publishers, deliver
from picker.engines.hosts import arrange_host
from picker.engines.intervals import Intervals
from picker.engines.pod_api import PodApi
from picker.engines.pod_watcher import PodWatcher
from picker.engines.ranks import Ranks
from picker.engines.registry import DEFAULT_ENGINE, OWN_PATHS
from picker.engines.status import PodStatus
from picker.errors import InputError
from picker.faults import surviving
from picker.sockets import bound_socket
from picker.tasks import supervise

# Pods that dial us retry every 0.1 to 0.2 s, and say nothing until they have an event.
_DIAL_IN_S = 0.3
_BIND_ADDRESS = re.compile(r"(?:tcp://)?(\[[^\]]+\]|[^:/\s]*):([0-9]{1,5})")
_BIND_HOSTS = {"": "0.0.0.0", "*": "0.0.0.0", "localhost": "127.0.0.1"}

_log = logging.getLogger(__name__)


class Fleet:
    """The watchers of all pods. Whatever they learn goes to `observe`."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        observe: Observe,
        *,
        api_key: str | None = None,
        kv_events_port: int | None = None,
        kv_events_replay_port: int | None = None,
        kv_events_bind: str | None = None,
    ) -> None:
        if kv_events_port is not None and not 0 < kv_events_port < 65536:
            raise InputError(f"--kv-events-port must be from 1 to 65535, not {kv_events_port}")
        self._session = session
        self._observe_event = observe  # Streams call it directly, and catch its faults themselves.
        self._observe = partial(deliver, observe)
        self._api_key = api_key
        self._port = kv_events_port
        self._replay_port = kv_events_replay_port
        self._bind = kv_events_bind
        self._bound_at: float | None = None
        self._accepting: asyncio.Task[None] | None = None
        self._sockets = Sockets()
        self._watchers: dict[str, PodWatcher] = {}
        self._on_host: dict[str, list[PodWatcher]] = {}
        self._by_engine: list[tuple[Engine, tuple[str, ...]]] | None = None  # Cached.
        self._stopping: set[asyncio.Task[None]] = set()
        self._intervals = Intervals()
        self._refusing: frozenset[str] = frozenset()
        self._changed_hosts: set[str] = set()
        self._holding_events = False
        self._logged_unknown_topic = False

    async def start(self) -> None:
        if self._bind is None:
            return
        match = _BIND_ADDRESS.fullmatch(self._bind.strip())
        if match is None or not 0 < int(match[2]) < 65536:
            raise InputError(f"--kv-events-bind {self._bind!r} is not host:port")
        host = _BIND_HOSTS.get(match[1], match[1].strip("[]"))
        listener = bound_socket("--kv-events-bind", host, int(match[2]))
        accepting = partial(accept_publishers, listener, self._sockets, self._receive_pushed)
        self._accepting = supervise(accepting)
        self._accepting.add_done_callback(lambda _: listener.close())
        self._bound_at = time.monotonic()

    def pace_events_by(self, router: Router) -> None:
        """Lets KV events wait until this router looks a prompt up, or has a prefill open."""
        router.index.feed = self._sockets
        self._sockets.is_awaited = lambda: router.index.pending_prompts > 0

    def set_members(self, wanted: Mapping[str, PoolMember]) -> None:
        self._intervals.pods = len(wanted)
        for pod, watcher in list(self._watchers.items()):
            # A new pod on an old address inherits nothing.
            if pod not in wanted or wanted[pod].identity != watcher.listing.identity:
                self._remove(watcher)
        for pod, listing in wanted.items():
            if pod not in self._watchers:
                self._observe(PodAdded(pod))
                api = PodApi(self._session, pod, self._api_key)
                api.on_engine_change = self._forget_engines
                self._watchers[pod] = PodWatcher(
                    api,
                    listing,
                    Ranks(pod, self._observe),
                    self._sockets,
                    self._intervals,
                    self._observe_event,
                    on_layout=self._on_layout,
                    on_refusal=self._find_refusing,
                    hold_events=self._holding_events,
                )
            watcher = self._watchers[pod]
            if listing.rank != watcher.listing.rank:
                self._on_layout(watcher)
            watcher.listing = listing
            watcher.ranks.set_role(listing.role)
        self._forget_engines()
        self._on_host = {}
        for watcher in self._watchers.values():
            self._on_host.setdefault(watcher.host, []).append(watcher)

    @property
    def probed(self) -> bool:
        if self._bound_at is not None and time.monotonic() - self._bound_at < _DIAL_IN_S:
            return False
        return not self._changed_hosts and all(
            watcher.probed for watcher in self._watchers.values()
        )

    def refusing(self) -> frozenset[str]:
        """The pods that take no connection, or that we cannot drive. One object until a change."""
        return self._refusing

    def engine_of(self, pod: str) -> Engine:
        watcher = self._watchers.get(address_of(pod))
        return watcher.engine if watcher else DEFAULT_ENGINE

    def any_puts_high_priority_first(self) -> bool:
        return any(engine.high_priority_first for engine, _ in self._engines())

    def is_unsupported(self, pod: str) -> bool:
        """Whether it is half of a prefill/decode pair that we cannot drive."""
        watcher = self._watchers.get(address_of(pod))
        return watcher is not None and watcher.unsupported_split

    def serving(self, path: str) -> tuple[str, ...] | None:
        """The addresses whose engine has this route of its own. None if any pod will do."""
        if path not in OWN_PATHS:
            return None
        able = sum((pods for engine, pods in self._engines() if path in engine.own_paths), ())
        return able if 0 < len(able) < len(self._watchers) else None

    def scrape_now(self, pod: str) -> None:
        """Reads a pod early, after a request to it has failed. Many calls make few reads."""
        if watcher := self._watchers.get(address_of(pod)):
            watcher.poll_soon()

    def status(self) -> dict[str, PodStatus]:
        return {
            pod: watcher.status(pod)
            for watcher in self._watchers.values()
            for pod in watcher.ranks.names
        }

    def events_behind_s(self) -> float:
        return self._sockets.behind_s()

    def hold_events(self) -> None:
        """Pods added from now on are heard, but nothing is applied until each is resumed."""
        self._holding_events = True

    def event_position(self, pod: str) -> bytes | None:
        """How far a pod's events have been applied, for a replica that is handed its cache."""
        self._sockets.wake()  # That replica may have subscribed after those that wait here.
        watcher = self._watcher_of(pod)
        return None if watcher is None else watcher.position(pod)

    def resume_events(self, pod: str, position: bytes | None) -> bool:
        """Follows on from another replica's position. If that fails, the pod's cache is cleared."""
        self._sockets.wake()  # Read later, a batch from long before it would look like a restart.
        watcher = self._watcher_of(pod)
        return watcher is not None and watcher.resume(pod, position)

    def release_events(self) -> None:
        self._holding_events = False
        for watcher in self._watchers.values():
            watcher.events.release()

    async def close(self) -> None:
        tasks = self._stopping.union(*(watcher.stop() for watcher in self._watchers.values()))
        self._watchers, self._on_host = {}, {}
        if self._accepting is not None:
            self._accepting.cancel()
            tasks.add(self._accepting)
        await asyncio.gather(*tasks, return_exceptions=True)
        self._sockets.close()

    def _engines(self) -> list[tuple[Engine, tuple[str, ...]]]:
        """Each engine in the pool, with its addresses, so that no request loops over the pods."""
        if self._by_engine is None:
            watchers = self._watchers.values()
            self._by_engine = [
                (engine, tuple(each.pod for each in watchers if each.engine.name == name))
                for name, engine in {each.engine.name: each.engine for each in watchers}.items()
            ]
        return self._by_engine

    def _forget_engines(self) -> None:
        self._by_engine = None

    def _watcher_of(self, pod: str) -> PodWatcher | None:
        watcher = self._watchers.get(address_of(pod))
        return watcher if watcher is not None and pod in watcher.ranks.names else None

    def _remove(self, watcher: PodWatcher) -> None:
        del self._watchers[watcher.pod]
        for task in watcher.stop():
            self._stopping.add(task)
            task.add_done_callback(self._stopping.discard)
        for pod in reversed(watcher.ranks.names):
            self._observe(PodRemoved(pod))
        self._on_layout(watcher)
        if watcher.refusing:
            self._find_refusing()

    def _find_refusing(self) -> None:
        watchers = (watcher for watcher in self._watchers.values() if watcher.refusing)
        refusing = frozenset(pod for watcher in watchers for pod in watcher.ranks.names)
        if refusing != self._refusing:
            self._refusing = refusing

    def _on_layout(self, watcher: PodWatcher) -> None:
        """Defers arranging the pod's host, since many of its pods may answer at once."""
        if not self._changed_hosts:
            asyncio.get_running_loop().call_soon(self._arrange)
        self._changed_hosts.add(watcher.host)

    def _arrange(self) -> None:
        hosts, self._changed_hosts = self._changed_hosts, set()
        for host in hosts:
            watchers = self._on_host.get(host, [])
            with surviving("arranging a host's ranks and event ports"):
                arrange_host(
                    watchers, self._port, self._replay_port, pods_dial=self._bind is not None
                )
        if self._refusing:
            self._find_refusing()

    def _receive_pushed(self, frames: list[bytes]) -> None:
        watcher = self._named_by(frames[0])
        if watcher is not None:
            dp_rank = watcher.engine.dp_rank_of(frames)
            self._port_of(dp_rank, watcher).events.receive_pushed(dp_rank, frames)
        elif not self._logged_unknown_topic:
            self._logged_unknown_topic = True
            _log.warning(
                "ignoring KV events whose topic names no single pod of the pool: "
                "set the topic to kv@ip:port@model"
            )

    def _port_of(self, dp_rank: int | None, named: PodWatcher) -> PodWatcher:
        """The rank's own watcher: a server with a port for each rank has one topic for them all."""
        if named.port_rank is not None and dp_rank not in named.ranks.dp_ranks:
            for other in self._on_host[named.host]:
                if other.listing.identity == named.listing.identity and (
                    other.port_rank is not None and dp_rank in other.ranks.dp_ranks
                ):
                    return other
        return named

    def _named_by(self, topic: bytes) -> PodWatcher | None:
        scheme, _, rest = topic.decode(errors="replace").partition("@")
        name = rest.partition("@")[0].lower()
        if scheme != "kv":
            return None
        if name in self._watchers:
            return self._watchers[name]
        if len(alone := self._on_host.get(name.strip("[]"), [])) == 1:
            return alone[0]
        host, _, port = name.rpartition(":")  # `$(POD_IP):8000` leaves IPv6 without brackets.
        return self._watchers.get(f"[{host}]:{port}")
