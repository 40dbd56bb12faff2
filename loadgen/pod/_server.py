"""One simulated pod, for a test's event loop or the `pod` command.

async with SimulatedPod(PodSettings(time_scale=100)) as pod:
    ...  # pod.url, pod.endpoint, await pod.restart()
"""

import socket
from contextlib import AsyncExitStack
from typing import Self

from aiohttp import web

from loadgen.pod._events import Publisher
from loadgen.pod._routes import Routes
from loadgen.pod._runner import Runner
from loadgen.pod._settings import PodSettings
from picker._errors import InputError

_BACKLOG = 4096
_CLOSE_TIMEOUT_S = 0.05


class SimulatedPod:
    runner: Runner  # `runner.engine` and `runner.metrics` hold the truth that tests compare with

    def __init__(self, settings: PodSettings | None = None) -> None:
        self.settings = settings or PodSettings()
        self.port = self.settings.port
        self.publisher: Publisher | None = None
        self._event_ports = (self.settings.events_port, 0)
        self._open = AsyncExitStack()

    @property
    def endpoint(self) -> str:
        host = self.settings.host
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    @property
    def url(self) -> str:
        return f"http://{self.endpoint}"

    async def start(self) -> None:
        """Start with an empty cache, on the same ports as any time before."""
        settings = self.settings
        async with AsyncExitStack() as opened:
            listener = opened.enter_context(self._listen())
            self.port = listener.getsockname()[1]
            self.publisher = None
            if settings.events:
                self.publisher = Publisher(settings, self.endpoint, self._event_ports)
                self._event_ports = self.publisher.ports
                opened.push_async_callback(self.publisher.close)
            self.runner = Runner(settings, self.publisher)
            opened.callback(self.runner.close)
            http = web.AppRunner(
                Routes(settings, self.endpoint, self.runner, self.publisher).application(),
                access_log=None,
                handler_cancellation=True,
                shutdown_timeout=_CLOSE_TIMEOUT_S,
            )
            await http.setup()
            opened.push_async_callback(http.cleanup)
            await web.SockSite(http, listener, backlog=_BACKLOG).start()
            self._open = opened.pop_all()

    async def stop(self) -> None:
        """Like a crash: open requests are cut off, and no event says that the cache is gone."""
        await self._open.aclose()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.stop()

    def _listen(self) -> socket.socket:
        host = self.settings.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, self.port), family=family)
        except OSError as error:
            raise InputError(f"cannot listen on {self.endpoint}: {error.strerror}") from None
