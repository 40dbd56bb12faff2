"""The mesh: a link to every other replica, whichever of the two dials.

Two replicas that list each other have two links. Each speaks on the one that it greeted first and
keeps the other in reserve, so they never have to agree on which to drop. Each worker is a
member of the mesh; doors.py says how one is reached.

One side's listing is enough, so a replica can join without restarting the others. Nothing is passed
on to a third replica, so each pair needs a link.
"""

import asyncio
import contextlib
import logging
import random
import secrets
import socket
import ssl
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Protocol, get_args

from picker.discovery import host_of
from picker.replicas import doors
from picker.replicas.link import HEARTBEAT_S, SILENT_BEATS, Failure, Link
from picker.replicas.messages import KEY_FORMAT, PROTOCOL, Hello, Message
from picker.replicas.tls import tls_contexts
from picker.tasks import spawn, supervise

MAX_PEERS = 64
MAX_HANDSHAKES = 64  # At once.
HANDSHAKE_S = 5.0
_MAX_LINKS = 4 * MAX_PEERS  # Each of a peer's workers takes a link or two.
_MIN_REDIAL_S = 0.1
_MAX_REDIAL_S = 2.0

_EXPLANATIONS: dict[Failure, str] = {
    "unreachable": "does not answer",
    "secret": "has another secret: give every replica the same --secret-file",
    "handshake": "does not answer as a picker's --peer-port does",
    "version": "runs a release whose protocol differs from ours",
    "silent": f"has been silent for {SILENT_BEATS * HEARTBEAT_S:g} s",
    "slow": "reads too slowly",
    "malformed": "sent a message that cannot be read",
}

_log = logging.getLogger(__name__)


class MeshUser(Protocol):
    def speak_on(self, link: Link) -> None:
        """The link has become the one for our news to its peer."""

    def received(self, link: Link, message: Message) -> None: ...

    def lost(self, link: Link) -> None: ...


class Mesh:
    def __init__(self, secret: bytes, user: MeshUser, replica: str = "", workers: int = 1) -> None:
        self.speaking: dict[str, Link] = {}  # By the peer's instance.
        self.failures: dict[Failure, int] = dict.fromkeys(get_args(Failure), 0)
        self._client_tls, self._server_tls = tls_contexts(secret)
        self._key_format = KEY_FORMAT
        self._user = user
        self._instance = secrets.token_hex(8)
        self._replica, self._workers = replica, workers
        self._listed: Collection[str] = ()
        self._workers_at: dict[str, int] = {}  # By a listed address, as its greeting said.
        self._started_s = time.monotonic()
        self._links: dict[Link, str] = {}
        self._dialling: dict[str, asyncio.Task[None]] = {}
        self._untried: set[str] = set()
        self._handshakes: dict[asyncio.Task[None], None] = {}
        self._accepting: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def tried_all(self) -> bool:
        return not self._untried

    def is_sibling(self, link: Link) -> bool:
        """Whether it leads to another worker of this replica."""
        return bool(self._replica and link.hello and link.hello.replica == self._replica)

    def listen(self, bind: Callable[[], socket.socket]) -> None:
        """Opens our port with `bind`, unless it is open already."""
        if self._accepting is not None:
            return
        listener = bind()
        listener.setblocking(False)
        self._accepting = supervise(partial(self._accept, listener))
        self._accepting.add_done_callback(lambda _: listener.close())

    def dial(self, addresses: Collection[str]) -> None:
        """Stops redialling all others. A link that is up stays up for as long as its peer does."""
        self._listed = sorted(addresses)[:MAX_PEERS]
        self._workers_at = {each: self._workers_at.get(each, 1) for each in self._listed}
        wanted = [
            doors.worker_address(address, number)
            for address, workers in self._workers_at.items()
            for number in range(workers)
        ][:_MAX_LINKS]
        for address in self._dialling.keys() - wanted:
            self._dialling.pop(address).cancel()
            self._untried.discard(address)
        for address in wanted:
            if address not in self._dialling:
                self._untried.add(address)
                self._dialling[address] = supervise(partial(self._keep_dialling, address))

    async def close(self) -> None:
        self._closed = True
        tasks = [*self._dialling.values(), *self._handshakes, *filter(None, [self._accepting])]
        for task in tasks:
            task.cancel()
        for link in list(self._links):
            link.close()
        await asyncio.gather(*tasks, return_exceptions=True)

    def greeted(self, link: Link, hello: Hello) -> None:
        if self._closed or len(self._links) >= _MAX_LINKS:
            link.close()
        elif hello.instance != self._instance:
            self._links[link] = hello.instance
            if hello.instance not in self.speaking:
                differs = "" if link.shares_keys else ", whose release shares only load with ours"
                if not self.is_sibling(link):
                    _log.info("joined by a replica on %s%s", host_of(link.address), differs)
                self._speak_on(link)

    def received(self, link: Link, message: Message) -> None:
        self._user.received(link, message)

    def lost(self, link: Link) -> None:
        if link.failure:
            self.failures[link.failure] += 1
        instance = self._links.pop(link, None)
        if instance is None:
            return
        self._user.lost(link)
        if self.speaking.get(instance) is link:
            del self.speaking[instance]
            if spare := next((each for each, its in self._links.items() if its == instance), None):
                self._speak_on(spare)
            elif not (self._closed or self.is_sibling(link)):
                cause = _EXPLANATIONS[link.failure] if link.failure else "has left"
                _log.info("the replica on %s %s", host_of(link.address), cause)

    def _speak_on(self, link: Link) -> None:
        self.speaking[self._links[link]] = link
        self._user.speak_on(link)

    def _new_link(self) -> Link:
        age_s = time.monotonic() - self._started_s
        names = self._instance, age_s, self._replica, self._workers
        return Link(Hello(PROTOCOL, self._key_format, *names), self)

    async def _keep_dialling(self, address: str) -> None:
        wait_s = _MIN_REDIAL_S
        logged: set[Failure] = set()
        while True:
            link = self._new_link()
            failure = await self._connect(address, link)
            self._untried.discard(address)
            if link.hello is not None:
                if link.hello.instance == self._instance:
                    link.close()
                    return
                if address in self._workers_at and not doors.is_door(address):
                    self._workers_at[address] = link.hello.workers
                    self.dial(self._listed)
                linked_s = time.monotonic()
                await link.ended.wait()
                if time.monotonic() - linked_s > _MAX_REDIAL_S:
                    wait_s = _MIN_REDIAL_S
                    logged.clear()
            elif failure == "unreachable" and doors.is_door(address):
                # A worker that has not started will dial us. A predecessor's folder goes with it.
                if not Path(address).parent.exists():
                    return
            # Replicas come and go, so one that is absent is news only once it stays so.
            elif failure not in logged and (failure != "unreachable" or wait_s == _MAX_REDIAL_S):
                logged.add(failure)
                _log.warning(
                    "routing without the replica %s: it %s", address, _EXPLANATIONS[failure]
                )
            await asyncio.sleep(wait_s * random.uniform(0.5, 1))
            wait_s = min(2 * wait_s, _MAX_REDIAL_S)

    async def _connect(self, address: str, link: Link) -> Failure:
        """Returns what went wrong, which means nothing once the link has been greeted."""
        failure: Failure
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                await doors.connect(address, link, self._client_tls)
        except ssl.SSLCertVerificationError:
            failure = "secret"
        except (ssl.SSLError, ConnectionResetError):
            failure = "handshake"
        except OSError:
            failure = "unreachable"
        else:
            await link.settled.wait()
            return link.failure or "handshake"
        self.failures[failure] += failure != "unreachable" or not doors.is_door(address)
        return failure

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection = await doors.accept(listener)
            except OSError:  # Out of file descriptors, for now.
                await asyncio.sleep(_MAX_REDIAL_S)
                continue
            # The oldest gives way, or idle connections could keep every replica out.
            if len(self._handshakes) >= MAX_HANDSHAKES:
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                oldest.cancel()
            task = spawn(self._answer(connection))
            self._handshakes[task] = None
            task.add_done_callback(lambda done: self._handshakes.pop(done, None))
            await asyncio.sleep(0)  # Accepting need not suspend.

    async def _answer(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                self._new_link, connection, ssl=self._server_tls, ssl_handshake_timeout=HANDSHAKE_S
            )
        except ssl.SSLCertVerificationError:
            self.failures["secret"] += 1
        except OSError:
            self.failures["handshake"] += 1
