"""The live service: builds each part from those before it, starts them in order, and stops."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from random import Random
from typing import cast

import aiohttp

from picker.analysis.calculators import Assumptions
from picker.core import (
    BYTES_PER_BLOCK,
    POLICIES,
    Fact,
    ModelsListed,
    PodAdded,
    PodRemoved,
    Router,
    Split,
    TokensStored,
    address_of,
)
from picker.discovery import PoolMember, join_endpoint
from picker.doctor import Monitor, PickerFacts
from picker.engines import Fleet
from picker.envoy import EnvoySettings, ManagedEnvoy
from picker.extproc import BodyBudget, CertificateFiles, Exchange, WatchingExchange
from picker.extproc.transports import READINESS_NAMES, new_transport
from picker.faults import counting_faults
from picker.files import read_api_key
from picker.prompts import PromptReader
from picker.records import Fingerprinter, LogWriter
from picker.replicas import PeerSettings, Replicas
from picker.server.admin import render_page, serve_admin_routes
from picker.server.config import LiveConfig
from picker.server.drain import drain
from picker.server.health import Ejector, LoopLag, PodCalls
from picker.server.live_savings import LiveSavings
from picker.server.membership import Membership
from picker.server.metrics import LlmdCollector, Metrics, StateCollector
from picker.server.pod_client import pod_session
from picker.server.requests import (
    EVENT_GRACE_S,
    AdmissionQueue,
    BodyEditor,
    Eligibility,
    ModelCatalog,
    PodSearch,
    Recorder,
    RequestChecker,
    RoutedRequest,
    Sessions,
    ShadowRequest,
)
from picker.server.secrets import load_secret
from picker.server.settings import Settings
from picker.server.tracing import Tracer
from picker.sockets import bound_socket, raise_open_file_limit
from picker.tasks import supervise

_log = logging.getLogger(__name__)

_POLL_S = 0.025
_SNAPSHOT_INTERVAL_S = 15.0
# Past this we serve without a local tokenizer, and take it up when it has loaded.
_WARM_UP_LIMIT_S = 20.0


async def serve(config: LiveConfig, assumptions: Assumptions) -> None:
    """Runs until a signal, and exits with status 1 if stopping cut an answer."""
    raise_open_file_limit()  # Our Envoy inherits it.
    async with pod_session(config.settings) as session, AsyncExitStack() as cleanup:
        drained = await Service(config, assumptions, session, cleanup).run()
    if not drained:
        raise SystemExit(1)


class Service:
    """The one place that knows every part. Each part is handed only those that it uses."""

    def __init__(
        self,
        config: LiveConfig,
        assumptions: Assumptions,
        session: aiohttp.ClientSession,
        cleanup: AsyncExitStack,
    ) -> None:
        self._config, self._cleanup = config, cleanup
        self._settings = settings = config.settings  # As at start-up.
        self._warm = False
        self._stop_requests = 0
        self._stopping = asyncio.Event()
        self._metrics = Metrics()
        cleanup.enter_context(counting_faults(self._metrics.faults.inc))
        self._membership = Membership(settings)
        # gRPC and Envoy each report a taken port in many lines, and name no flag.
        for flag, (host, port) in settings.listeners.items():
            bound_socket(flag, host, port).close()
        settings.require_own_envoy()
        self._envoy = None
        if settings.listen or settings.envoy_dir:
            listen, pool = settings.listen_address, self._membership.written or {}
            self._envoy = ManagedEnvoy(self._for_envoy, listen, settings.envoy_dir, pool, cleanup)
        api_key = read_api_key(settings.pod_api_key_file) if settings.pod_api_key_file else None
        secret = load_secret(settings.secret_file, settings.decision_log)
        self._decision_log = None
        if settings.decision_log:
            self._decision_log = LogWriter(
                settings.decision_log, settings.decision_log_max_mb << 20
            )
            cleanup.callback(self._decision_log.close)
        self._build_routing(session, api_key, secret)
        self._build_records(assumptions, secret)
        self._build_requests(PodCalls(session, api_key), secret)
        self._apply(settings)
        config.on_change, config.on_endpoints = self._apply, self._membership.follow

    def _build_routing(
        self, session: aiohttp.ClientSession, api_key: str | None, secret: bytes
    ) -> None:
        """The router, and all that tells it about the pods."""
        settings = self._settings
        self._router = Router(
            Random(),
            max_index_blocks=(settings.index_memory_mb << 20) // BYTES_PER_BLOCK,
            key_seed=Fingerprinter(secret).key_seed,
        )
        self._reader = PromptReader(
            session,
            tokenizer=settings.tokenizer,
            max_prefix_tokens=settings.max_prefix_tokens,
            api_key=api_key,
        )
        self._cleanup.push_async_callback(self._reader.close)
        self._fleet = Fleet(
            session,
            self._observe,
            api_key=api_key,
            kv_events_port=settings.kv_events_port,
            kv_events_replay_port=settings.kv_events_replay_port,
            kv_events_bind=settings.kv_events_bind,
        )
        self._cleanup.push_async_callback(self._fleet.close)
        self._cleanup.push_async_callback(self._membership.close)
        peers = PeerSettings(
            listed=settings.peers,
            bind_host=settings.bind_host,
            port=settings.peer_port,
            on_kubernetes=settings.on_kubernetes,
            kubeconfig=settings.kubeconfig,
            namespace=settings.pool_namespace,
        )
        self._replicas = Replicas(peers, secret, self._router, self._fleet)
        self._cleanup.push_async_callback(self._replicas.close)

    def _build_records(self, assumptions: Assumptions, secret: bytes) -> None:
        """What hears of each request that has ended: the log, the metrics and the status page."""
        router, log = self._router, self._decision_log
        savings = LiveSavings(router, self._config, assumptions)
        self._monitor = Monitor(router, self._fleet, self._reader, self._describe)
        self._recorder = Recorder(self._config, Fingerprinter(secret), self._metrics, log)
        self._recorder.listeners += [lambda record, _: self._monitor.count(record), savings.count]
        if self._settings.otlp_endpoint:
            tracer = Tracer(self._settings.otlp_endpoint)
            self._cleanup.callback(tracer.close)
            self._recorder.listeners.append(tracer.add)
        state = StateCollector(router, self._fleet, self._membership, self._reader, log)
        self._metrics.add(state, savings, self._config, self._replicas, self._monitor)

    def _build_requests(self, calls: PodCalls, secret: bytes) -> None:
        """The steps of a request, and the transport that brings it."""
        settings, router, membership = self._settings, self._router, self._membership
        self._lag = LoopLag(self._metrics.loop_lag.observe)
        self._ejector = ejector = Ejector(router, calls.probe, self._lag, self._fleet.scrape_now)
        self._catalog = catalog = ModelCatalog()
        self._recorder.listeners.append(lambda record, _: catalog.count(record))
        queue = AdmissionQueue(self._config)
        new_handler = partial(
            ShadowRequest if settings.shadow else RoutedRequest,
            RequestChecker(
                self._config, membership.rules, BodyEditor(secret, Random()), self._fleet
            ),
            self._reader,
            Eligibility(
                router,
                catalog,
                PodSearch(router, catalog, calls),
                cordoned=lambda: membership.cordoned,
                unfit=lambda: self._fleet.refusing() | ejector.ejected,
                full=lambda: ejector.full,
                engines=self._fleet,
            ),
            Sessions(router, Fingerprinter(secret).key_seed),
            queue,
            router,
            ejector,
            self._recorder,
            self._lag,
        )
        max_body_bytes = settings.max_body_mb << 20
        budget = BodyBudget(settings.max_buffered_mb << 20)
        new_exchange = partial(
            WatchingExchange if settings.shadow else Exchange,
            max_body_bytes,
            test_headers=settings.conformance_headers,
            budget=budget,
        )
        self._transport = new_transport(
            settings.transport, new_exchange, new_handler, max_body_bytes
        )
        self._metrics.add(queue, ejector, budget, catalog)
        if settings.llm_d_metrics:
            names = (settings.pool_name or "", settings.pool_namespace or "")
            self._metrics.add(LlmdCollector(router, *names, lambda: queue.size))

    async def run(self) -> bool:
        """Returns whether every open request had ended before it stopped."""
        settings, loop = self._settings, asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._ask_to_stop)
        if self._config.has_file:
            loop.add_signal_handler(signal.SIGHUP, self._config.ask_to_reload)
        await self._fleet.start()
        await self._membership.start(self._set_members)
        await self._listen()
        await self._warm_up()
        peer_address = settings.bind_host, settings.peer_port
        self._replicas.start(partial(bound_socket, "--peer-port", *peer_address))
        await self._replicas.inherit(lambda: self._stop_requests)
        if self._envoy and not self._stop_requests:
            # Not before, or a running Envoy would stop falling back too soon.
            await self._transport.listen_locally(self._envoy.folder.socket)
            await self._envoy.start(self._metrics.envoy_restarts.inc)
        loops = [self._take_snapshots, self._lag.run, self._monitor.run, self._config.watch]
        for work in loops if settings.shadow else [*loops, self._ejector.run]:
            self._cleanup.callback(supervise(work).cancel)
        # What was loaded so far is permanent, so the collector need not walk it again.
        gc.freeze()
        if not self._stop_requests:
            await self._announce_ready()
        await self._stopping.wait()
        drained = await drain(
            self._transport, self._envoy, settings.drain_timeout, lambda: self._stop_requests > 1
        )
        # The streams that were cut still have to unwind, and to wait for their reports or events.
        await asyncio.sleep(0.1 + EVENT_GRACE_S)
        self._recorder.flush()
        self._snapshot()
        return drained

    async def _listen(self) -> None:
        settings, certificates = self._settings, None
        if settings.secure_serving:
            certificates = CertificateFiles(settings.cert_path, settings.client_ca_file)
        self._cleanup.push_async_callback(self._transport.stop)
        ext_proc, health = map(settings.address, (settings.grpc_port, settings.grpc_health_port))
        await self._transport.start(ext_proc, health, certificates)
        listener = bound_socket("--metrics-port", settings.bind_host, settings.metrics_port)
        pages = self._metrics_page, self._why_not_ready, self._monitor.status
        await self._cleanup.enter_async_context(serve_admin_routes(listener, *pages))

    async def _warm_up(self) -> None:
        while not (self._membership.known or self._stop_requests):
            await asyncio.sleep(_POLL_S)
        deadline_s = time.monotonic() + _WARM_UP_LIMIT_S
        while not (self._fleet.probed and self._reader.settled and self._membership.rules_known):
            if self._stop_requests or time.monotonic() > deadline_s:
                return
            await asyncio.sleep(_POLL_S)

    async def _announce_ready(self) -> None:
        self._warm, settings = True, self._settings
        await self._transport.set_health(READINESS_NAMES, True)
        serving = f"ext-proc on {settings.address(settings.grpc_port)}"
        if listen := settings.listen_address:
            scheme = "https" if settings.listen_cert_path else "http"
            serving = f"clients on {scheme}://{join_endpoint(*listen)}"
        _log.info(
            "ready: %d pods, policy %s, %s, metrics on http://%s/metrics",
            len(self._router.pods),
            self._config.policy,
            serving,
            settings.address(settings.metrics_port),
        )

    async def _take_snapshots(self) -> None:
        while True:
            self._snapshot()
            await asyncio.sleep(_SNAPSHOT_INTERVAL_S)

    def _snapshot(self) -> None:
        self._recorder.snapshot(self._router, time.monotonic(), self._membership.cordoned)

    def _ask_to_stop(self) -> None:
        self._stop_requests += 1
        self._stopping.set()

    # The rest is what the parts call back.

    def _observe(self, fact: Fact) -> None:
        self._router.observe(fact, time.monotonic())
        match fact:
            case ModelsListed():
                self._catalog.set_pod(fact.pod, fact.models)
                if fact.pod == address_of(fact.pod):
                    self._reader.set_pod(fact.pod, fact.models)
            case TokensStored(adapter=str(adapter), tier=None):
                # Scrapes miss short requests that others sent.
                self._router.adapter_used(fact.pod, adapter)
            case PodAdded():
                self._metrics.pod_added(fact.pod)
            case PodRemoved():
                self._catalog.remove_pod(fact.pod)
                self._reader.remove_pod(fact.pod)
                self._metrics.pod_removed(fact.pod)
                self._ejector.forget(fact.pod)

    def _set_members(self, pool: Mapping[str, PoolMember]) -> None:
        self._fleet.set_members(pool)
        if self._envoy:
            self._envoy.folder.supply(pool)

    def _apply(self, settings: Settings) -> None:
        selector = self._router.selector
        selector.policy, selector.split = POLICIES[settings.policy], cast(Split, settings.split)
        selector.overload_threshold = settings.overload_threshold
        if self._envoy:
            self._envoy.folder.set_routes(self._for_envoy())

    def _for_envoy(self) -> EnvoySettings:
        has_objectives = bool(self._membership.rules().priorities)
        return self._config.settings.for_envoy(has_objectives=has_objectives)

    async def _metrics_page(self) -> bytes:
        self._recorder.flush()
        return await render_page(self._metrics.registry)

    def _why_not_ready(self) -> str | None:
        if self._stop_requests:
            return "draining"
        if not self._membership.known:
            return "the pool is not known yet"
        if not self._warm:
            return "asking other replicas" if self._replicas.inheriting else "probing the pods"
        return "Envoy is down" if self._envoy and self._envoy.is_down else None

    def _describe(self) -> PickerFacts:
        return PickerFacts(
            policy=self._config.policy,
            config_hash=self._config.hash,
            config_error=self._config.error,
            peers=self._replicas.hosts,
            discovery_age_s=self._membership.age_s(),
            unresolved_names=self._membership.unresolved_names,
            dropped_log_lines=self._decision_log.dropped_lines if self._decision_log else 0,
        )
