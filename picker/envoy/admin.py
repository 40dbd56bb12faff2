"""What we ask of our Envoy on its admin socket."""

import re
from pathlib import Path

import aiohttp

from picker.envoy.shapes import Config

_TIMEOUT_S = 5.0
_STARTED_STAT = "listener_manager.workers_started"
_OPEN_REQUESTS_STAT = "http.clients.downstream_rq_active"
_UNSENT_BYTES_STAT = "http.clients.downstream_cx_tx_bytes_buffered"
# Envoy reads this one itself. Without it, a failed health check is repeated more slowly.
_PICKER_CONNECTIONS_STAT = "cluster.picker.upstream_cx_total"


class EnvoyAdmin:
    def __init__(self, folder: Path) -> None:
        self.path = str(folder / "admin")

    def config(self) -> Config:
        """Envoy's settings for the socket. Only we can reach it, so unread stats are turned off."""
        kept = (_STARTED_STAT, _OPEN_REQUESTS_STAT, _UNSENT_BYTES_STAT, _PICKER_CONNECTIONS_STAT)
        matcher = {"inclusion_list": {"patterns": [{"exact": name} for name in kept]}}
        return {
            "admin": {"address": {"pipe": {"path": self.path}}},
            "stats_config": {"stats_matcher": matcher},
            "stats_flush_on_admin": True,
        }

    async def has_started(self) -> bool:
        return any((await self._stats(_STARTED_STAT)).values())

    async def open_answers(self) -> int | None:
        """How many answers stopping Envoy would cut. None if it does not say."""
        if not (stats := await self._stats(_OPEN_REQUESTS_STAT, _UNSENT_BYTES_STAT)):
            return None
        # A request is closed once its last byte is buffered, which a slow client has yet to read.
        return stats.get(_OPEN_REQUESTS_STAT) or min(1, stats.get(_UNSENT_BYTES_STAT, 0))

    async def refuse_new_clients(self) -> bool:
        """Its port closes, and each connection after its next answer. Says whether Envoy heard."""
        paths = ("/healthcheck/fail", "/drain_listeners")
        return all([await self._ask("POST", path) for path in paths])

    async def _stats(self, *names: str) -> dict[str, int]:
        page = await self._ask("GET", "/stats", filter=f"^({'|'.join(map(re.escape, names))})$")
        lines = (line.partition(": ") for line in page.splitlines())
        return {name: int(value) for name, _, value in lines if name in names}

    async def _ask(self, method: str, path: str, **query: str) -> str:
        """Empty if its admin socket gives no answer."""
        connector = aiohttp.UnixConnector(self.path)
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_S)
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
                session.request(method, f"http://envoy{path}", params=query) as response,
            ):
                return await response.text() if response.ok else ""
        except (aiohttp.ClientError, OSError):
            return ""
