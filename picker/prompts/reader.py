"""Reads each request by the best of three ways: our tokenizer, a pod's, or the text itself."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Final

import aiohttp
from msgspec import Struct
from msgspec.structs import replace

from picker.core import ServedModel
from picker.prompts.apis import ChatPrompt, IdPrompt, UnreadableError
from picker.prompts.effort import FULL, ORDINARY, QUICK, Effort, TooMuchWorkError
from picker.prompts.lane import Lane
from picker.prompts.parsed_request import ParsedRequest
from picker.prompts.request import (
    CONTAINER_STARTS,
    MAX_TOKENS,
    ORDINARY_BODY_BYTES,
    Request,
    count_bytes,
    decompress,
    parse_request,
    skim_request,
)
from picker.prompts.tokenizers.text import read_as_text
from picker.prompts.tokenizers import (
    Model,
    PodError,
    PodTokenizer,
    RenderError,
    RenderLimitError,
    TokenizerFiles,
    TokenizerLoader,
    check_files,
    hub_names,
    kinds_of,
    names_a_folder,
    read_folder,
)

_log = logging.getLogger(__name__)

# The longest that a request spends in each lane, the queue and any call to a pod included.
_ORDINARY_WAIT_S: Final = 1.0
_LARGE_WAIT_S: Final = 5.0
# A pod's share of that time. The rest is for reading the prompt as text if the pod fails.
_POD_SHARE: Final = 0.8
_FEW_CONTAINERS: Final = 32
_MIN_COUNTED_BYTES: Final = 64 << 10
_MAX_MODELS: Final = 64
_MAX_TOKENIZERS: Final = 8

_LOGGED_AS: Final = {
    "pod": "tokenised by a pod",
    "text": "routed by hashes of its text",
    None: "routed without a prompt",
}


class _ForPod(Struct, frozen=True):
    request: Request
    model: Model
    cause: str | None  # None when there is no proof at all; the event loop can say why.


class PromptReader:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        *,
        tokenizer: str | None = None,
        max_prefix_tokens: int | None = None,
        api_key: str | None = None,
    ) -> None:
        self._session = session
        self._tokenizer = tokenizer
        self._max_prefix_tokens = max_prefix_tokens or MAX_TOKENS
        self._api_key = api_key
        self._files: TokenizerFiles | None = None
        if tokenizer is not None and names_a_folder(tokenizer):
            self._files = read_folder(tokenizer)
            check_files(tokenizer, self._files)
        self._models: dict[str, Model] = {}
        # Adapters too, and None for a request that names no model. Replaced whole: threads read it.
        self._by_name: dict[str | None, Model] = {}
        self._loaders: dict[tuple[str, ...], TokenizerLoader] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._ordinary = Lane("ordinary", threads=2)
        # One thread, as a large prompt takes hundreds of megabytes while it is read.
        self._large = Lane("large", threads=1, at_once=8)
        self._logged: set[tuple[str | None, str]] = set()

    def set_pod(self, pod: str, models: tuple[ServedModel, ...]) -> None:
        """Call when a pod is first listed, when its models change, and after it restarts."""
        bases = {served.name: served for served in models if served.parent is None}
        for name, model in self._models.items():
            if name not in bases:
                model.remove_pod(pod)
        for name, base in bases.items():
            if name not in self._models:
                if len(self._models) >= _MAX_MODELS:
                    continue
                self._models[name] = Model(name)
            # Some releases give an adapter's parent as the weights' location.
            adapters = [m.name for m in models if m.parent and m.parent in (name, base.root)]
            names = frozenset([name, *adapters])
            client = PodTokenizer(
                self._session, pod, self._api_key, name, names, base.max_model_len
            )
            if task := self._models[name].set_pod(client, self._loader_for(base)):
                self._watch(task)
        self._tidy()

    def remove_pod(self, pod: str) -> None:
        for model in self._models.values():
            model.remove_pod(pod)
        self._tidy()

    async def read(
        self, method: str, path: str, content_encoding: str | None, body: bytes
    ) -> ParsedRequest:
        """Raises nothing but cancellation.

        Waits at most 1 s for an ordinary prompt, and 5 s more for one that proves large. When the
        time is up, the request is skimmed and its fallback is `busy`.
        """
        try:
            reading = await self._read(method, path, content_encoding, body)
        except Exception as error:
            # The message could quote the prompt.
            if self._is_first(None, type(error).__name__):
                _log.error("reading a request failed with %s", type(error).__name__)
            return ParsedRequest(fallback="internal_error")
        return self._noted(reading)

    def skim(
        self, method: str, path: str, content_encoding: str | None, body: bytes
    ) -> ParsedRequest:
        """The cheapest reading, for a picker that is behind: no prompt, so it is routed by load."""
        return self._noted(skim_request(method, path, content_encoding, body, "behind"))

    def _noted(self, reading: ParsedRequest) -> ParsedRequest:
        if reading.fallback and self._is_first(reading.source, reading.fallback):
            _log.log(
                logging.WARNING if reading.fallback.startswith("pod_") else logging.INFO,
                "a request was %s: %s (logged once; the metrics count the rest)",
                _LOGGED_AS[reading.source],
                reading.fallback,
            )
        return reading

    @property
    def settled(self) -> bool:
        """Whether each pod's first load and probe has ended, well or not."""
        return not any(model.pending for model in self._models.values())

    @property
    def models(self) -> Collection[Model]:
        return self._models.values()

    def sources(self) -> dict[str, str]:
        return {name: model.source for name, model in self._models.items()}

    async def close(self) -> None:
        self._ordinary.close()
        self._large.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _read(
        self, method: str, path: str, encoding: str | None, body: bytes
    ) -> ParsedRequest:
        def attempt(effort: Effort) -> ParsedRequest | _ForPod:
            return self._read_here(_parse_within(effort, method, path, encoding, body), effort)

        try:
            if len(body) <= ORDINARY_BODY_BYTES:
                with suppress(TooMuchWorkError):
                    step = attempt(QUICK)
                    if isinstance(step, ParsedRequest):
                        return step
                    return await self._ask_pod(step, _ORDINARY_WAIT_S, None)
                with suppress(TooMuchWorkError):
                    work = partial(attempt, ORDINARY)
                    return await self._read_in(self._ordinary, _ORDINARY_WAIT_S, work)
            return await self._read_in(self._large, _LARGE_WAIT_S, partial(attempt, FULL))
        except TimeoutError:
            return skim_request(method, path, encoding, body, "busy")

    async def _read_in(
        self, lane: Lane, wait_s: float, attempt: Callable[[], ParsedRequest | _ForPod]
    ) -> ParsedRequest:
        async with lane.turn(wait_s):
            step = await lane.run(attempt)
            return (
                step if isinstance(step, ParsedRequest) else await self._ask_pod(step, wait_s, lane)
            )

    async def _ask_pod(self, step: _ForPod, wait_s: float, lane: Lane | None) -> ParsedRequest:
        """Without a lane, the prompt is small enough for the event loop to read as text."""
        not_local = step.cause or step.model.cause_without_proof()
        limit = min(step.model.max_tokens, self._max_prefix_tokens)
        try:
            ids = await step.model.ask_pod(step.request, _POD_SHARE * wait_s)
        except PodError as error:
            as_text = partial(read_as_text, step.request, error.args[0], limit)
        else:
            return step.request.reading("pod", ids, limit, fallback=not_local)
        return await lane.run(as_text) if lane else as_text()

    def _read_here(self, request: Request, effort: Effort) -> ParsedRequest | _ForPod:
        prompt = request.prompt
        if prompt is None:
            return request.facts
        model = self._by_name.get(request.facts.model)
        context = model.max_tokens if model else MAX_TOKENS
        limit = min(context, self._max_prefix_tokens)
        if request.keep_tokens is not None and request.keep_tokens > context:
            request = replace(request, keep_tokens=context)
        if isinstance(prompt, IdPrompt):
            return request.reading("client", prompt.ids, limit)
        cause = request.text_only_cause()
        if cause is not None or model is None:
            return read_as_text(request, cause or "unknown_model", limit)
        proof = model.proof
        if proof and kinds_of(prompt) <= proof.proven:
            try:
                return proof.tokenizer.read(request, limit, effort)
            except RenderLimitError:  # A pod would be as slow.
                return read_as_text(request, "template_limit", limit)
            except RenderError:
                cause = "template_error"
        elif proof:
            cause = "unproven"
        if request.has_media():  # A pod would fetch it.
            return read_as_text(request, "media", limit)
        if len(request.json) > effort.pod_bytes:
            raise TooMuchWorkError
        return _ForPod(request, model, cause)

    def _loader_for(self, base: ServedModel) -> TokenizerLoader | None:
        names = (self._tokenizer,) if self._tokenizer else hub_names(base)
        if names in self._loaders:
            return self._loaders[names]
        if not names or len(self._loaders) >= _MAX_TOKENIZERS:
            if self._is_first(None, "no_loader"):
                _log.warning(
                    "no local tokenizer for %s, so pods will tokenise: %s",
                    base.name,
                    f"{_MAX_TOKENIZERS} are loaded already"
                    if names
                    else "the pod gives no hub name; --tokenizer can name one, or a folder",
                )
            return None
        loader = self._loaders[names] = TokenizerLoader(names, self._files)
        self._watch(loader.task)
        return loader

    def _tidy(self) -> None:
        self._models = {name: model for name, model in self._models.items() if model.pods}
        by_name: dict[str | None, Model] = {
            name: model
            for model in self._models.values()
            for pod in model.pods.values()
            for name in pod.names
        }
        if self._models:
            by_name[None] = next(iter(self._models.values()))
        self._by_name = by_name
        in_use = {loader for model in self._models.values() for loader in model.loaders.values()}
        for names, loader in list(self._loaders.items()):
            if loader not in in_use:
                loader.task.cancel()
                del self._loaders[names]

    def _watch(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _is_first(self, source: str | None, cause: str) -> bool:
        is_new = (source, cause) not in self._logged
        self._logged.add((source, cause))
        return is_new


def _parse_within(
    effort: Effort, method: str, path: str, encoding: str | None, body: bytes
) -> Request:
    """Raises `TooMuchWorkError`."""
    if effort is FULL:
        return parse_request(method, path, encoding, body)
    if encoding and effort is QUICK:
        raise TooMuchWorkError
    try:
        body = decompress(encoding, body, ORDINARY_BODY_BYTES)
    except UnreadableError as error:
        if error.args[0] == "too_large":
            raise TooMuchWorkError from None
        return parse_request(method, path, encoding, body)
    # Converting a body to chat is Python too, and comes before its items can be counted.
    if _has_more_containers(body, effort.containers):
        raise TooMuchWorkError
    request = parse_request(method, path, None, body)
    if _has_more_items(request, effort.items):
        raise TooMuchWorkError
    return request


def _has_more_containers(body: bytes, limit: int) -> bool:
    """False for any short body, as that is quick to decode whatever it holds."""
    if len(body) <= _MIN_COUNTED_BYTES or all(_has_few(body, byte) for byte in CONTAINER_STARTS):
        return False
    return count_bytes(body, CONTAINER_STARTS) > limit


def _has_few(body: bytes, byte: int) -> bool:
    # Skipping from one to the next is quicker still than counting, while they are few.
    at = 0
    return any(not (at := body.find(byte, at) + 1) for _ in range(_FEW_CONTAINERS))


def _has_more_items(request: Request, limit: int) -> bool:
    prompt = request.prompt
    if not isinstance(prompt, ChatPrompt):
        return False
    items = len(prompt.messages) + len(prompt.tools or ())
    for message in prompt.messages[:limit]:
        items += len(message.tool_calls or ())
        items += len(message.content) if isinstance(message.content, list) else 0
    return items > limit
