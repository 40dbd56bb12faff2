"""The small requests that the picker sends to a pod on account of a client's request."""

import errno
import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, TypeAlias

import aiohttp
from msgspec import Struct

from picker.core import Pod, address_of
from picker.extproc import RANK
from picker.records import ResponseScanner

ProbeResult: TypeAlias = Literal[
    "passed",
    "declined",  # With 401 or 404, say: it answers, and shows nothing of its engine.
    "full",
    "failed",
    "unreachable",
    "timed_out",
    "not_sent",  # For a lack of ours.
]

_TIMEOUT_S = 3.0
_MAX_PAGE_BYTES = 8 << 20
_OUR_OWN_LACK = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)
_RESPONSE_ID = re.compile(r"\w[\w.:-]*", re.ASCII)
_CHAT = (
    "/v1/chat/completions",
    {"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1, "stream": True},
)
_COMPLETION = ("/v1/completions", {"prompt": "ping", "max_tokens": 1, "stream": True})
# By the route of the request that failed, so that the probe takes the same path through the pod.
_PROBES: dict[str, tuple[str, Mapping[str, object]]] = {
    "chat": _CHAT,
    "messages": _CHAT,
    "responses": _CHAT,
    "embeddings": ("/v1/embeddings", {"input": "ping"}),
}


class Origin(Struct, frozen=True):
    """The client's request that a call is made for."""

    route: str = "completions"
    authorization: str | None = None  # Used if we have no key of our own for the pods.

    def __repr__(self) -> str:
        return f"Origin({self.route})"


class PodCalls:
    def __init__(self, session: aiohttp.ClientSession, api_key: str | None) -> None:
        self._session = session
        self._api_key = api_key

    async def probe(self, pod: Pod, origin: Origin) -> ProbeResult:
        """Asks for one token, with a prompt that no client has had a hand in."""
        path, body = _PROBES.get(origin.route, _COMPLETION)
        model = {"model": pod.models[0]} if pod.models else {}
        scanner = ResponseScanner(None, responses_api=False)
        try:
            async with self._call(pod, path, origin, {**body, **model}) as response:
                status = response.status
                async for data in response.content.iter_any():
                    scanner.feed(data)
        except TimeoutError:
            return "timed_out"
        except aiohttp.ClientConnectorError as error:
            return "not_sent" if error.errno in _OUR_OWN_LACK else "unreachable"
        except (aiohttp.ClientError, OSError):
            return "failed"
        if stream_error := scanner.error:
            return "full" if stream_error.status == 503 else "failed"
        if status >= 500 and status not in (501, 503):  # 501 is for what the pod does not offer.
            return "failed"
        return "passed" if status == 200 else "full" if status == 503 else "declined"

    async def has_response(self, pod: Pod, response_id: str, origin: Origin) -> bool:
        """Whether the pod has stored that response. Its content is left unread."""
        if not _RESPONSE_ID.fullmatch(response_id):
            return False
        try:
            async with self._call(pod, f"/v1/responses/{response_id}", origin) as response:
                return response.status == 200
        except (aiohttp.ClientError, OSError):
            return False

    async def models(self, pod: Pod, origin: Origin, *, as_client: bool) -> list[dict[str, Any]]:
        """The entries of its /v1/models; none if it refuses. `as_client` leaves our own key out."""
        try:
            async with self._call(pod, "/v1/models", origin, as_client=as_client) as response:
                if response.status != 200 or (response.content_length or 0) > _MAX_PAGE_BYTES:
                    return []
                return [
                    each for each in (await response.json())["data"] if isinstance(each["id"], str)
                ]
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError):
            return []

    async def unsalted_paths(self, pod: Pod) -> frozenset[str] | None:
        """The routes whose body has no `cache_salt`, by the pod's schema. None for no answer.

        A pod that hides its schema, and a route that has none, such as /invocations, are taken to
        honour the salt, as vLLM 0.32 does.
        """
        try:
            async with self._call(pod, "/openapi.json", Origin()) as response:
                if response.status != 200 or (response.content_length or 0) > _MAX_PAGE_BYTES:
                    return None if response.status >= 500 else frozenset()
                return _lacking_salt(await response.json())
        except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError, AttributeError):
            return frozenset()  # It is no schema.
        except (aiohttp.ClientError, OSError):
            return None

    def _call(
        self, pod: Pod, path: str, origin: Origin, body: object = None, *, as_client: bool = False
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        has_key = self._api_key and not as_client
        authorization = f"Bearer {self._api_key}" if has_key else origin.authorization
        headers = {"authorization": authorization} if authorization else {}
        if pod.rank is not None:
            headers[RANK] = str(pod.rank)
        return self._session.request(
            "GET" if body is None else "POST",
            f"http://{address_of(pod.name)}{path}",
            json=body,
            headers=headers,
            allow_redirects=False,
            raise_for_status=False,
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
        )


def _lacking_salt(openapi: Any) -> frozenset[str]:
    schemas, lacking = openapi["components"]["schemas"], set()
    for path, methods in openapi["paths"].items():
        content = methods.get("post", {}).get("requestBody", {}).get("content", {})
        schema = content.get("application/json", {}).get("schema", {})
        for form in schema.get("anyOf", [schema]):
            name = form.get("$ref", "").rpartition("/")[2]
            if name and "cache_salt" not in schemas[name].get("properties", ()):
                lacking.add(path)
    return frozenset(lacking)
