"""The supervisor, which starts the workers and Envoy, holds the ports, and drains.

No request of our Envoy's passes through it.
"""

import asyncio
import logging
import os
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path

import uvloop
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from picker.analysis.calculators import Assumptions
from picker.discovery import join_endpoint
from picker.doctor import Status
from picker.envoy import (
    EnvoyFolder,
    EnvoyProcess,
    check_api_keys,
    private_folder,
    render_envoy_config,
    takers,
)
from picker.errors import InputError
from picker.replicas import pass_to_worker
from picker.server.admin import render_page, serve_admin_routes
from picker.server.config import ConfigFile, LiveConfig
from picker.server.drain import Activity, drain
from picker.server.membership import written_pool
from picker.server.secrets import load_secret
from picker.server.service import log_ready
from picker.server.settings import Settings
from picker.server.workers import systemd
from picker.server.workers.merging import MergedMetrics, merged_status
from picker.server.workers.pool import WorkerProcess, ask_all, why_none_is_ready
from picker.server.workers.ports import Relay, accept_forever
from picker.server.workers.succession import Address, Offer, Succession
from picker.server.workers.worker import Assignment, SocketKind, read_family
from picker.sockets import raise_open_file_limit, readable
from picker.tasks import supervise

_log = logging.getLogger(__name__)

_POLL_S = 0.025
# For the TCP handshakes that had begun on our Envoy's port, and one lost packet in each.
_HANDSHAKES_S = 2.0
# How long we serve on after systemd's main process has exited, if no successor starts.
_ORPHANED_S = 120.0


def serve_with_workers(
    settings: Settings, file: ConfigFile | None, assumptions: Assumptions, *, replace: bool
) -> None:
    """Runs until a signal or a successor, and exits with status 1 if stopping cut an answer."""
    listen = settings.listen_address
    assert listen is not None
    raise_open_file_limit()  # Our children inherit it.
    settings.require_pool()
    # The workers add the names that resolve later.
    pods = takers(written_pool(settings, needs_every_name=False) or {})
    check_api_keys(for_envoy := settings.for_envoy())
    can_hand_over = not settings.kv_events_bind  # Two processes cannot both hear that port.
    stand_in = systemd.leave_stand_in(can_hand_over=can_hand_over)
    with ExitStack() as cleanup:
        succession = Succession(listen, replace=replace, can_hand_over=can_hand_over)
        cleanup.callback(succession.close)
        ports = _hold_ports(settings, succession)
        home = cleanup.enter_context(private_folder())
        folder = EnvoyFolder(settings.envoy_dir or home, for_envoy)
        envoy_config = render_envoy_config(for_envoy, listen, pods, folder, shares_port=True)
        envoy = EnvoyProcess(envoy_config, home, listen)
        predecessor = succession.predecessor
        if predecessor and not (settings.secret_file or settings.decision_log):
            secret = predecessor.secret  # It is in no file, and block keys and salts depend on it.
        else:
            secret = load_secret(settings.secret_file, settings.decision_log)
        assignment = Assignment(
            settings=settings,
            file=file,
            assumptions=assumptions,
            secret=secret,
            home=home,
            replica=secrets.token_hex(8),
            predecessors=tuple(map(Path, predecessor.doors if predecessor else ())),
        )
        os.register_at_fork(after_in_child=succession.close)  # Workers must keep no port open.
        workers = []
        for number in range(settings.workers):
            workers.append(WorkerProcess(assignment, number))
            cleanup.callback(workers[-1].kill)
        supervisor = Supervisor(assignment, workers, envoy, succession, ports)
        drained = uvloop.run(supervisor.run(stand_in))
    if not drained:
        raise SystemExit(1)


def _hold_ports(settings: Settings, succession: Succession) -> dict[str, socket.socket]:
    """The picker's own, by their flags."""
    own = {flag: address for flag, address in settings.listeners.items() if flag != "--listen"}
    ports = {flag: succession.hold(flag, address) for flag, address in own.items()}
    if settings.on_kubernetes and not settings.peers:
        try:
            address = settings.bind_host, settings.peer_port
            ports["--peer-port"] = succession.hold("--peer-port", address)
        except InputError as error:
            _log.warning("%s; this replica dials the others, but they cannot dial it", error)
    succession.claim_listen_address()
    return ports


class Supervisor:
    def __init__(
        self,
        assignment: Assignment,
        workers: list[WorkerProcess],
        envoy: EnvoyProcess,
        succession: Succession,
        ports: dict[str, socket.socket],
    ) -> None:
        self._assignment, self._workers, self._envoy = assignment, workers, envoy
        self._succession, self._ports = succession, ports
        # Followed only so that a restarted worker begins with the settings in force.
        self._config = LiveConfig(assignment.settings, assignment.file)
        logging.getLogger(LiveConfig.__module__).disabled = True  # The workers tell of reloads.
        self._metrics = MergedMetrics()
        self._envoy_restarts = self._signals = 0
        self._stopping = asyncio.Event()
        self._has_started = self._is_orphaned = self._is_giving_way = self._has_closed = False
        self._own_ports = AsyncExitStack()
        self._keeping: list[asyncio.Task[None]] = []

    async def run(self, stand_in: int | None) -> bool:
        """Returns whether every open request had ended before it stopped."""
        loop, settings = asyncio.get_running_loop(), self._assignment.settings
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._ask_to_stop)
        if self._config.has_file:
            loop.add_signal_handler(signal.SIGHUP, self._reload)
        async with AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self._own_ports.aclose)
            cleanup.push_async_callback(self._envoy.stop)
            cleanup.callback(supervise(self._config.watch).cancel)
            if stand_in is not None:
                cleanup.callback(supervise(partial(self._outlive, stand_in)).cancel)
            if not await self._start():
                await self.stop()
                return True
            cleanup.callback(supervise(partial(self._envoy.supervise, self._envoy_exited)).cancel)
            waiting = partial(self._succession.wait_for_successor, self._offer, self._give_way)
            cleanup.callback(supervise(waiting).cancel)
            await self._stopping.wait()
            return await drain(self, settings.drain_timeout, lambda: self._signals > 1)

    async def _start(self) -> bool:
        """False if a signal came first."""
        settings = self._assignment.settings
        if not self._succession.predecessor:  # Which answers on them until we are ready.
            await self._serve_own_ports()
        while not self._stopping.is_set():
            for worker in self._workers:
                worker.require_running()
            causes = await ask_all(self._workers, "why_not_ready")
            if list(causes.values()) == [None] * settings.workers:
                break
            await asyncio.sleep(_POLL_S)
        else:
            return False
        self._keeping = [supervise(partial(w.keep_running, self._config)) for w in self._workers]
        await self._envoy.start()
        pods = max((await ask_all(self._workers, "pods")).values(), default=0)
        scheme = "https" if settings.listen_cert_path else "http"
        address = join_endpoint(*settings.listeners["--listen"])
        log_ready(self._config, pods, f"clients on {scheme}://{address}")
        self._has_started = True
        if self._succession.predecessor:
            await self._serve_own_ports()
            self._succession.dismiss_predecessor()
        systemd.notify_ready()
        return True

    async def _serve_own_ports(self) -> None:
        def relay(kind: SocketKind) -> Relay:
            return Relay([self._assignment.socket(kind, each.number) for each in self._workers])

        servers: dict[str, Callable[[socket.socket], Awaitable[None]]] = {
            "--grpc-port": relay("grpc"),
            "--grpc-health-port": relay("health"),
            "--peer-port": partial(pass_to_worker, doors=self._assignment.doors),
        }
        for flag in servers.keys() & self._ports.keys():
            accepting = supervise(partial(accept_forever, self._ports[flag], servers[flag]))
            self._own_ports.callback(accepting.cancel)
        pages = self._metrics_page, self._why_not_ready, self._status
        listener = self._ports["--metrics-port"].dup()
        await self._own_ports.enter_async_context(serve_admin_routes(listener, *pages))

    def _ask_to_stop(self) -> None:
        self._signals += 1
        self._stopping.set()

    def _reload(self) -> None:
        self._config.ask_to_reload()
        for worker in self._workers:
            worker.signal(signal.SIGHUP)

    def _envoy_exited(self) -> None:
        self._envoy_restarts += 1

    # Restarts.

    async def _outlive(self, stand_in: int) -> None:
        await readable(stand_in)
        self._is_orphaned = True
        _log.info("serving until a new picker takes over, for up to %g s", _ORPHANED_S)
        await asyncio.sleep(_ORPHANED_S)
        self._stopping.set()

    def _offer(self, addresses: list[Address]) -> Offer:
        is_stopping = self._is_orphaned or self._stopping.is_set()
        doors = list(map(str, self._assignment.doors))
        return Offer(os.getpid(), is_stopping, addresses, doors, self._assignment.secret)

    async def _give_way(self) -> None:
        _log.info("a new picker has taken over")
        self._is_giving_way = True
        await self._own_ports.aclose()
        await asyncio.sleep(_HANDSHAKES_S)
        while not await self._envoy.refuse_new_clients():
            await asyncio.sleep(_POLL_S)
        self._envoy.retire()
        self._is_giving_way = False
        self._stopping.set()

    # What `drain` calls.

    async def turn_unready(self) -> None:
        await ask_all(self._workers, "turn_unready")

    async def activity(self) -> Activity:
        each: list[Activity] = list((await ask_all(self._workers, "activity")).values())
        streams = sum(worker.open_answers or 0 for worker in each)
        # Envoy can hold requests that have no ext-proc stream.
        in_envoy = await self._envoy.open_answers()
        return Activity(
            idle_s=min((worker.idle_s for worker in each), default=float("inf")),
            open_answers=(streams or None) if in_envoy is None else max(in_envoy, streams),
        )

    async def refuse_new_requests(self, grace_s: float) -> bool:
        if self._succession.has_successor or self._is_giving_way:
            return False  # The clients' port stays open until the new Envoy has it.
        self._has_closed = self._has_closed or bool(await ask_all(self._workers, "close_port"))
        return await self._envoy.refuse_new_clients()

    async def stop(self) -> None:
        for task in self._keeping:
            task.cancel()
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    # The metrics port.

    async def _why_not_ready(self) -> str | None:
        if self._stopping.is_set():
            return "draining"
        if cause := await why_none_is_ready(self._workers):
            return cause
        if not self._has_started:
            return "starting Envoy"
        return None if self._envoy.listening else "Envoy is down"

    async def _status(self) -> Status | None:
        statuses = list((await ask_all(self._workers, "status")).values())
        return merged_status(statuses) if statuses else None

    async def _metrics_page(self) -> bytes:
        lives = {worker: worker.restarts for worker in self._workers}
        pages = await ask_all(self._workers, "metrics")
        for worker, life in lives.items():
            if worker in pages and worker.restarts == life:
                self._metrics.update(worker.number, life, map(read_family, pages[worker]))
            else:
                self._metrics.silent(worker.number)
        restarts = sum(worker.restarts for worker in self._workers)
        own = [
            GaugeMetricFamily("picker_workers", "Workers that answered.", len(pages)),
            CounterMetricFamily("picker_worker_restarts", "Times that a worker exited.", restarts),
            CounterMetricFamily(
                "picker_envoy_restarts", "Times that our Envoy exited.", self._envoy_restarts
            ),
        ]
        self._metrics.update(len(self._workers), None, own)
        return await render_page(self._metrics.collect())
