"""One simulated pod, for a test's event loop or the `pod` command.

async with SimulatedPod(PodSettings(time_scale=100)) as pod:
    ...  # pod.url, pod.endpoint, pod.switch(metrics="hang"), await pod.restart()
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Self

from aiohttp import web

from loadgen.pod.api import PodState, Routes, control_routes
from loadgen.pod.engine import Publisher, Runner, open_publishers
from loadgen.pod.settings import PodSettings
from picker.errors import InputError

_BACKLOG = 4096
_CLOSE_TIMEOUT_S = 0.05

_Step = Callable[[], Awaitable[None]]


class SimulatedPod:
    state: PodState

    def __init__(self, settings: PodSettings | None = None) -> None:
        self.settings = settings or PodSettings()
        self.port = self.settings.port
        self._event_ports = (self.settings.events_port, 0)
        self._open = AsyncExitStack()
        self._outages: set[asyncio.Task[None]] = set()
        self._one_outage = asyncio.Lock()

    @property
    def endpoint(self) -> str:
        host = self.settings.host
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    @property
    def url(self) -> str:
        return f"http://{self.endpoint}"

    @property
    def runner(self) -> Runner:
        """The first rank's. Its `engine` and `metrics` hold the truth that tests compare with."""
        return self.state.runners[0]

    @property
    def publisher(self) -> Publisher | None:
        return next(iter(self.state.publishers), None)

    def switch(self, **faults: object) -> None:
        """Takes the fields of `Switches`. A restart sets them all back."""
        self.state.switch(faults)

    async def start(self) -> None:
        """Start with an empty cache, on the same ports as any time before."""
        settings = self.settings
        async with AsyncExitStack() as opened:
            listener = opened.enter_context(self._listen())
            self.port = listener.getsockname()[1]
            publishers = []
            if settings.events:
                publishers = open_publishers(settings, self.endpoint, self._event_ports)
                self._event_ports = publishers[0].ports
            for publisher in publishers:
                opened.callback(publisher.close)
            self.state = PodState(settings, self.endpoint, publishers)
            opened.push_async_callback(self.state.close)
            self._routes = Routes(self.state)
            application = self._routes.application()
            restart = partial(self._begin_outage, self.stop, self.start)
            refuse = partial(self._begin_outage, self.refuse_connections, self.accept_connections)
            application.add_routes(control_routes(self.state, restart, refuse))
            self._http = web.AppRunner(
                application,
                access_log=None,
                handler_cancellation=True,
                shutdown_timeout=_CLOSE_TIMEOUT_S,
            )
            await self._http.setup()
            opened.push_async_callback(self._http.cleanup)
            await web.SockSite(self._http, listener, backlog=_BACKLOG).start()
            self._open = opened.pop_all()

    async def stop(self) -> None:
        """Like a crash: open requests are cut off, and no event says that the cache is gone."""
        await self._open.aclose()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def refuse_connections(self) -> None:
        """Close the port and idle connections. Open requests, the cache and events carry on."""
        for site in self._http.sites:
            await site.stop()
        assert self._http.server
        for connection in self._http.server.connections:
            if connection in self._routes.busy:
                connection.close()
            else:
                connection.force_close()

    async def accept_connections(self) -> None:
        await web.SockSite(self._http, self._listen(), backlog=_BACKLOG).start()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        for outage in self._outages:
            outage.cancel()
        await asyncio.gather(*self._outages, return_exceptions=True)
        await self.stop()

    def _begin_outage(self, begin: _Step, end: _Step, seconds: float) -> None:
        async def outage() -> None:
            async with self._one_outage:
                await begin()
                await asyncio.sleep(seconds)
                await end()

        task = asyncio.create_task(outage())
        self._outages.add(task)
        task.add_done_callback(self._outages.discard)

    def _listen(self) -> socket.socket:
        host = self.settings.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, self.port), family=family)
        except OSError as error:
            raise InputError(f"cannot listen on {self.endpoint}: {error.strerror}") from None
