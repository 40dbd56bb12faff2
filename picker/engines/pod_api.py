"""Bounded reads of a pod's own HTTP routes."""

import asyncio

import aiohttp
import msgspec

from picker.core import ServedModel
from picker.discovery import host_of
from picker.engines.plain_http import PlainConnection
from picker.engines.status import ReadFault
from picker.engines.vllm import MetricsPage, PageTooLargeError, fingerprint

TIMEOUT_S = 3.0
MAX_PAGE_BYTES = 8 << 20
MAX_MODELS = 4096


class PodError(Exception):
    """A read failed. The message says why, and never quotes the pod's answer."""

    def __init__(
        self, cause: str, status: int | None = None, fault: ReadFault = "bad_answer"
    ) -> None:
        super().__init__(cause)
        self.fault: ReadFault = "denied" if status in (401, 403) else fault
        self.status = status


class UnreachableError(PodError):
    """The port takes no connection, so requests would fail too."""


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
    def __init__(self, session: aiohttp.ClientSession, pod: str, api_key: str | None) -> None:
        self._session = session
        self.pod = pod
        # Compressing a page would cost the pod's event loop more than sending it.
        self._headers = {"accept-encoding": "identity"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._plain_requests: dict[str, bytes] = {}  # For the paths whose last answer was plain.
        self._spare: PlainConnection | None = None
        self._last_page: tuple[int, MetricsPage] | None = None

    def close(self) -> None:
        if self._spare is not None:
            self._spare.close()

    async def metrics(self) -> MetricsPage:
        page = await self.get("/metrics")
        mark = fingerprint(page)
        if self._last_page is None or self._last_page[0] != mark:
            try:
                self._last_page = mark, MetricsPage(page)
            except PageTooLargeError as error:
                raise PodError(f"/metrics has {error}", 200, "too_large") from None
        return self._last_page[1]

    async def models(self) -> tuple[ServedModel, ...]:
        models = parse_models(await self.get("/v1/models"))
        if models is None:
            raise PodError("/v1/models is not a list of models")
        return models

    async def get(self, path: str) -> bytes:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                request = self._plain_requests.pop(path, None)
                if request is not None and (page := await self._get_plain(request)) is not None:
                    self._plain_requests[path] = request
                    return page
                return await self._get_any(path)
        except TimeoutError:
            raise PodError(f"{path} took over {TIMEOUT_S:g} s", fault="timeout") from None

    async def _get_plain(self, request: bytes) -> bytes | None:
        connection, self._spare = self._spare, None
        if connection is None or not connection.is_open:
            host, port = host_of(self.pod), int(self.pod.rpartition(":")[2])
            try:
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: PlainConnection(MAX_PAGE_BYTES), host, port
                )
            except OSError:
                return None
        page = await connection.ask(request)
        self.close()  # Another route may have been read meanwhile, on a connection of its own.
        self._spare = connection
        return page

    async def _get_any(self, path: str) -> bytes:
        try:
            async with self._session.get(
                f"http://{self.pod}{path}",
                headers=self._headers,
                allow_redirects=False,
                raise_for_status=False,
            ) as response:
                status = response.status
                page = bytearray()
                async for chunk in response.content.iter_any():
                    page += chunk
                    if len(page) > MAX_PAGE_BYTES:
                        cause = f"{path} is over {MAX_PAGE_BYTES >> 20} MiB"
                        raise PodError(cause, status, "too_large")
        except aiohttp.ClientConnectorCertificateError:
            raise PodError(
                "its TLS certificate is not from the CA of --pod-ca-file", fault="untrusted"
            ) from None
        except aiohttp.ClientSSLError:
            raise PodError(
                "it speaks no TLS, though --pod-ca-file or --pod-tls says so", fault="no_tls"
            ) from None
        except aiohttp.ServerDisconnectedError:
            raise PodError(
                f"it hung up on {path}: if it speaks HTTPS, give --pod-ca-file", fault="hung_up"
            ) from None
        except aiohttp.ClientConnectorError:
            raise UnreachableError(
                "cannot connect, so it gets no requests while others can", fault="refused"
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise PodError(f"{path} cannot be read ({type(error).__name__})") from None
        if status != 200:
            fix = ": put its key in --pod-api-key-file" if status in (401, 403) else ""
            raise PodError(f"{path} answered {status}{fix}", status)
        if _is_plain(response):
            lines = (f"{name}: {value}\r\n" for name, value in self._headers.items())
            head = f"GET {path} HTTP/1.1\r\nhost: {self.pod}\r\n{''.join(lines)}\r\n"
            self._plain_requests[path] = head.encode()
        return bytes(page)


def _is_plain(response: aiohttp.ClientResponse) -> bool:
    """The URL is the one that was sent, so a session that turns on TLS shows here."""
    return (
        response.request_info.url.scheme == "http"
        and response.version == aiohttp.HttpVersion11
        and response.content_length is not None
        and "content-encoding" not in response.headers
    )
