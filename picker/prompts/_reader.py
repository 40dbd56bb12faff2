"""Reads each request by the best of three ways: our tokenizer, a pod's, or the text itself."""

import asyncio
import logging
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Final, TypeVar

import aiohttp
from msgspec import Struct

from picker.core._observations import ServedModel
from picker.prompts._encoder import NotQuickError
from picker.prompts._files import TokenizerFiles, hub_names, names_a_folder, read_folder
from picker.prompts._loader import TokenizerLoader
from picker.prompts._local import check_files
from picker.prompts._model import Model
from picker.prompts._pod import PodError, PodTokenizer
from picker.prompts._probes import kinds_of
from picker.prompts._prompt import ChatPrompt, IdPrompt
from picker.prompts._reading import Reading
from picker.prompts._request import Request, count_bytes, parse_request
from picker.prompts._template import RenderError, RenderLimitError
from picker.prompts._text import read_as_text

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

# A hop to a thread costs more than reading a long prompt whose start was seen before. So the
# event loop begins any body up to these bounds, and gives up if much of the work is still to do.
_MAX_INLINE_BYTES: Final = 1 << 20
_MAX_INLINE_ITEMS: Final = 256  # Messages, parts, calls and tools, each a few µs of Python.
# Converting a body to chat is Python too, and comes before its items can be counted.
_MAX_INLINE_OBJECTS: Final = 4096
_FEW_OBJECTS: Final = 32
_MIN_COUNTED_BYTES: Final = 64 << 10
_THREADS: Final = 2
_MAX_QUEUED: Final = 1024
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
        self._max_tokens = max_prefix_tokens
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
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="prompts")
        self._queued = 0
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
            client = PodTokenizer(self._session, pod, self._api_key, name, names)
            if task := self._models[name].set_pod(client, self._loader_for(base)):
                self._watch(task)
        self._tidy()

    def remove_pod(self, pod: str) -> None:
        for model in self._models.values():
            model.remove_pod(pod)
        self._tidy()

    async def read(
        self, method: str, path: str, content_encoding: str | None, body: bytes
    ) -> Reading:
        """Raises nothing but cancellation."""
        try:
            reading = await self._read(method, path, content_encoding, body)
        except Exception as error:
            # The message could quote the prompt.
            if self._is_first(None, type(error).__name__):
                _log.error("reading a request failed with %s", type(error).__name__)
            return Reading(fallback="internal_error")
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
        self._threads.shutdown(wait=False)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _read(self, method: str, path: str, encoding: str | None, body: bytes) -> Reading:
        request = parse_request(method, path, None, body) if _is_light(encoding, body) else None
        step = None
        if request and _count_items(request) <= _MAX_INLINE_ITEMS:
            with suppress(NotQuickError):
                step = self._read_here(request, quickly=True)
        is_long = step is None
        if step is None:
            if self._queued >= _MAX_QUEUED:
                return Reading(fallback="busy")
            step = await self._run(
                is_long,
                lambda: self._read_here(request or parse_request(method, path, encoding, body)),
            )
        if isinstance(step, Reading):
            return step
        not_local = step.cause or step.model.cause_without_proof()
        try:
            ids = await step.model.ask_pod(step.request)
        except PodError as error:
            cause = error.args[0]
            return await self._run(
                is_long, lambda: read_as_text(step.request, cause, self._max_tokens)
            )
        return step.request.reading("pod", ids, self._max_tokens, fallback=not_local)

    def _read_here(self, request: Request, *, quickly: bool = False) -> Reading | _ForPod:
        prompt = request.prompt
        if prompt is None:
            return request.facts
        if isinstance(prompt, IdPrompt):
            return request.reading("client", prompt.ids, self._max_tokens)
        model = self._by_name.get(request.facts.model)
        cause = request.text_only_cause()
        if cause is not None or model is None:
            return read_as_text(request, cause or "unknown_model", self._max_tokens)
        proof = model.proof
        if proof and kinds_of(prompt) <= proof.proven:
            try:
                return proof.tokenizer.read(request, self._max_tokens, quickly=quickly)
            except RenderLimitError:  # A pod would be as slow.
                return read_as_text(request, "template_limit", self._max_tokens)
            except RenderError:
                cause = "template_error"
        elif proof:
            cause = "unproven"
        if request.has_media():  # A pod would fetch it.
            return read_as_text(request, "media", self._max_tokens)
        return _ForPod(request, model, cause)

    async def _run(self, is_long: bool, work: Callable[[], _T]) -> _T:
        if not is_long:
            return work()
        self._queued += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._queued -= 1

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


def _is_light(encoding: str | None, body: bytes) -> bool:
    if encoding or len(body) > _MAX_INLINE_BYTES:
        return False
    if len(body) <= _MIN_COUNTED_BYTES:
        return True
    # Skipping from one object to the next is quicker still than counting, while they are few.
    at = 0
    for _ in range(_FEW_OBJECTS):
        if not (at := body.find(b"{", at) + 1):
            return True
    return count_bytes(body, b"{") <= _MAX_INLINE_OBJECTS


def _count_items(request: Request) -> int:
    prompt = request.prompt
    if not isinstance(prompt, ChatPrompt):
        return 0
    items = len(prompt.messages) + len(prompt.tools or ())
    for message in prompt.messages[:_MAX_INLINE_ITEMS]:
        items += len(message.tool_calls or ())
        items += len(message.content) if isinstance(message.content, list) else 0
    return items
