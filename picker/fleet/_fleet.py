"""Turns the pool's members into observations. Runs on the event loop that owns the router."""

import asyncio
import logging
import re
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping

import aiohttp
import zmq
from msgspec.structs import replace

from picker._errors import InputError
from picker.core._observations import Observation, PodAdded, PodRemoved
from picker.fleet._member import Member
from picker.fleet._pod_api import PodApi
from picker.fleet._pool import PoolMember
from picker.fleet._sockets import Sockets
from picker.fleet._sources import Source, is_contested, plan_sources
from picker.fleet._status import EventsFault, PodStatus

# Pods that dial us retry every 0.1 to 0.2 s, and say nothing until they have an event.
_DIAL_IN_S = 0.3
_BIND_ADDRESS = re.compile(r"(?:tcp://)?(\[[^\]]+\]|[^:/\s]*):([0-9]{1,5})")
_NOT_DIALLED: dict[EventsFault, str] = {
    "off": "sends no KV events, so routing history stands in: see vLLM's --kv-events-config",
    "elsewhere": (
        "publishes KV events elsewhere: give it endpoint tcp://*:5557, or use --kv-events-bind"
    ),
    "shared_port": (
        "shares its KV-event port with another pod on its host, so routing history stands in: "
        "give each its own port (vLLM 0.32 or later), or use --kv-events-bind"
    ),
}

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
        self._members: dict[str, Member] = {}
        self._pool: dict[str, PoolMember] = {}
        self._on_host: dict[str, list[Member]] = {}
        self._stopping: set[asyncio.Task[None]] = set()
        self._logged: set[str] = set()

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
        known, self._pool = self._pool, dict(wanted)
        # A new pod on an old address inherits nothing.
        staying = {
            pod for pod in known.keys() & wanted if known[pod].identity == wanted[pod].identity
        }
        changed_hosts = set()
        for pod in [pod for pod in self._members if pod not in staying]:
            member = self._members.pop(pod)
            changed_hosts.add(member.host)
            for task in member.stop():
                self._stopping.add(task)
                task.add_done_callback(self._stopping.discard)
            self._observe(PodRemoved(pod))
        for pod in wanted:
            if pod not in self._members:
                self._observe(PodAdded(pod))
                self._members[pod] = self._watch(pod)
        on_host = defaultdict(list)
        for member in self._members.values():
            on_host[member.host].append(member)
        self._on_host = dict(on_host)
        for host in changed_hosts:
            self._share_out_sockets(host)

    @property
    def probed(self) -> bool:
        if self._bound_at is not None and time.monotonic() - self._bound_at < _DIAL_IN_S:
            return False
        return all(member.probed for member in self._members.values())

    def refusing(self) -> set[str]:
        """The pods whose last scrape could not connect."""
        return {pod for pod, member in self._members.items() if member.refusing}

    def status(self) -> dict[str, PodStatus]:
        return {pod: member.status() for pod, member in self._members.items()}

    async def close(self) -> None:
        tasks = self._stopping.union(*(member.stop() for member in self._members.values()))
        self._members, self._on_host = {}, {}
        await asyncio.gather(*tasks, return_exceptions=True)
        self._sockets.close_all()

    def _watch(self, pod: str) -> Member:
        def observe(observation: Observation) -> None:
            # A removed member's sockets stay open until its tasks have unwound.
            if self._members.get(pod) is member:
                self._observe(observation)

        api = PodApi(self._session, pod, self._api_key)
        member = Member(pod, api, self._sockets, observe, self._on_sources)
        return member

    def _observe(self, observation: Observation) -> None:
        try:
            self._observer(observation)
        except Exception as error:
            # The exception's own message could quote tokens.
            where = "".join(traceback.format_tb(error.__traceback__))
            what = f"{type(error).__name__} on {type(observation).__name__}"
            self._log_once(what, f"an observation was dropped: {what}\n{where}")

    def _log_once(self, kind: str, message: str) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            _log.warning("%s", message)

    def _on_sources(self, member: Member) -> None:
        if self._bind is None:
            self._share_out_sockets(member.host)
            return
        # The pod dials us, so all that we take from its list is where to ask for a replay.
        listed = member.listed_sources or {}
        member.events.follow({rank: replace(found, port=None) for rank, found in listed.items()})

    def _share_out_sockets(self, host: str) -> None:
        """Nothing in an event names its pod, so a socket that two could own goes to neither."""
        if self._bind is not None:
            return
        plans = {
            member: self._plan(member) if member.answered else None
            for member in self._on_host.get(host, ())
        }
        for member, plan in plans.items():
            if plan is None:
                continue
            others = [theirs for other, theirs in plans.items() if other is not member]
            own = {
                # Beside other pods, the port after an unadvertised one could be anyone's.
                rank: replace(source, replay_port=None)
                if others and member.listed_sources is None
                else source
                for rank, source in plan.items()
                if source.port is not None and not is_contested(source, others)
            }
            member.events.follow(own)
            if None not in others:
                fault = member.events_fault = _why_not_dialled(plan, own)
                member.complain("events", _NOT_DIALLED[fault] if fault else None)

    def _plan(self, member: Member) -> dict[int, Source]:
        rank = self._pool[member.pod].rank
        listed = member.listed_sources
        if any(self._pool[other.pod].rank for other in self._on_host[member.host]):
            # With a port for each rank, an endpoint hears its own rank alone.
            listed = {rank: listed[rank]} if listed and rank in listed else listed
        return plan_sources(listed, self._port, rank)

    def _receive_pushed(self, frames: list[bytes]) -> None:
        member = self._named_by(frames[0])
        if member is not None:
            member.events.receive_pushed(frames)
        else:
            self._log_once(
                "stranger",
                "ignoring KV events whose topic names no single pod of the pool: "
                "set the topic to kv@ip:port@model",
            )

    def _named_by(self, topic: bytes) -> Member | None:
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


def _why_not_dialled(plan: dict[int, Source], dialled: dict[int, Source]) -> EventsFault | None:
    if not plan:
        return "off"
    if any(source.port is None for source in plan.values()):
        return "elsewhere"
    return "shared_port" if len(dialled) < len(plan) else None
