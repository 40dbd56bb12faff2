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
    MetricsScraped,
    ModelsListed,
    PodAdded,
    PodRemoved,
    Router,
    Split,
    TokensStored,
    address_of,
)
from picker.discovery import PoolMember
from picker.doctor import Monitor, PickerFacts, Status
from picker.engines import Fleet
from picker.envoy import EnvoyAdmin, EnvoyFolder, EnvoySettings, check_api_keys
from picker.extproc import BodyBudget, CertificateFiles, Exchange, WatchingExchange
from picker.extproc.transports import READINESS_NAMES, new_transport
from picker.faults import counting_faults
from picker.files import read_api_key
from picker.prompts import PromptReader
from picker.records import SNAPSHOT_TICK_S, Fingerprinter, LogWriter, SnapshotPace
from picker.replicas import PeerSettings, Replicas
from picker.server.admin import render_page, serve_admin_routes
from picker.server.config import LiveConfig
from picker.server.drain import ServingPicker, drain
from picker.server.health import Ejector, LoopLag, PodCalls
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
    UnwatchedRequests,
)
from picker.server.savings import LiveSavings
from picker.server.scaling import DesiredReplicas
from picker.server.secrets import load_secret
from picker.server.settings import Settings
from picker.server.tracing import Tracer
from picker.sockets import bound_socket, raise_open_file_limit
from picker.tasks import supervise

_log = logging.getLogger(__name__)

_POLL_S = 0.025
# Past this we serve without a local tokenizer, and take it up when it has loaded.
_WARM_UP_LIMIT_S = 20.0


async def serve(config: LiveConfig, assumptions: Assumptions) -> None:
    """Runs until a signal, and exits with status 1 if stopping cut an answer."""
    raise_open_file_limit()
    async with pod_session(config.settings) as session, AsyncExitStack() as cleanup:
        drained = await Service(config, assumptions, session, cleanup).run()
    if not drained:
        raise SystemExit(1)


def start_logging(prefix: str = "") -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {prefix}%(message)s", force=True)
    logging.getLogger("picker").setLevel(logging.INFO)


def log_ready(config: LiveConfig, pods: int, serving: str) -> None:
    metrics = config.settings.address(config.settings.metrics_port)
    line = "ready: %d pods, policy %s, %s, metrics on http://%s/metrics"
    _log.info(line, pods, config.policy, serving, metrics)


class Service:
    """The one place that knows every part. Each part is handed only those that it uses.

    This is a picker without --listen. Under it, each worker is a subclass: see `workers`.
    """

    _worker_number = 0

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
        self._pool: Mapping[str, PoolMember] = {}
        self._supplying: asyncio.TimerHandle | None = None
        self._stop_requests = 0
        self._stopping = asyncio.Event()
        self._metrics = Metrics(settings.metrics_max_pods)
        cleanup.enter_context(counting_faults(self._metrics.faults.inc))
        self._membership = Membership(settings)
        self._envoy_folder = self._claim_ports_and_folder()
        api_key = read_api_key(settings.pod_api_key_file) if settings.pod_api_key_file else None
        secret = self._secret()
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

    def _claim_ports_and_folder(self) -> EnvoyFolder | None:
        settings = self._settings
        # gRPC reports a taken port in many lines, and names no flag.
        for flag, (host, port) in settings.listeners.items():
            bound_socket(flag, host, port).close()
        settings.require_own_envoy()
        if settings.envoy_dir is None:
            return None
        check_api_keys(self._for_envoy())
        return EnvoyFolder(settings.envoy_dir, self._for_envoy())

    def _secret(self) -> bytes:
        return load_secret(self._settings.secret_file, self._settings.decision_log)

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
        self._fleet.pace_events_by(self._router)
        self._cleanup.push_async_callback(self._fleet.close)
        self._cleanup.push_async_callback(self._membership.close)
        self._replicas = Replicas(self._peer_settings(), secret, self._router, self._fleet)
        self._cleanup.push_async_callback(self._replicas.close)

    def _peer_settings(self) -> PeerSettings:
        settings = self._settings
        return PeerSettings(
            listed=settings.peers,
            bind_host=settings.bind_host,
            port=settings.peer_port,
            on_kubernetes=settings.on_kubernetes,
            kubeconfig=settings.kubeconfig,
            namespace=settings.pool_namespace,
        )

    def _build_records(self, assumptions: Assumptions, secret: bytes) -> None:
        """What hears of each request that has ended: the log, the metrics and the status page."""
        router, log = self._router, self._decision_log
        savings = LiveSavings(router, self._config, assumptions, lambda: self._pool)
        self._monitor = Monitor(router, self._fleet, self._reader, self._describe)
        self._recorder = Recorder(self._config, Fingerprinter(secret), self._metrics, log)
        self._recorder.estimate = savings.count
        self._recorder.listeners.append(lambda record, _: self._monitor.count(record))
        self._scaling = DesiredReplicas(router, self._config, lambda: self._pool)
        self._recorder.listeners.append(self._scaling.count)
        self._metrics.add(self._scaling)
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
        self._catalog = catalog = ModelCatalog(self._replicas.gone_models)
        self._recorder.listeners.append(lambda record, _: catalog.count(record))
        self._queue = queue = AdmissionQueue(self._config, router)
        self._scaling.queue_size = lambda: queue.size
        self._eligibility = Eligibility(
            router,
            catalog,
            PodSearch(router, catalog, calls),
            cordoned=lambda: membership.cordoned,
            unfit=lambda: self._fleet.refusing() | ejector.ejected,
            full=lambda: ejector.full,
            engines=self._fleet,
        )
        new_handler = partial(
            ShadowRequest if settings.shadow else RoutedRequest,
            RequestChecker(
                self._config, membership.rules, BodyEditor(secret, Random()), self._fleet
            ),
            self._reader,
            self._eligibility,
            Sessions(router, Fingerprinter(secret).key_seed),
            queue,
            router,
            ejector,
            self._recorder,
            self._lag,
            UnwatchedRequests(router),
        )
        max_body_bytes = settings.max_body_mb << 20
        budget = BodyBudget((settings.max_buffered_mb << 20) // settings.workers)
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
        if (folder := self._envoy_folder) and not self._stop_requests:
            # Not before, or a running Envoy would stop falling back too soon.
            await self._transport.listen_locally(folder.socket(self._worker_number))
            self._cleanup.callback(supervise(partial(folder.follow, self._for_envoy)).cancel)
        loops = [self._take_snapshots, self._lag.run, self._monitor.run, self._config.watch]
        loops.append(self._scaling.run)
        for work in loops if settings.shadow else [*loops, self._ejector.run]:
            self._cleanup.callback(supervise(work).cancel)
        # What was loaded so far is permanent, so the collector need not walk it again.
        gc.freeze()
        if not self._stop_requests:
            await self._transport.set_health(READINESS_NAMES, True)
            self._warm = True
            self._announce_ready()
        await self._stopping.wait()
        drained = await self._drain()
        # The streams that were cut still have to unwind, and to wait for their reports or events.
        await asyncio.sleep(0.1 + EVENT_GRACE_S)
        self._recorder.flush()
        self._snapshot()
        return drained

    async def _drain(self) -> bool:
        self._queue.drain()
        folder = self._envoy_folder
        serving = ServingPicker(self._transport, EnvoyAdmin(folder.path) if folder else None)
        return await drain(serving, self._settings.drain_timeout, lambda: self._stop_requests > 1)

    async def _listen(self) -> None:
        settings = self._settings
        ports = settings.grpc_port, settings.grpc_health_port
        await self._start_transport(*map(settings.address, ports))
        listener = bound_socket("--metrics-port", settings.bind_host, settings.metrics_port)
        pages = self._metrics_page, self._why_not_ready, self._status
        await self._cleanup.enter_async_context(serve_admin_routes(listener, *pages))

    async def _start_transport(self, ext_proc: str, health: str) -> None:
        settings, certificates = self._settings, None
        if settings.secure_serving:
            certificates = CertificateFiles(settings.cert_path, settings.client_ca_file)
        self._cleanup.push_async_callback(self._transport.stop)
        await self._transport.start(ext_proc, health, certificates)

    async def _warm_up(self) -> None:
        while not (self._membership.known or self._stop_requests):
            await asyncio.sleep(_POLL_S)
        deadline_s = time.monotonic() + _WARM_UP_LIMIT_S
        while not (self._fleet.probed and self._reader.settled and self._membership.rules_known):
            if self._stop_requests or time.monotonic() > deadline_s:
                return
            await asyncio.sleep(_POLL_S)

    def _announce_ready(self) -> None:
        address = self._settings.address(self._settings.grpc_port)
        log_ready(self._config, len(self._router.pods), f"ext-proc on {address}")

    async def _take_snapshots(self) -> None:
        pace = SnapshotPace(self._worker_number, self._settings.workers)
        while True:
            if self._recorder.wants_snapshot(pace, self._router, self._membership.cordoned):
                self._snapshot()
            await asyncio.sleep(SNAPSHOT_TICK_S)

    def _snapshot(self) -> None:
        self._recorder.snapshot(self._router, time.monotonic(), self._pool)

    def _ask_to_stop(self) -> None:
        self._stop_requests += 1
        self._stopping.set()

    # The rest is what the parts call back.

    def _observe(self, fact: Fact) -> None:
        pool_version = self._router.pool_version
        self._router.observe(fact, time.monotonic())
        match fact:
            case TokensStored():  # By far the commonest.
                if fact.adapter and not fact.tier:  # Scrapes miss short requests that others sent.
                    self._router.adapter_used(fact.pod, fact.adapter)
            case ModelsListed():
                self._catalog.set_pod(fact.pod, fact.models)
                if fact.pod == address_of(fact.pod):
                    self._reader.set_pod(fact.pod, fact.models)
            case MetricsScraped():
                self._scaling.scraped(fact, time.monotonic())
            case PodAdded():
                self._metrics.pod_added(fact.pod)
            case PodRemoved():
                self._catalog.remove_pod(fact.pod)
                self._reader.remove_pod(fact.pod)
                self._metrics.pod_removed(fact.pod)
                self._ejector.forget(fact.pod)
        if self._router.pool_version != pool_version and self._supplying is None:
            # Once for a burst of changes, as a large pool makes at start-up.
            self._supplying = asyncio.get_running_loop().call_later(_POLL_S, self._supply_envoy)

    def _set_members(self, pool: Mapping[str, PoolMember]) -> None:
        self._pool = pool
        self._fleet.set_members(pool)
        self._supply_envoy()

    def _supply_envoy(self) -> None:
        """Lists the pods that Envoy may choose: none that would hang or answer wrongly."""
        self._supplying = None
        if self._envoy_folder:
            self._envoy_folder.supply(
                {pod: self._pool[pod] for pod in self._eligibility.safe_unpicked(self._pool)}
            )

    def _apply(self, settings: Settings) -> None:
        selector = self._router.selector
        selector.policy, selector.split = POLICIES[settings.policy], cast(Split, settings.split)
        selector.overload_threshold = settings.overload_threshold
        if self._envoy_folder:
            self._envoy_folder.set_routes(self._for_envoy())

    def _for_envoy(self) -> EnvoySettings:
        has_objectives = bool(self._membership.rules().priorities)
        return self._config.settings.for_envoy(has_objectives=has_objectives)

    async def _metrics_page(self) -> bytes:
        self._recorder.flush()
        return await render_page(self._metrics.registry.collect())

    async def _status(self) -> Status:
        return self._monitor.status()

    async def _why_not_ready(self) -> str | None:
        if self._stop_requests:
            return "draining"
        if not self._membership.known:
            return "the pool is not known yet"
        if not self._warm:
            return "asking other replicas" if self._replicas.inheriting else "probing the pods"
        return None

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
