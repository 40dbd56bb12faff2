"""`Replicas`, the way into this package: it finds peers, and hands their messages on."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.core import Router
from picker.discovery import host_of
from picker.engines import Fleet
from picker.errors import InputError
from picker.replicas import messages
from picker.replicas.addresses import follow_peers, is_remote, parse_peers
from picker.replicas.doors import open_door
from picker.replicas.link import Link, run_in_slices
from picker.replicas.mesh import Mesh
from picker.replicas.reservations import Announcer, PeerReservations
from picker.replicas.snapshots import SnapshotReceiver, SnapshotSender
from picker.tasks import spawn, supervise

FIND_PEERS_S = 5.0
SNAPSHOTS_S = 30.0
_POLL_S = 0.02

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class PeerSettings:
    listed: str | None
    bind_host: str
    port: int
    on_kubernetes: bool = False
    kubeconfig: Path | None = None
    namespace: str | None = None
    # For a worker:
    replica: str = ""  # See `Hello`.
    workers: int = 1
    door: Path | None = None
    other_doors: tuple[Path, ...] = ()  # Of its siblings, and of the workers that they replace.


class _Peer(NamedTuple):
    """What we keep for one link."""

    reservations: PeerReservations
    sender: SnapshotSender
    receiver: SnapshotReceiver


class Replicas(Collector):
    """This replica's dealings with the others, from start-up to exit.

    With no `--peers` and off Kubernetes it opens no port. A lone worker only waits for a successor.
    """

    def __init__(self, settings: PeerSettings, secret: bytes, router: Router, fleet: Fleet) -> None:
        """Must be made before the fleet has members, whose events it holds until `inherit`."""
        self._settings = settings
        self._router = router
        self._fleet = fleet
        self._listed = parse_peers(settings.listed or "")
        self._enabled = bool(self._listed or settings.other_doors) or settings.on_kubernetes
        self._mesh = Mesh(secret, self, settings.replica, settings.workers)
        self._announcer = Announcer(self._mesh.speaking.values())
        self._peers: dict[Link, _Peer] = {}
        self._finding: asyncio.Task[None] | None = None
        self._found = self._ready = self.inheriting = False
        self._inherited_pods = 0
        self.gone_models: dict[str, str] = {}  # The server keeps it, and a new replica inherits it.
        if self._enabled:
            router.listener = self._announcer
            fleet.hold_events()

    @property
    def hosts(self) -> tuple[str, ...]:
        """One for each replica in touch."""
        hosts = {
            (link.hello and link.hello.replica) or instance: host_of(link.address)
            for instance, link in self._mesh.speaking.items()
            if not self._mesh.is_sibling(link)
        }
        return tuple(sorted(hosts.values()))

    def start(self, bind: Callable[[], socket.socket]) -> None:
        """Once the pods have been probed, since a pick on an unknown pod or rank is dropped."""
        if door := self._settings.door:
            self._mesh.listen(partial(open_door, door))  # The supervisor holds the port.
            self._mesh.dial(list(map(str, self._settings.other_doors)))
        if self._listed:
            self._listen(bind)
            self._finding = supervise(partial(follow_peers, self._listed, self._dial))
            on_loopback = ipaddress.ip_address(self._settings.bind_host).is_loopback
            if on_loopback and any(is_remote(host) for host, _ in self._listed):
                _log.warning("replicas on other hosts cannot reach this one: give --bind")
        elif self._settings.on_kubernetes:
            self._finding = supervise(partial(self._discover_peers, bind))
        else:
            self._found = True

    async def inherit(self, stopping: Callable[[], object]) -> None:
        """Takes the index from a peer if one has it, and lets the pods' events flow."""
        if not self._enabled:
            self._ready = True
            return
        self.inheriting, started_s = True, time.monotonic()
        await _until(lambda: (self._found and self._mesh.tried_all) or stopping(), FIND_PEERS_S)
        fetching = spawn(self._fetch_snapshots())
        try:
            await _until(lambda: fetching.done() or stopping(), SNAPSHOTS_S)
        finally:
            fetching.cancel()
            await asyncio.wait([fetching])
            self._fleet.release_events()
        if self.hosts or self._inherited_pods:
            _log.info(
                "took the index of %d of %d pods from other replicas, in %.1f s",
                *(self._inherited_pods, len(self._router.pods), time.monotonic() - started_s),
            )
        await _until(lambda: self._fleet.probed or stopping(), FIND_PEERS_S)
        self.inheriting, self._ready = False, True

    async def close(self) -> None:
        if self._finding:
            self._finding.cancel()
            await asyncio.wait([self._finding])
        await self._mesh.close()

    def speak_on(self, link: Link) -> None:
        self._router.listener = self._announcer  # A lone worker had nobody to tell until now.
        run_in_slices(self._announcer.resend(link))

    def received(self, link: Link, message: messages.Message) -> None:
        peer = self._peer(link)
        match message:
            case messages.Picked():
                peer.reservations.picked(message)
            case messages.FirstToken():
                peer.reservations.first_token(message)
            case messages.Finished():
                peer.reservations.finished(message)
            case messages.ResponseStored():
                self._router.response_stored(message.response_id, message.pod, adopted=True)
            case messages.CacheWanted() | messages.ResponsesWanted() | messages.NextWanted():
                peer.sender.answer(message, self._ready)
            case messages.Part() | messages.StoredPart() | messages.End():
                peer.receiver.answered(message)

    def lost(self, link: Link) -> None:
        if peer := self._peers.pop(link, None):
            peer.receiver.answered(None)
            run_in_slices(peer.reservations.release_all())

    def collect(self) -> Iterator[Metric]:
        mesh, peers = self._mesh, self._peers.items()
        adopted = sum(len(peer.reservations) for link, peer in peers if not mesh.is_sibling(link))
        yield GaugeMetricFamily("picker_peers", "Other replicas in touch.", len(self.hosts))
        yield GaugeMetricFamily(
            "picker_peer_requests_in_flight", "Other replicas' open requests.", adopted
        )
        yield GaugeMetricFamily(
            "picker_peer_inherited_pods", "Pods whose index a peer gave.", self._inherited_pods
        )
        failures = CounterMetricFamily(
            "picker_peer_failures", "Connections to peers that failed.", labels=["reason"]
        )
        for reason, count in mesh.failures.items():
            failures.add_metric([reason], count)
        yield failures

    def _peer(self, link: Link) -> _Peer:
        if link not in self._peers:
            router = self._router
            sender = SnapshotSender(router, self._fleet, link, self.gone_models)
            self._peers[link] = _Peer(
                PeerReservations(router), sender, SnapshotReceiver(router, link, self.gone_models)
            )
        return self._peers[link]

    def _listen(self, bind: Callable[[], socket.socket]) -> None:
        try:
            self._mesh.listen(bind)
        except InputError as error:
            if not self._settings.on_kubernetes:
                raise
            _log.warning("%s; this replica dials the others, but they cannot dial it", error)

    def _dial(self, addresses: set[str]) -> None:
        self._mesh.dial(addresses | set(map(str, self._settings.other_doors)))
        self._found = True

    async def _discover_peers(self, bind: Callable[[], socket.socket]) -> None:
        from picker.replicas.kubernetes import PeerDiscovery

        discovery = PeerDiscovery(self._settings.kubeconfig, self._settings.namespace)
        try:
            if await discovery.find_own_pod():
                self._listen(bind)
                await discovery.follow(self._settings.port, self._dial)
        except InputError as error:
            _log.warning("other replicas are not looked for: %s", error)
        self._found = True

    async def _fetch_snapshots(self) -> None:
        """From the oldest peer, which has heard the most; then from the next, for what is left."""
        pods, has_responses = list(self._router.pods), False
        for link in sorted(self._mesh.speaking.values(), key=lambda link: link.peer_started_s):
            if link.ended.is_set():
                continue
            receiver = self._peer(link).receiver
            with contextlib.suppress(OSError), _without_gc():
                has_responses = has_responses or await receiver.fetch_responses()
                for pod in list(pods) if link.shares_keys else ():
                    if (position := await receiver.fetch_cache(pod)) is not None:
                        pods.remove(pod)
                        self._inherited_pods += self._fleet.resume_events(pod, position)


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Pauses the garbage collector, which would walk the growing index again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


async def _until(condition: Callable[[], object], limit_s: float) -> None:
    deadline_s = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline_s:
        await asyncio.sleep(_POLL_S)
