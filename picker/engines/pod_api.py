"""Bounded reads of a pod's own HTTP routes."""

import asyncio
import errno
import time
from collections.abc import Callable

import aiohttp
import msgspec

from picker.core import ServedModel
from picker.engines.engine import Engine, MetricsPage, PageTooLargeError
from picker.engines.registry import DEFAULT_ENGINE, engine_of, engine_of_metrics
from picker.engines.status import ReadFault

TIMEOUT_S = 3.0
MAX_PAGE_BYTES = 8 << 20
MAX_MODELS = 4096
# This process or its host is out of descriptors, local ports or memory.
_SHORTAGES = frozenset(
    {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.ENOBUFS, errno.ENOMEM}
)
# A timeout that fires this late shows that our event loop stood still, so the answer may be here.
_STALL_S = 0.25


class PodError(Exception):
    """A failed read. The message says why, and never quotes the pod's answer."""

    def __init__(
        self, cause: str, status: int | None = None, fault: ReadFault = "bad_answer"
    ) -> None:
        super().__init__(cause)
        self.fault: ReadFault = "denied" if status in (401, 403) else fault
        self.status = status


class LocalError(PodError):
    """A read that failed for a cause on our side, which says nothing about the pod."""


class _Model(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: object = None  # An odd value here must not cost us the list of models.

    def served(self) -> ServedModel:
        length = self.max_model_len
        known = length if type(length) is int and length > 0 else None
        return ServedModel(self.id, self.root, self.parent, known)


class _ModelList(msgspec.Struct):
    data: list[_Model]


def parse_models(page: bytes) -> tuple[ServedModel, ...] | None:
    try:
        models = msgspec.json.decode(page, type=_ModelList).data
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return tuple(model.served() for model in models[:MAX_MODELS])


class PodApi:
    """The HTTP client for one pod."""

    def __init__(self, session: aiohttp.ClientSession, pod: str, api_key: str | None) -> None:
        self._session = session
        self.pod = pod
        self.engine = DEFAULT_ENGINE  # Until its models, or else its metrics, say which it is.
        self.on_engine_change: Callable[[], None] = lambda: None
        self._has_listed_models = False
        # Compressing a page would cost the pod's event loop more than sending it.
        self._headers = {"accept-encoding": "identity"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._last_page: tuple[int, MetricsPage] | None = None

    async def metrics(self) -> MetricsPage:
        page = await self.get("/metrics")
        if not self._has_listed_models:
            self._set_engine(engine_of_metrics(page))
        fingerprint = self.engine.fingerprint_metrics(page)
        if self._last_page is None or self._last_page[0] != fingerprint:
            try:
                self._last_page = fingerprint, self.engine.parse_metrics(page)
            except PageTooLargeError as error:
                raise PodError(f"/metrics has {error}", 200, "too_large") from None
        return self._last_page[1]

    async def models(self) -> tuple[ServedModel, ...]:
        """Lists the pod's models, and learns its engine from them."""
        page = await self.get("/v1/models")
        if (models := parse_models(page)) is None:
            raise PodError("/v1/models is not a list of models")
        self._has_listed_models = True
        self._set_engine(engine_of(page))
        return tuple(map(self.engine.as_requested, models))

    def _set_engine(self, engine: Engine) -> None:
        if engine is not self.engine:
            self.engine, self._last_page = engine, None
            self.on_engine_change()

    async def get(self, path: str) -> bytes:
        asked_at, url, page = time.monotonic(), f"http://{self.pod}{path}", bytearray()
        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                self._session.get(url, headers=self._headers, allow_redirects=False) as response,
            ):
                async for chunk in response.content.iter_any():
                    page += chunk
                    if len(page) > MAX_PAGE_BYTES:
                        cause = f"{path} is over {MAX_PAGE_BYTES >> 20} MiB"
                        raise PodError(cause, response.status, "too_large")
        except TimeoutError:
            if time.monotonic() - asked_at > TIMEOUT_S + _STALL_S:
                raise LocalError("the picker was stalled") from None
            raise PodError(f"{path} took over {TIMEOUT_S:g} s", fault="timeout") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _SHORTAGES:
                raise LocalError("the picker is out of sockets or memory") from None
            fault, cause = _explain(error, path)
            raise PodError(cause, fault=fault) from None
        if response.status != 200:
            fix = ": put its key in --pod-api-key-file" if response.status in (401, 403) else ""
            raise PodError(f"{path} answered {response.status}{fix}", response.status)
        return bytes(page)


def _explain(error: Exception, path: str) -> tuple[ReadFault, str]:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return "untrusted", "its TLS certificate is not from the CA of --pod-ca-file"
        case aiohttp.ClientSSLError():
            return "no_tls", "it speaks no TLS, though --pod-ca-file or --pod-tls says so"
        case aiohttp.ServerDisconnectedError():
            return "hung_up", f"it hung up on {path}: if it speaks HTTPS, give --pod-ca-file"
        case aiohttp.ClientConnectorError():
            return "refused", "cannot connect, so it gets no requests while others can"
    return "bad_answer", f"{path} cannot be read ({type(error).__name__})"
