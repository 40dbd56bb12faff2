"""Bounded reads of a pod's own HTTP routes."""

import aiohttp
import msgspec

from picker.core._observations import ServedModel
from picker.fleet._metrics import MetricsPage
from picker.fleet._status import ReadFault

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


class _ModelList(msgspec.Struct):
    data: list[_Model]


def parse_models(page: bytes) -> tuple[ServedModel, ...] | None:
    try:
        models = msgspec.json.decode(page, type=_ModelList).data
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return tuple(ServedModel(model.id, model.root, model.parent) for model in models[:MAX_MODELS])


class PodApi:
    def __init__(self, session: aiohttp.ClientSession, pod: str, api_key: str | None) -> None:
        self._session = session
        self.pod = pod
        # Compressing a page would cost the pod's event loop more than sending it.
        self._headers = {"accept-encoding": "identity"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"

    async def metrics(self) -> MetricsPage:
        return MetricsPage(await self.get("/metrics"))

    async def models(self) -> tuple[ServedModel, ...]:
        models = parse_models(await self.get("/v1/models"))
        if models is None:
            raise PodError("/v1/models is not a list of models")
        return models

    async def get(self, path: str) -> bytes:
        try:
            async with self._session.get(
                f"http://{self.pod}{path}",
                headers=self._headers,
                allow_redirects=False,
                raise_for_status=False,
                timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
            ) as response:
                status = response.status
                page = bytearray()
                async for chunk in response.content.iter_any():
                    page += chunk
                    if len(page) > MAX_PAGE_BYTES:
                        raise PodError(f"{path} is over {MAX_PAGE_BYTES >> 20} MiB", status)
        except TimeoutError:
            raise PodError(f"{path} took over {TIMEOUT_S:g} s", fault="timeout") from None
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
        return bytes(page)
