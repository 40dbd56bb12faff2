"""Runs the live service, from start-up to drain."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from collections.abc import Coroutine
from functools import partial

from aiohttp import web

from picker._limits import raise_open_file_limit
from picker.calculators._assumptions import Assumptions
from picker.extproc._tls import CertificateFiles
from picker.fleet._endpoints import join_endpoint
from picker.server._admin import admin_app
from picker.server._config import LiveConfig
from picker.server._metrics_page import render_page
from picker.server._parts import Parts
from picker.server._pod_session import pod_session
from picker.server._ports import bound_socket
from picker.server._shadow import EVENT_GRACE_S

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
        await Service(Parts(config, assumptions, session, cleanup), cleanup).run()


class Service:
    def __init__(self, parts: Parts, cleanup: contextlib.AsyncExitStack) -> None:
        self._parts = parts
        self._settings = parts.config.settings
        self._cleanup = cleanup
        self._warm = False
        self._stop_requests = 0

    async def run(self) -> None:
        parts = self._parts
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._ask_to_stop)
        if parts.config.has_file:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, parts.config.reload)
        await parts.fleet.start()
        await parts.membership.start(parts.set_members)
        await self._listen()
        await self._warm_up()
        peer_address = self._settings.bind_host, self._settings.peer_port
        parts.replicas.start(partial(bound_socket, "--peer-port", *peer_address))
        await parts.replicas.inherit(lambda: self._stop_requests)
        if parts.envoy_folder:
            # Not before, or a running Envoy would stop falling back too soon.
            await parts.transport.listen_locally(parts.envoy_folder.socket)
        if parts.envoy and not self._stop_requests:
            self._cleanup.push_async_callback(parts.envoy.stop)
            await parts.envoy.start()
            self._in_background(parts.envoy.supervise(parts.metrics.envoy_restarts.inc))
        self._in_background(self._take_snapshots())
        self._in_background(parts.monitor.run())
        self._in_background(parts.config.watch())
        if not self._settings.shadow:
            self._in_background(parts.sick_pods.run())
        # What was loaded so far is permanent, so the collector need not walk it again.
        gc.freeze()
        if not self._stop_requests:
            await self._announce_ready()
        while not self._stop_requests:
            due_s = time.monotonic() + _TICK_S
            await asyncio.sleep(_TICK_S)
            parts.metrics.loop_lag.observe(max(0.0, time.monotonic() - due_s))
        await self._drain()
        # The streams that were cut still have to unwind, and to wait for their notes or events.
        await asyncio.sleep(_TICK_S + EVENT_GRACE_S)
        parts.backlog.flush()
        self._snapshot()

    async def _listen(self) -> None:
        parts = self._parts
        settings = self._settings
        certificates = None
        if settings.secure_serving:
            certificates = CertificateFiles(settings.cert_path, settings.client_ca_file)
        self._cleanup.push_async_callback(parts.transport.stop)
        await parts.transport.start(
            settings.address(settings.grpc_port),
            settings.address(settings.grpc_health_port),
            certificates,
        )
        app = admin_app(self._metrics_page, self._why_not_ready, parts.monitor.status)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        self._cleanup.push_async_callback(runner.cleanup)
        listener = bound_socket("--metrics-port", settings.bind_host, settings.metrics_port)
        await web.SockSite(runner, listener).start()

    async def _warm_up(self) -> None:
        parts = self._parts
        while not (parts.membership.known or self._stop_requests):
            await asyncio.sleep(_TICK_S / 4)
        deadline_s = time.monotonic() + _WARM_UP_LIMIT_S
        while not (parts.fleet.probed and parts.reader.settled and parts.membership.rules_known):
            if self._stop_requests or time.monotonic() > deadline_s:
                return
            await asyncio.sleep(_TICK_S / 4)

    async def _announce_ready(self) -> None:
        parts = self._parts
        self._warm = True
        await parts.transport.set_ready(True)
        settings = self._settings
        listen = settings.listen_address
        _log.info(
            "ready: %d pods, policy %s, %s, metrics on http://%s/metrics",
            len(parts.router.pods),
            parts.config.policy,
            f"clients on http://{join_endpoint(*listen)}"
            if listen
            else f"ext-proc on {settings.address(settings.grpc_port)}",
            settings.address(settings.metrics_port),
        )

    async def _metrics_page(self) -> bytes:
        self._parts.backlog.flush()
        return await render_page(self._parts.metrics.registry)

    def _why_not_ready(self) -> str | None:
        parts = self._parts
        if self._stop_requests:
            return "draining"
        if not parts.membership.known:
            return "the pool is not known yet"
        if not self._warm:
            return "asking other replicas" if parts.replicas.inheriting else "probing the pods"
        return "Envoy is down" if parts.envoy and not parts.envoy.listening else None

    async def _take_snapshots(self) -> None:
        while True:
            self._snapshot()
            await asyncio.sleep(_SNAPSHOT_INTERVAL_S)

    def _snapshot(self) -> None:
        parts = self._parts
        parts.recorder.snapshot(parts.router, time.monotonic(), parts.membership.cordoned)

    def _ask_to_stop(self) -> None:
        self._stop_requests += 1

    async def _drain(self) -> None:
        """New requests are taken for half of the time at most; the rest is for open ones."""
        parts = self._parts
        await parts.transport.set_ready(False)
        timeout_s = self._settings.drain_timeout
        _log.info("draining for up to %g s; signal again to stop at once", timeout_s)
        started_s = time.monotonic()
        closing: asyncio.Task[None] | None = None
        while self._stop_requests < 2 and (waited_s := time.monotonic() - started_s) < timeout_s:
            quiet = min(waited_s, parts.transport.idle_s) >= _DRAIN_QUIET_S
            # Envoy can still be sending a slow client what has long since passed through us.
            if quiet and not (parts.envoy and await parts.envoy.is_delivering()):
                break
            if closing is None and waited_s >= timeout_s / 2:
                closing = asyncio.create_task(parts.transport.refuse_new_streams(timeout_s))
                if parts.envoy:
                    await parts.envoy.refuse_new_clients()
            await asyncio.sleep(_TICK_S)
        await parts.transport.stop()
        if closing:
            await closing

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        self._cleanup.callback(asyncio.create_task(work).cancel)
