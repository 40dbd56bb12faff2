"""The first half of a split request, as llm-d's routing sidecar sends it to a prefill pod."""

from ipaddress import ip_address
from typing import NamedTuple

import aiohttp
import msgspec
from aiohttp import web

from loadgen.pod.api.chat import Json
from loadgen.pod.api.requests import RANK_HEADER, RefusalError

PREFILLER_HEADER = "x-prefiller-host-port"

_PASSED_HEADERS = ("authorization", RANK_HEADER)


class Prefill(NamedTuple):
    pod: str
    transfer_params: Json | None
    cached_tokens: int


class Sidecar:
    def __init__(self, listed: tuple[str, ...]) -> None:
        self._listed = listed
        self._http: aiohttp.ClientSession | None = None

    async def prefill(self, request: web.Request, body: Json) -> Prefill | None:
        """None if the request names no prefill pod. Its failure is the request's, as in llm-d."""
        pod = request.headers.get(PREFILLER_HEADER, "").partition(",")[0].strip()
        if not pod:
            return None
        if pod not in self._listed and not _is_loopback(pod):
            raise RefusalError(403, "The prefill pod is neither on loopback nor allowed by a flag")
        limit = "max_output_tokens" if request.path == "/v1/responses" else "max_completion_tokens"
        leg = body | {"stream": False, "stream_options": None, "max_tokens": 1, limit: 1}
        leg["kv_transfer_params"] = {"do_remote_decode": True, "do_remote_prefill": False}
        headers = {n: request.headers[n] for n in _PASSED_HEADERS if n in request.headers}
        self._http = self._http or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        try:
            async with self._http.post(
                f"http://{pod}{request.path}",
                data=msgspec.json.encode(leg),
                headers=headers | {"content-type": "application/json"},
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise RefusalError(response.status, "The prefill pod refused the request")
                answer = msgspec.json.decode(await response.read(), type=Json)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            raise RefusalError(502, "The prefill pod gave no answer") from None
        details = answer.get("usage", {}).get("prompt_tokens_details") or {}
        return Prefill(pod, answer.get("kv_transfer_params"), details.get("cached_tokens", 0))

    async def close(self) -> None:
        if self._http:
            await self._http.close()


def _is_loopback(endpoint: str) -> bool:
    host, _, port = endpoint.rpartition(":")
    try:
        address = ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return address.is_loopback and "%" not in host and port.isascii() and port.isdigit()
