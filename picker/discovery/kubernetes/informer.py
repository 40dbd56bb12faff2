"""An informer, as in client-go: list Kubernetes objects, watch, and list again after any break."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import aiohttp
import msgspec

from picker.discovery.kubernetes.api import Connection, Refused, Status
from picker.discovery.kubernetes.objects import Resource
from picker.errors import InputError
from picker.faults import note_fault

_PAGE_OBJECTS = 250
_MAX_PAGE_BYTES = 64 << 20
_MIN_BACKOFF_S = 0.1
_GONE = 410

_log = logging.getLogger(__name__)

_Object = TypeVar("_Object", bound=Resource)
_Kept = TypeVar("_Kept")


@dataclass(frozen=True, slots=True)
class Timing:
    # A quiet watch and a dead one look alike, so we ask the server to end each after this long.
    watch_s: int = 10
    overdue_s: float = 5.0
    list_timeout_s: float = 20.0
    # An API server that is cut off from etcd still ends its watches on time, but fails a list.
    relist_s: float = 60.0
    max_backoff_s: float = 4.0


DEFAULT_TIMING = Timing()


@dataclass(frozen=True, slots=True)
class Query:
    path: str
    selectors: Mapping[str, str]
    subject: str  # For the log.
    hints: Mapping[int, str]  # What to do about each HTTP status.


class _ListMetadata(msgspec.Struct, rename={"version": "resourceVersion", "more": "continue"}):
    version: str
    more: str = ""


class _Page(msgspec.Struct):
    metadata: _ListMetadata
    items: list[msgspec.Raw] | None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Informer(Generic[_Object, _Kept]):
    """A local copy of the objects that match a query, kept up to date.

    `keep` reduces an object to what matters, or to None; only changes to that are reported.
    """

    def __init__(
        self,
        kubeconfig: Path | None,
        query: Query,
        kind: type[_Object],
        keep: Callable[[_Object], _Kept | None],
        on_change: Callable[[Mapping[str, _Kept]], None],
        timing: Timing = DEFAULT_TIMING,
    ) -> None:
        self._kubeconfig = kubeconfig
        self._query = query
        self._decoder = msgspec.json.Decoder(kind)
        self._keep = keep
        self._on_change = on_change
        self._timing = timing
        self._kept: dict[str, _Kept] | None = None
        self._version = ""
        self._backoff_s = _MIN_BACKOFF_S
        self._logged_cause: str | None = None
        self.confirmed_at: float | None = None

    async def run(self) -> None:
        while True:
            try:
                await self._list_then_watch()
            except Exception as error:  # Whatever broke, the last copy stands and we try again.
                self._log_once(error)
                await asyncio.sleep(self._backoff_s * random.uniform(0.5, 1))
                self._backoff_s = min(2 * self._backoff_s, self._timing.max_backoff_s)

    async def _list_then_watch(self) -> None:
        async with contextlib.aclosing(await Connection.open(self._kubeconfig)) as connection:
            await self._list(connection)
            relist_at = time.monotonic() + self._timing.relist_s
            while time.monotonic() < relist_at:
                await self._watch(connection)
                # Not sooner: where lists work and watches fail, we would list without pause.
                self._backoff_s = _MIN_BACKOFF_S
                if self._logged_cause is not None:
                    self._logged_cause = None
                    _log.info("watching %s again", self._query.subject)

    async def _list(self, connection: Connection) -> None:
        kept: dict[str, _Kept] = {}
        query: dict[str, str | int] = {**self._query.selectors, "limit": _PAGE_OBJECTS}
        while True:
            async with connection.get(self._query.path, query, self._timing.list_timeout_s) as body:
                page = msgspec.json.decode(await _read_page(body), type=_Page)
            for item in map(self._decoder.decode, page.items or ()):
                if (value := self._keep(item)) is not None:
                    kept[item.metadata.name] = value
            if not page.metadata.more:
                break
            query["continue"] = page.metadata.more
        self._confirm(page.metadata.version)
        self._replace(kept)

    async def _watch(self, connection: Connection) -> None:
        timing = self._timing
        query: dict[str, str | int] = {
            **self._query.selectors,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": timing.watch_s,
        }
        started_at = time.monotonic()
        async with connection.get(
            self._query.path, query, timing.watch_s + timing.overdue_s
        ) as lines:
            async for line in lines:
                self._apply(msgspec.json.decode(line, type=_Event))
        if time.monotonic() - started_at < timing.watch_s / 2:
            raise ConnectionError("the watch ended early")
        self._confirm(self._version)

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            raise Refused(msgspec.json.decode(event.object, type=Status))
        item = self._decoder.decode(event.object)
        self._confirm(item.metadata.resource_version)
        if event.type == "BOOKMARK":
            return
        kept = dict(self._kept or {})
        kept.pop(item.metadata.name, None)
        if event.type != "DELETED" and (value := self._keep(item)) is not None:
            kept[item.metadata.name] = value
        self._replace(kept)

    def _confirm(self, version: str) -> None:
        self._version = version
        self.confirmed_at = time.monotonic()

    def _replace(self, kept: dict[str, _Kept]) -> None:
        if kept != self._kept:
            try:
                self._on_change(kept)
            except Exception as error:
                note_fault(error, "taking in a change from Kubernetes")
                raise  # It is listed and offered again.
            self._kept = kept

    def _log_once(self, error: Exception) -> None:
        if isinstance(error, Refused) and error.code == _GONE:
            return  # Routine: our version has aged out of the server's history.
        cause = self._describe(error)
        if cause != self._logged_cause:
            self._logged_cause = cause
            outcome = "trying again" if self._kept is None else "keeping the last known pool"
            _log.warning("cannot watch %s, %s: %s", self._query.subject, outcome, cause)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, Refused) and error.code in self._query.hints:
            return f"{error} ({self._query.hints[error.code]})"
        if isinstance(error, TimeoutError):
            return "the API server is silent"
        if isinstance(error, Refused | InputError | OSError | msgspec.DecodeError):
            return str(error)
        return type(error).__name__  # Other messages can quote a request, with its token.


async def _read_page(body: aiohttp.StreamReader) -> bytearray:
    page = bytearray()
    async for chunk in body.iter_any():
        page += chunk
        if len(page) > _MAX_PAGE_BYTES:
            raise ConnectionError(f"a page of the list is over {_MAX_PAGE_BYTES >> 20} MiB")
    return page
