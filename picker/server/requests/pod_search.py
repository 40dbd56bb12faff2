"""Asks the pods what only they can say: their models, a stored response, and who takes a salt."""

import asyncio
import contextlib
import re
import time
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary

import msgspec

from picker.core import Pod, Router, address_of
from picker.extproc import Document
from picker.server.health import Origin, PodCalls
from picker.server.requests.catalog import ModelCatalog
from picker.server.requests.result import RequestResult

_MAX_CALLS_AT_ONCE = 256
_MODELS_PATH = re.compile(r"/v1/models(?:/(.*))?$")
_MODELS_TRIES = 2  # Of the pods that list the same models.
_SEARCH_TIMEOUT_S = 4.0
# A pod can come back on the same address with another release.
_SCHEMA_KEPT_S = 60.0
_ASK_AGAIN_S = 2.0
_TAKERS_KEPT_S = 0.25  # So that most requests make no loop over the pool.
# Every supported vLLM takes a salt on these.
_ALWAYS_SALTED = ("chat", "completions", "responses")


class PodSearch:
    """Puts one question to many pods at once, within a bound on calls."""

    def __init__(self, router: Router, catalog: ModelCatalog, calls: PodCalls) -> None:
        self._router = router
        self._catalog = catalog
        self._calls = calls
        self._turns = asyncio.Semaphore(_MAX_CALLS_AT_ONCE)
        self._schemas: WeakKeyDictionary[Pod, _Schema] = WeakKeyDictionary()
        # The last answer of `salt_takers`: its path and pool version, its expiry, and the pods.
        self._takers: tuple[object, float, tuple[str, ...]] = None, 0.0, ()

    async def list_models(self, pods: Collection[str], result: RequestResult) -> Document | None:
        """The answer to a GET of /v1/models, or of one model. None leaves the request to a pod.

        The pods are asked each time, so that their own key decides who sees which.
        """
        wanted = _MODELS_PATH.search(result.path)
        if not wanted or result.headers.get(":method") != "GET":
            return None

        async def ask(alike: list[str]) -> list[dict[str, Any]]:
            for name in alike[:_MODELS_TRIES]:
                async with self._turns:
                    pod, as_client = self._router.pods.get(name), not result.has_own_key
                    if pod and (
                        models := await self._calls.models(pod, result.origin, as_client=as_client)
                    ):
                        return models
            return []

        by_listing: dict[object, list[str]] = {}
        for pod in sorted(pods):
            by_listing.setdefault(self._catalog.listing(pod) or address_of(pod), []).append(pod)
        listings = await asyncio.gather(*map(ask, by_listing.values()))
        models = {each["id"]: each for listing in listings for each in listing}
        if "anthropic-version" in result.headers:
            models = {name: _for_anthropic(each) for name, each in models.items()}
        if name := unquote(wanted[1] or ""):
            return Document(msgspec.json.encode(models[name])) if name in models else None
        page = {"object": "list", "data": list(models.values()), "has_more": False}
        return Document(msgspec.json.encode(page)) if models else None

    async def find_stored_response(self, response_id: str, origin: Origin) -> None:
        """Tells the router which pod has it. The router forgets that in a restart, and with age."""
        if self._router.pod_with_response(response_id) in self._router.pods:
            return None

        async def ask(pod: Pod) -> Pod | None:
            async with self._turns:
                return pod if await self._calls.has_response(pod, response_id, origin) else None

        asking = [asyncio.create_task(ask(pod)) for pod in self._one_per_address()]
        try:
            with contextlib.suppress(TimeoutError):
                for answer in asyncio.as_completed(asking, timeout=_SEARCH_TIMEOUT_S):
                    if holder := await answer:
                        return self._router.response_stored(response_id, holder.name)
        finally:
            for task in asking:
                task.cancel()

    async def salt_takers(self, route: str, path: str) -> tuple[str, ...] | None:
        """The pods that do not ignore `cache_salt` on this path. None means all.

        Older vLLM has no such field in its Messages and pooling APIs, and says nothing of it.
        """
        if route in _ALWAYS_SALTED:
            return None
        path = path.rstrip("/")
        question = path, self._router.pool_version
        last_question, expires_s, last_takers = self._takers
        if question == last_question and time.monotonic() < expires_s:
            return last_takers
        schemas = {pod: self._schema_of(pod) for pod in self._one_per_address()}
        while True:
            takers = [address_of(pod.name) for pod, each in schemas.items() if each.salts(path)]
            waiting = [each.reading for each in schemas.values() if not each.reading.done()]
            if takers and not waiting:
                self._takers = question, time.monotonic() + _TAKERS_KEPT_S, tuple(takers)
            if takers or not waiting:
                return tuple(takers)
            await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)

    def _one_per_address(self) -> list[Pod]:
        return [pod for pod in self._router.pods.values() if not pod.rank]

    def _schema_of(self, pod: Pod) -> "_Schema":
        known = self._schemas.get(pod)
        if known is None or known.is_old():
            reading = asyncio.create_task(self._calls.unsalted_paths(pod))
            known = self._schemas[pod] = _Schema(reading, known.unsalted_paths() if known else None)
        return known


def _for_anthropic(model: dict[str, Any]) -> dict[str, Any]:
    """Adds the fields that Anthropic's clients expect, with 1970 for an unknown time."""
    return {
        "type": "model",
        "display_name": model["id"],
        "created_at": "1970-01-01T00:00:00Z",
    } | model


class _Schema:
    """What one pod's OpenAPI schema says of salts. The last answer stands until the next."""

    def __init__(
        self, reading: asyncio.Task[frozenset[str] | None], before: frozenset[str] | None
    ) -> None:
        self.reading = reading
        self._before = before
        self._asked_s = time.monotonic()

    def unsalted_paths(self) -> frozenset[str] | None:
        return self.reading.result() if self.reading.done() else self._before

    def salts(self, path: str) -> bool:
        unsalted = self.unsalted_paths()
        return unsalted is not None and not any(path.endswith(each) for each in unsalted)

    def is_old(self) -> bool:
        kept_s = _ASK_AGAIN_S if self.unsalted_paths() is None else _SCHEMA_KEPT_S
        return self.reading.done() and time.monotonic() - self._asked_s > kept_s
