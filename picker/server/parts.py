"""Builds the parts of the live service, and wires them together."""

import contextlib
import time
from collections.abc import Mapping
from functools import partial
from random import Random
from typing import cast

import aiohttp

from picker.analysis.calculators import Assumptions
from picker.core import (
    BYTES_PER_BLOCK,
    POLICIES,
    ModelsListed,
    Observation,
    PodAdded,
    PodRemoved,
    Router,
    Split,
    TokensStored,
    address_of,
)
from picker.discovery import PoolMember
from picker.doctor import Monitor, PickerFacts
from picker.engines import Fleet
from picker.envoy import (
    EnvoyFolder,
    EnvoyProcess,
    EnvoySettings,
    check_api_keys,
    private_folder,
    render_envoy_config,
    takers,
)
from picker.extproc import BodyBudget, Exchange, WatchingExchange
from picker.extproc.transports import new_transport
from picker.files import read_api_key
from picker.prompts import PromptReader
from picker.records import Fingerprinter, LogWriter
from picker.replicas import PeerSettings, Replicas
from picker.server.config import LiveConfig
from picker.server.health import Ejector, LoopLag, PodCalls
from picker.server.membership import Membership
from picker.server.metrics import LiveSavings, LlmdCollector, Metrics, StateCollector, Tracer
from picker.server.ports import check_ports
from picker.server.requests import (
    AdmissionQueue,
    BodyEditor,
    Eligibility,
    PodSearch,
    Recorder,
    RoutedRequest,
    Routing,
    ShadowRequest,
)
from picker.server.secrets import load_secret
from picker.server.settings import Settings
from picker.tasks import Work


class Parts:
    def __init__(
        self,
        config: LiveConfig,
        assumptions: Assumptions,
        session: aiohttp.ClientSession,
        cleanup: contextlib.AsyncExitStack,
    ) -> None:
        self.config = config
        settings = config.settings
        self.membership = membership = Membership(settings)
        check_ports(settings)
        self.envoy = None
        settings.require_own_envoy()
        check_api_keys(for_envoy := settings.for_envoy())
        self.envoy_folder = (
            EnvoyFolder(settings.envoy_dir, for_envoy) if settings.envoy_dir else None
        )
        if listen := settings.listen_address:
            private = cleanup.enter_context(private_folder())
            self.envoy_folder = shared = self.envoy_folder or EnvoyFolder(private, for_envoy)
            pods = takers(membership.written or {})
            envoy_config = render_envoy_config(for_envoy, listen, pods, shared)
            self.envoy = EnvoyProcess(envoy_config, private)
        api_key = read_api_key(settings.pod_api_key_file) if settings.pod_api_key_file else None
        secret = load_secret(settings.secret_file, settings.decision_log)
        fingerprinter = Fingerprinter(secret)
        log = None
        if settings.decision_log:
            log = LogWriter(settings.decision_log, settings.decision_log_max_mb << 20)
            cleanup.callback(log.close)
        self.router = Router(
            Random(),
            max_index_blocks=(settings.index_memory_mb << 20) // BYTES_PER_BLOCK,
            key_seed=fingerprinter.key_seed,
        )
        self._apply(settings)
        config.on_change, config.on_endpoints = self._apply, membership.follow
        self.reader = PromptReader(
            session,
            tokenizer=settings.tokenizer,
            max_prefix_tokens=settings.max_prefix_tokens,
            api_key=api_key,
        )
        cleanup.push_async_callback(self.reader.close)
        self.fleet = Fleet(
            session,
            self._observe,
            api_key=api_key,
            kv_events_port=settings.kv_events_port,
            kv_events_bind=settings.kv_events_bind,
        )
        cleanup.push_async_callback(self.fleet.close)
        cleanup.push_async_callback(membership.close)
        self.replicas = Replicas(_peer_settings(settings), secret, self.router, self.fleet)
        cleanup.push_async_callback(self.replicas.close)
        self.metrics = metrics = Metrics()
        router, reader = self.router, self.reader
        savings = LiveSavings(router, config, assumptions)
        metrics.registry.register(StateCollector(router, self.fleet, membership, reader, log))
        metrics.registry.register(savings)
        gate = AdmissionQueue(config)
        self._lag = LoopLag(metrics.loop_lag.observe)
        calls = PodCalls(session, api_key)
        self.ejector = ejector = Ejector(router, calls.probe, self._lag, self.fleet.scrape_now)
        for collector in (config, gate, ejector, self.replicas):
            metrics.registry.register(collector)
        if settings.llm_d_metrics:
            names = (settings.pool_name or "", settings.pool_namespace or "")
            metrics.registry.register(LlmdCollector(router, *names, lambda: gate.size))
        self._log = log
        self.monitor = Monitor(router, self.fleet, reader, self._describe)
        metrics.registry.register(self.monitor)
        self.recorder = recorder = Recorder(config, fingerprinter, metrics, log)
        recorder.listeners += [lambda record, _: self.monitor.count(record), savings.count]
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
                lambda: self.fleet.refusing() | ejector.ejected,
                lambda: ejector.full,
            ),
            ejector=ejector,
            search=PodSearch(router, calls),
            lag=self._lag,
            gate=gate,
            editor=BodyEditor(secret, Random()),
            rules=membership.rules,
            reader=reader,
            recorder=recorder,
            metrics=metrics,
        )
        self.backlog = routing.backlog
        budget = BodyBudget(settings.max_buffered_mb << 20)
        metrics.registry.register(budget)
        exchange = WatchingExchange if settings.shadow else Exchange
        self.transport = new_transport(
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

    def background(self) -> list[Work]:
        """The loops that run from readiness to exit. Each is started again after a fault."""
        loops: list[Work] = [self._lag.run, self.monitor.run, self.config.watch]
        if self.envoy_folder:
            loops.append(partial(self.envoy_folder.follow, self._envoy_settings))
        if not self.config.settings.shadow:
            loops.append(self.ejector.run)
        return loops

    def _apply(self, settings: Settings) -> None:
        selector = self.router.selector
        selector.policy, selector.split = POLICIES[settings.policy], cast(Split, settings.split)
        selector.overload_threshold = settings.overload_threshold
        if self.envoy_folder:
            self.envoy_folder.set_routes(self._envoy_settings())

    def _envoy_settings(self) -> EnvoySettings:
        return self.config.settings.for_envoy(
            has_objectives=bool(self.membership.rules().priorities)
        )

    def set_members(self, pool: Mapping[str, PoolMember]) -> None:
        self.fleet.set_members(pool)
        if self.envoy_folder:
            self.envoy_folder.supply(pool)

    def _observe(self, fact: Observation) -> None:
        self.router.observe(fact, time.monotonic())
        match fact:
            case ModelsListed() if fact.pod == address_of(fact.pod):
                self.reader.set_pod(fact.pod, fact.models)
            case TokensStored(adapter=str(adapter), tier=None):
                # Scrapes miss short requests that others sent.
                self.router.adapter_used(fact.pod, adapter)
            case PodAdded():
                self.metrics.pod_added(fact.pod)
            case PodRemoved():
                self.reader.remove_pod(fact.pod)
                self.metrics.pod_removed(fact.pod)
                self.ejector.forget(fact.pod)

    def _describe(self) -> PickerFacts:
        return PickerFacts(
            policy=self.config.policy,
            config_hash=self.config.hash,
            config_error=self.config.error,
            peers=self.replicas.hosts,
            discovery_age_s=self.membership.age_s(),
            dropped_log_lines=self._log.dropped_lines if self._log else 0,
        )


def _peer_settings(settings: Settings) -> PeerSettings:
    return PeerSettings(
        listed=settings.peers,
        bind_host=settings.bind_host,
        port=settings.peer_port,
        on_kubernetes=settings.on_kubernetes,
        kubeconfig=settings.kubeconfig,
        namespace=settings.pool_namespace,
    )
