"""Wires the live service together, and runs it from start-up to drain."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import time
from collections.abc import Coroutine, Mapping
from functools import partial
from random import Random
from typing import cast

import aiohttp
from aiohttp import web

from picker._errors import InputError
from picker._files import read_api_key
from picker._limits import raise_open_file_limit
from picker.calculators._assumptions import Assumptions
from picker.core._caches import BYTES_PER_BLOCK
from picker.core._names import address_of
from picker.core._observations import ModelsListed, Observation, PodAdded, PodRemoved, TokensStored
from picker.core._policies import POLICIES
from picker.core._router import Router
from picker.core._split import Split
from picker.doctor._facts import PickerFacts
from picker.doctor._monitor import Monitor
from picker.extproc._budget import BodyBudget
from picker.extproc._exchange import Exchange
from picker.extproc._tls import CertificateFiles
from picker.extproc._transport import new_transport
from picker.extproc._watching import WatchingExchange
from picker.fleet._endpoints import join_endpoint
from picker.fleet._fleet import Fleet
from picker.fleet._pool import PoolMember
from picker.prompts._reader import PromptReader
from picker.records._fingerprint import Fingerprinter
from picker.records._writer import LogWriter
from picker.replicas._replicas import PeerSettings, Replicas
from picker.server._admin import admin_app
from picker.server._config import LiveConfig
from picker.server._edits import BodyEditor
from picker.server._eligibility import Eligibility
from picker.server._envoy import EnvoyProcess
from picker.server._envoy_config import render_envoy_config
from picker.server._envoy_folder import EnvoyFolder, private_folder, takers
from picker.server._gate import Gate
from picker.server._live_savings import LiveSavings
from picker.server._llm_d_metrics import LlmdCollector
from picker.server._membership import Membership
from picker.server._metrics import Metrics, StateCollector
from picker.server._metrics_page import render_page
from picker.server._pod_session import pod_session
from picker.server._recorder import Recorder
from picker.server._request import RoutedRequest
from picker.server._routing import Routing
from picker.server._secrets import load_secret
from picker.server._settings import Settings
from picker.server._shadow import EVENT_GRACE_S, ShadowRequest
from picker.server._sick_pods import SickPods, generates
from picker.server._tracing import Tracer

_log = logging.getLogger(__name__)

_TICK_S = 0.1
_SNAPSHOT_INTERVAL_S = 15.0
# Past this we serve without a local tokenizer, and take it up when it has loaded.
_WARM_UP_LIMIT_S = 20.0
# A gateway goes on sending for a moment after we turn unready.
_DRAIN_QUIET_S = 1.0


async def serve(config: LiveConfig, assumptions: Assumptions) -> None:
    raise_open_file_limit()  # Our Envoy inherits it.
    async with pod_session(config.settings) as session, contextlib.AsyncExitStack() as cleanup:
        await Service(config, assumptions, session, cleanup).run()


class Service:
    def __init__(
        self,
        config: LiveConfig,
        assumptions: Assumptions,
        session: aiohttp.ClientSession,
        cleanup: contextlib.AsyncExitStack,
    ) -> None:
        self._config = config
        self._settings = settings = config.settings
        self._cleanup = cleanup
        self._membership = membership = Membership(settings)
        _check_ports(settings)
        self._envoy = None
        self._envoy_folder = EnvoyFolder(settings.envoy_dir) if settings.envoy_dir else None
        if listen := settings.listen_address:
            private = cleanup.enter_context(private_folder())
            self._envoy_folder = shared = self._envoy_folder or EnvoyFolder(private)
            envoy_config = render_envoy_config(
                settings, listen, takers(membership.written or {}), shared
            )
            self._envoy = EnvoyProcess(envoy_config, private)
        api_key = read_api_key(settings.pod_api_key_file) if settings.pod_api_key_file else None
        secret = load_secret(settings.secret_file, settings.decision_log)
        fingerprinter = Fingerprinter(secret)
        log = None
        if settings.decision_log:
            log = LogWriter(settings.decision_log, settings.decision_log_max_mb << 20)
            cleanup.callback(log.close)
        self._router = Router(
            Random(),
            max_index_blocks=(settings.index_memory_mb << 20) // BYTES_PER_BLOCK,
            key_seed=fingerprinter.key_seed,
        )
        self._apply(settings)
        config.on_change = self._apply
        self._reader = PromptReader(
            session,
            tokenizer=settings.tokenizer,
            max_prefix_tokens=settings.max_prefix_tokens,
            api_key=api_key,
        )
        cleanup.push_async_callback(self._reader.close)
        self._fleet = Fleet(
            session,
            self._observe,
            api_key=api_key,
            kv_events_port=settings.kv_events_port,
            kv_events_bind=settings.kv_events_bind,
        )
        cleanup.push_async_callback(self._fleet.close)
        cleanup.push_async_callback(membership.close)
        self._replicas = Replicas(_peer_settings(settings), secret, self._router, self._fleet)
        cleanup.push_async_callback(self._replicas.close)
        self._metrics = metrics = Metrics()
        router, reader = self._router, self._reader
        savings = LiveSavings(router, config, assumptions)
        metrics.registry.register(StateCollector(router, self._fleet, membership, reader, log))
        metrics.registry.register(savings)
        gate = Gate(config)
        self._sick_pods = sick_pods = SickPods(
            router, partial(generates, session, api_key), self._fleet.scrape_now
        )
        for collector in (config, gate, sick_pods, self._replicas):
            metrics.registry.register(collector)
        if settings.llm_d_metrics:
            names = (settings.pool_name or "", settings.pool_namespace or "")
            metrics.registry.register(LlmdCollector(router, *names, lambda: gate.size))
        self._log = log
        self._monitor = Monitor(router, self._fleet, reader, self._describe)
        metrics.registry.register(self._monitor)
        self._recorder = recorder = Recorder(config, fingerprinter, metrics, log)
        recorder.listeners += [lambda record, _: self._monitor.count(record), savings.count]
        if settings.otlp_endpoint:
            tracer = Tracer(settings.otlp_endpoint)
            cleanup.callback(tracer.close)
            recorder.listeners.append(tracer.add)
        routing = Routing(
            config=config,
            router=router,
            eligibility=Eligibility(
                router,
                lambda: membership.cordoned,
                lambda: self._fleet.refusing() | sick_pods.set_aside,
            ),
            sick_pods=sick_pods,
            gate=gate,
            editor=BodyEditor(secret, Random()),
            rules=membership.rules,
            reader=reader,
            recorder=recorder,
            metrics=metrics,
        )
        self._backlog = routing.backlog
        budget = BodyBudget(settings.max_buffered_mb << 20)
        metrics.registry.register(budget)
        exchange = WatchingExchange if settings.shadow else Exchange
        self._grpc = new_transport(
            settings.transport,
            partial(
                exchange,
                settings.max_body_mb << 20,
                test_headers=settings.conformance_headers,
                budget=budget,
            ),
            partial(ShadowRequest if settings.shadow else RoutedRequest, routing),
            settings.max_body_mb << 20,
        )
        self._warm = False
        self._stop_requests = 0

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._ask_to_stop)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._config.reload)
        await self._fleet.start()
        await self._membership.start(self._set_members)
        await self._listen()
        await self._warm_up()
        peer_address = self._settings.bind_host, self._settings.peer_port
        self._replicas.start(partial(_bound_socket, "--peer-port", *peer_address))
        await self._replicas.inherit(lambda: self._stop_requests)
        if self._envoy_folder:
            # Not before, or a running Envoy would stop falling back too soon.
            await self._grpc.listen_locally(self._envoy_folder.socket)
        if self._envoy and not self._stop_requests:
            self._cleanup.push_async_callback(self._envoy.stop)
            await self._envoy.start()
            self._in_background(self._envoy.supervise(self._metrics.envoy_restarts.inc))
        self._in_background(self._take_snapshots())
        self._in_background(self._monitor.run())
        self._in_background(self._config.watch())
        if not self._settings.shadow:
            self._in_background(self._sick_pods.run())
        # What was loaded so far is permanent, so the collector need not walk it again.
        gc.freeze()
        if not self._stop_requests:
            await self._announce_ready()
        while not self._stop_requests:
            due_s = time.monotonic() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self._metrics.loop_lag.observe(max(0.0, time.monotonic() - due_s))
        await self._drain()
        # The streams that were cut still have to unwind, and to wait for their notes or events.
        await asyncio.sleep(_TICK_S + EVENT_GRACE_S)
        self._backlog.flush()
        self._snapshot()

    def _apply(self, settings: Settings) -> None:
        chooser = self._router.chooser
        chooser.policy, chooser.split = POLICIES[settings.policy], cast(Split, settings.split)
        chooser.overload_threshold = settings.overload_threshold
        self._membership.follow(settings)

    def _set_members(self, pool: Mapping[str, PoolMember]) -> None:
        self._fleet.set_members(pool)
        if self._envoy_folder:
            self._envoy_folder.supply(pool)

    def _observe(self, fact: Observation) -> None:
        self._router.observe(fact, time.monotonic())
        match fact:
            case ModelsListed() if fact.pod == address_of(fact.pod):
                self._reader.set_pod(fact.pod, fact.models)
            case TokensStored(adapter=str(adapter), tier=None):
                # Scrapes miss short requests that others sent.
                self._router.pods[fact.pod].adapter_slots.touch(adapter)
            case PodAdded():
                self._metrics.pod_added(fact.pod)
            case PodRemoved():
                self._reader.remove_pod(fact.pod)
                self._metrics.pod_removed(fact.pod)
                self._sick_pods.forget(fact.pod)

    async def _listen(self) -> None:
        settings = self._settings
        certificates = None
        if settings.secure_serving:
            certificates = CertificateFiles(settings.cert_path, settings.client_ca_file)
        self._cleanup.push_async_callback(self._grpc.stop)
        await self._grpc.start(
            settings.address(settings.grpc_port),
            settings.address(settings.grpc_health_port),
            certificates,
        )
        app = admin_app(self._metrics_page, self._why_not_ready, self._monitor.status)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        self._cleanup.push_async_callback(runner.cleanup)
        listener = _bound_socket("--metrics-port", settings.bind_host, settings.metrics_port)
        await web.SockSite(runner, listener).start()

    async def _warm_up(self) -> None:
        while not (self._membership.known or self._stop_requests):
            await asyncio.sleep(_TICK_S / 4)
        deadline_s = time.monotonic() + _WARM_UP_LIMIT_S
        while not (self._fleet.probed and self._reader.settled and self._membership.rules_known):
            if self._stop_requests or time.monotonic() > deadline_s:
                return
            await asyncio.sleep(_TICK_S / 4)

    async def _announce_ready(self) -> None:
        self._warm = True
        await self._grpc.set_ready(True)
        settings = self._settings
        listen = settings.listen_address
        _log.info(
            "ready: %d pods, policy %s, %s, metrics on http://%s/metrics",
            len(self._router.pods),
            self._config.policy,
            f"clients on http://{join_endpoint(*listen)}"
            if listen
            else f"ext-proc on {settings.address(settings.grpc_port)}",
            settings.address(settings.metrics_port),
        )

    async def _metrics_page(self) -> bytes:
        self._backlog.flush()
        return await render_page(self._metrics.registry)

    def _describe(self) -> PickerFacts:
        return PickerFacts(
            policy=self._config.policy,
            config_hash=self._config.hash,
            config_error=self._config.error,
            peers=self._replicas.hosts,
            discovery_age_s=self._membership.age_s(),
            dropped_log_lines=self._log.dropped_lines if self._log else 0,
        )

    def _why_not_ready(self) -> str | None:
        if self._stop_requests:
            return "draining"
        if not self._membership.known:
            return "the pool is not known yet"
        if not self._warm:
            return "asking other replicas" if self._replicas.inheriting else "probing the pods"
        return "Envoy is down" if self._envoy and not self._envoy.listening else None

    async def _take_snapshots(self) -> None:
        while True:
            self._snapshot()
            await asyncio.sleep(_SNAPSHOT_INTERVAL_S)

    def _snapshot(self) -> None:
        self._recorder.snapshot(self._router, time.monotonic(), self._membership.cordoned)

    def _ask_to_stop(self) -> None:
        self._stop_requests += 1

    async def _drain(self) -> None:
        """New requests are taken for half of the time at most; the rest is for open ones."""
        await self._grpc.set_ready(False)
        timeout_s = self._settings.drain_timeout
        _log.info("draining for up to %g s; signal again to stop at once", timeout_s)
        started_s = time.monotonic()
        closing: asyncio.Task[None] | None = None
        while self._stop_requests < 2 and (waited_s := time.monotonic() - started_s) < timeout_s:
            quiet = min(waited_s, self._grpc.idle_s) >= _DRAIN_QUIET_S
            # Envoy can still be sending a slow client what has long since passed through us.
            if quiet and not (self._envoy and await self._envoy.is_delivering()):
                break
            if closing is None and waited_s >= timeout_s / 2:
                closing = asyncio.create_task(self._grpc.refuse_new_streams(timeout_s))
            await asyncio.sleep(_TICK_S)
        await self._grpc.stop()
        if closing:
            await closing

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        self._cleanup.callback(asyncio.create_task(work).cancel)


def _peer_settings(settings: Settings) -> PeerSettings:
    return PeerSettings(
        listed=settings.peers,
        bind_host=settings.bind_host,
        port=settings.peer_port,
        on_kubernetes=settings.on_kubernetes,
        kubeconfig=settings.kubeconfig,
        namespace=settings.pool_namespace,
    )


def _check_ports(settings: Settings) -> None:
    """gRPC and Envoy each report a taken port in many lines, and name no flag."""
    for flag, (host, port) in settings.listeners.items():
        _bound_socket(flag, host, port).close()


def _bound_socket(flag: str, host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise InputError(f"{flag}: cannot listen on {join_endpoint(host, port)}: {cause}") from None
