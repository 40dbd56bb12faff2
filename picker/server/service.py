"""Runs the live service, from start-up to drain."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from functools import partial

from aiohttp import web

from picker.analysis.calculators import Assumptions
from picker.discovery import join_endpoint
from picker.extproc import OWN_ENVOY_HEALTH, CertificateFiles
from picker.faults import counting_faults
from picker.limits import raise_open_file_limit
from picker.server.admin import admin_app
from picker.server.config import LiveConfig
from picker.server.metrics import render_page
from picker.server.parts import Parts
from picker.server.pod_session import pod_session
from picker.server.ports import bound_socket
from picker.server.requests import EVENT_GRACE_S
from picker.tasks import Work, spawn, supervise

_log = logging.getLogger(__name__)

_TICK_S = 0.1
_SNAPSHOT_INTERVAL_S = 15.0
# Past this we serve without a local tokenizer, and take it up when it has loaded.
_WARM_UP_LIMIT_S = 20.0
# A gateway goes on sending for a moment after we turn unready.
_DRAIN_QUIET_S = 1.0
# After this long new requests are refused, or steady traffic would keep a drain going.
_DRAIN_TAKING_S = 5.0


async def serve(config: LiveConfig, assumptions: Assumptions) -> None:
    """Runs until a signal, and exits with status 1 if stopping cut an answer."""
    raise_open_file_limit()  # Our Envoy inherits it.
    async with pod_session(config.settings) as session, contextlib.AsyncExitStack() as cleanup:
        parts = Parts(config, assumptions, session, cleanup)
        cleanup.enter_context(counting_faults(parts.metrics.faults.inc))
        drained = await Service(parts, cleanup).run()
    if not drained:
        raise SystemExit(1)


class Service:
    def __init__(self, parts: Parts, cleanup: contextlib.AsyncExitStack) -> None:
        self._parts = parts
        self._settings = parts.config.settings
        self._cleanup = cleanup
        self._warm = False
        self._stop_requests = 0
        self._stopping = asyncio.Event()

    async def run(self) -> bool:
        """Returns whether every open request had ended before it stopped."""
        parts = self._parts
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._ask_to_stop)
        if parts.config.has_file:
            loop.add_signal_handler(signal.SIGHUP, parts.config.ask_to_reload)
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
            self._in_background(partial(parts.envoy.supervise, parts.metrics.envoy_restarts.inc))
        for work in (self._take_snapshots, *parts.background()):
            self._in_background(work)
        # What was loaded so far is permanent, so the collector need not walk it again.
        gc.freeze()
        if not self._stop_requests:
            await self._announce_ready()
        await self._stopping.wait()
        drained = await self._drain()
        # The streams that were cut still have to unwind, and to wait for their reports or events.
        await asyncio.sleep(_TICK_S + EVENT_GRACE_S)
        parts.backlog.flush()
        self._snapshot()
        return drained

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
            f"clients on {'https' if settings.listen_cert_path else 'http'}://{join_endpoint(*listen)}"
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
        self._stopping.set()

    async def _drain(self) -> bool:
        """Takes new requests for a few seconds, and then returns whether the open ones ended."""
        parts = self._parts
        await parts.transport.set_ready(False)
        timeout_s = self._settings.drain_timeout
        _log.info("draining for up to %g s; signal again to stop at once", timeout_s)
        started_s = time.monotonic()
        closing: asyncio.Task[None] | None = None
        while self._stop_requests < 2 and (waited_s := time.monotonic() - started_s) < timeout_s:
            quiet = min(waited_s, parts.transport.idle_s) >= _DRAIN_QUIET_S
            idle = quiet and await self._open_answers() == 0
            # Only once the ports are closed, or a request could arrive as we stop.
            if idle and closing:
                break
            if closing is None and (idle or waited_s >= min(_DRAIN_TAKING_S, timeout_s / 2)):
                closing = spawn(parts.transport.refuse_new_streams(timeout_s))
            if closing and parts.envoy:
                await parts.envoy.refuse_new_clients()
            elif closing:  # An Envoy that runs apart sends new requests on without us.
                await parts.transport.set_health(OWN_ENVOY_HEALTH, False)
            await asyncio.sleep(_TICK_S)
        else:
            if (cut := await self._open_answers()) != 0:
                _log.error(
                    "answers cut by %s: %s",
                    "a second signal" if self._stop_requests > 1 else "--drain-timeout",
                    cut or "an unknown number, as Envoy does not say",
                )
            idle = cut == 0
        await parts.transport.stop()
        if closing:
            await asyncio.wait([closing], timeout=_DRAIN_QUIET_S)
        return idle

    async def _open_answers(self) -> int | None:
        """Our Envoy can hold requests that have no ext-proc stream. None if it does not say."""
        parts = self._parts
        streams = parts.transport.open_streams
        if not parts.envoy:
            # A sidecar is stopped as soon as we have exited.
            in_sidecar = await parts.envoy_folder.admin.open_answers() if parts.envoy_folder else 0
            return max(in_sidecar or 0, streams)
        in_envoy = await parts.envoy.open_answers()
        return (streams or None) if in_envoy is None else max(in_envoy, streams)

    def _in_background(self, work: Work) -> None:
        self._cleanup.callback(supervise(work).cancel)
