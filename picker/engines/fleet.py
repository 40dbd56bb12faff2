"""Turns the pool's members into observations. Runs on the event loop that owns the router."""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import aiohttp
import msgspec
import zmq

from picker.core import Observation, PodAdded, PodRemoved, address_of
from picker.discovery import PoolMember
from picker.engines.events import Sockets, engine_of
from picker.engines.hosts import arrange_host
from picker.engines.intervals import Pace
from picker.engines.pod_api import PodApi
from picker.engines.pod_watcher import PodWatcher
from picker.engines.status import PodStatus
from picker.errors import InputError
from picker.faults import note_fault, surviving

# Pods that dial us retry every 0.1 to 0.2 s, and say nothing until they have an event.
_DIAL_IN_S = 0.3
_BIND_ADDRESS = re.compile(r"(?:tcp://)?(\[[^\]]+\]|[^:/\s]*):([0-9]{1,5})")

_log = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        observe: Callable[[Observation], None],
        *,
        api_key: str | None = None,
        kv_events_port: int | None = None,
        kv_events_bind: str | None = None,
    ) -> None:
        if kv_events_port is not None and not 0 < kv_events_port < 65536:
            raise InputError(f"--kv-events-port must be from 1 to 65535, not {kv_events_port}")
        self._session = session
        self._observer = observe
        self._api_key = api_key
        self._port = kv_events_port
        self._bind = kv_events_bind
        self._bound_at: float | None = None
        self._sockets = Sockets()
        self._members: dict[str, PodWatcher] = {}
        self._on_host: dict[str, list[PodWatcher]] = {}
        self._stopping: set[asyncio.Task[None]] = set()
        self._pace = Pace()
        self._refusing: frozenset[str] = frozenset()
        self._changed_hosts: set[str] = set()
        self._holding_events = False
        self._has_heard_stranger = False

    async def start(self) -> None:
        if self._bind is None:
            return
        match = _BIND_ADDRESS.fullmatch(self._bind.strip())
        if match is None or not 0 < int(match[2]) < 65536:
            raise InputError(f"--kv-events-bind {self._bind!r} is not host:port")
        host = {"": "*", "localhost": "127.0.0.1"}.get(match[1], match[1])
        socket = self._sockets.open(zmq.SUB, self._receive_pushed, ipv6=host.startswith("["))
        try:
            socket.bind(f"tcp://{host}:{match[2]}")
        except zmq.ZMQError as error:
            self._sockets.close(socket)
            cause = zmq.strerror(error.errno or 0)
            raise InputError(f"--kv-events-bind cannot listen on {self._bind}: {cause}") from None
        self._bound_at = time.monotonic()

    def set_members(self, wanted: Mapping[str, PoolMember]) -> None:
        self._pace.pods = len(wanted)
        for pod, member in list(self._members.items()):
            # A new pod on an old address inherits nothing.
            if pod not in wanted or wanted[pod].identity != member.listing.identity:
                self._remove(member)
        for pod, listing in wanted.items():
            if pod not in self._members:
                self._observe(PodAdded(pod))
                self._members[pod] = self._watch(pod, listing)
            member = self._members[pod]
            if listing.rank != member.listing.rank:
                self._on_layout(member)
            member.listing = listing
            member.ranks.set_role(listing.role)
        on_host = defaultdict(list)
        for member in self._members.values():
            on_host[member.host].append(member)
        self._on_host = dict(on_host)

    @property
    def probed(self) -> bool:
        if self._bound_at is not None and time.monotonic() - self._bound_at < _DIAL_IN_S:
            return False
        return not self._changed_hosts and all(member.probed for member in self._members.values())

    def refusing(self) -> frozenset[str]:
        """The pods whose last scrape could not connect. The same object until that changes."""
        return self._refusing

    def scrape_now(self, pod: str) -> None:
        """For when a request to it has failed. Any number of calls make few reads."""
        if member := self._members.get(address_of(pod)):
            member.hurry()

    def status(self) -> dict[str, PodStatus]:
        return {
            pod: member.status(pod)
            for member in self._members.values()
            for pod in member.ranks.names
        }

    def events_behind_s(self) -> float:
        return self._sockets.behind_s()

    def hold_events(self) -> None:
        """Pods added from now on are heard, but nothing is applied until each is resumed."""
        self._holding_events = True

    def event_position(self, pod: str) -> bytes | None:
        member = self._member_with(pod)
        return None if member is None else msgspec.msgpack.encode(member.position(pod))

    def resume_events(self, pod: str, position: bytes | None) -> bool:
        """Follows on from another replica's position. If that fails, the pod's cache is cleared."""
        member = self._member_with(pod)
        return member is not None and member.resume(pod, position)

    def release_events(self) -> None:
        self._holding_events = False
        for member in self._members.values():
            member.events.release()

    async def close(self) -> None:
        tasks = self._stopping.union(*(member.stop() for member in self._members.values()))
        self._members, self._on_host = {}, {}
        await asyncio.gather(*tasks, return_exceptions=True)
        self._sockets.close_all()

    def _member_with(self, pod: str) -> PodWatcher | None:
        member = self._members.get(address_of(pod))
        return member if member is not None and pod in member.ranks.names else None

    def _watch(self, pod: str, listing: PoolMember) -> PodWatcher:
        def observe(observation: Observation) -> None:
            # A removed member's sockets stay open until its tasks have unwound.
            if self._members.get(pod) is member:
                self._observe(observation)

        member = PodWatcher(
            PodApi(self._session, pod, self._api_key),
            listing,
            self._sockets,
            self._pace,
            observe,
            on_layout=self._on_layout,
            on_refusal=self._find_refusing,
            hold_events=self._holding_events,
        )
        return member

    def _remove(self, member: PodWatcher) -> None:
        del self._members[member.pod]
        for task in member.stop():
            self._stopping.add(task)
            task.add_done_callback(self._stopping.discard)
        for pod in reversed(member.ranks.names):
            self._observe(PodRemoved(pod))
        self._on_layout(member)
        if member.scraper.refusing:
            self._find_refusing()

    def _observe(self, observation: Observation) -> None:
        try:
            self._observer(observation)
        except Exception as error:
            note_fault(error, f"taking in {type(observation).__name__}")

    def _find_refusing(self) -> None:
        members = (member for member in self._members.values() if member.scraper.refusing)
        refusing = frozenset(pod for member in members for pod in member.ranks.names)
        if refusing != self._refusing:
            self._refusing = refusing

    def _on_layout(self, member: PodWatcher) -> None:
        """Many pods of one host answer at once, and are arranged together."""
        if not self._changed_hosts:
            asyncio.get_running_loop().call_soon(self._arrange)
        self._changed_hosts.add(member.host)

    def _arrange(self) -> None:
        hosts, self._changed_hosts = self._changed_hosts, set()
        for host in hosts:
            members = self._on_host.get(host, [])
            with surviving("arranging a host's ranks and event ports"):
                arrange_host(members, self._port, pods_dial=self._bind is not None)
        if self._refusing:
            self._find_refusing()

    def _receive_pushed(self, frames: list[bytes]) -> None:
        member = self._named_by(frames[0])
        if member is not None:
            engine = engine_of(frames[-1])
            self._port_of(engine, member).events.receive_pushed(engine, frames)
        elif not self._has_heard_stranger:
            self._has_heard_stranger = True
            _log.warning(
                "ignoring KV events whose topic names no single pod of the pool: "
                "set the topic to kv@ip:port@model"
            )

    def _port_of(self, engine: int | None, named: PodWatcher) -> PodWatcher:
        """A server with a port for each rank has one topic for them all."""
        if named.port_rank is not None and engine not in named.ranks.engines:
            for other in self._on_host[named.host]:
                if other.listing.identity == named.listing.identity and (
                    other.port_rank is not None and engine in other.ranks.engines
                ):
                    return other
        return named

    def _named_by(self, topic: bytes) -> PodWatcher | None:
        scheme, _, rest = topic.decode(errors="replace").partition("@")
        name = rest.partition("@")[0].lower()
        if scheme != "kv":
            return None
        if name in self._members:
            return self._members[name]
        if len(alone := self._on_host.get(name.strip("[]"), [])) == 1:
            return alone[0]
        host, _, port = name.rpartition(":")  # `$(POD_IP):8000` leaves IPv6 without brackets.
        return self._members.get(f"[{host}]:{port}")
