"""`PromptReader`: from a request's body to its tokens. Read it from the top, then request.py.

The tokens come from the first of three sources that works: our own tokenizer, a pod's, or the
prompt's text, hashed. The work is tried on the event loop, then on the threads for ordinary
prompts, then on the thread for large ones. An attempt that would pass its `WorkLimits` gives up
early and the next takes over, so a costly prompt never holds up a cheap one.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Final, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from picker.core import ServedModel
from picker.prompts.apis import IdPrompt
from picker.prompts.request import (
    EVENT_LOOP,
    LARGE,
    MAX_TOKENS,
    ORDINARY,
    DecodedRequest,
    ParsedRequest,
    TooMuchWorkError,
    WorkLimits,
    decode_request,
    skim_request,
)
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
    read_as_text,
    read_folder,
)

if TYPE_CHECKING:
    import aiohttp

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

# The longest that a request spends in each thread pool, the queue and any call to a pod included.
_ORDINARY_WAIT_S: Final = 1.0
_LARGE_WAIT_S: Final = 5.0
# A pod's share of that time. The rest is for hashing the prompt's text if the pod fails.
_POD_SHARE: Final = 0.8
_MAX_QUEUED_REQUESTS: Final = 1024
_MAX_MODELS: Final = 64
_MAX_TOKENIZERS: Final = 8

_LOGGED_AS: Final = {
    "pod": "tokenised by a pod",
    "text": "routed by hashes of its text",
    None: "routed without a prompt",
}


class _ForPod(Struct, frozen=True):
    """A request that a pod must tokenise, and why we could not."""

    request: DecodedRequest
    model: Model
    cause: str | None  # None when there is no proof at all; the event loop can say why.


class _ThreadPool:
    """Threads and a bounded queue for the requests of one size."""

    def __init__(self, name: str, *, threads: int, at_once: int = _MAX_QUEUED_REQUESTS) -> None:
        """`at_once` bounds the requests that are held decoded, as while a pod tokenises them."""
        self.threads = ThreadPoolExecutor(threads, thread_name_prefix=f"prompts-{name}")
        self._slots = asyncio.Semaphore(at_once)
        self._requests = 0

    @asynccontextmanager
    async def admit(self, wait_s: float) -> AsyncIterator[None]:
        """Raises `TimeoutError` if the wait and the block pass `wait_s`, or the queue is full."""
        if self._requests >= _MAX_QUEUED_REQUESTS:
            raise TimeoutError
        self._requests += 1
        try:
            async with asyncio.timeout(wait_s), self._slots:
                yield
        finally:
            self._requests -= 1

    async def run(self, work: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self.threads, work)


class PromptReader:
    """Turns requests into tokens, and keeps a tokenizer for each model that the pods serve."""

    def __init__(
        self,
        session: "aiohttp.ClientSession",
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
        self._ordinary = _ThreadPool("ordinary", threads=2)
        # One thread, as a large prompt takes hundreds of megabytes while it is tokenised.
        self._large = _ThreadPool("large", threads=1, at_once=8)
        self._logged: set[tuple[str | None, str]] = set()

    async def read(
        self, method: str, path: str, content_encoding: str | None, body: bytes
    ) -> ParsedRequest:
        """The request with its tokens. Raises nothing but cancellation.

        Waits at most 1 s for an ordinary prompt, and 5 s more for one that proves large. When the
        time is up, the request is skimmed and its fallback is `busy`.
        """
        try:
            parsed = await self._parse(method, path, content_encoding, body)
        except Exception as error:
            # The message could quote the prompt.
            if self._is_first(None, type(error).__name__):
                _log.error("reading a request failed with %s", type(error).__name__)
            return ParsedRequest(fallback="internal_error")
        return self._log_fallback(parsed)

    async def _parse(
        self, method: str, path: str, encoding: str | None, body: bytes
    ) -> ParsedRequest:
        def attempt(limits: WorkLimits) -> ParsedRequest | _ForPod:
            return self._tokenize(decode_request(method, path, encoding, body, limits), limits)

        async def in_pool(pool: _ThreadPool, limits: WorkLimits, wait_s: float) -> ParsedRequest:
            async with pool.admit(wait_s):
                step = await pool.run(partial(attempt, limits))
                if isinstance(step, ParsedRequest):
                    return step
                return await self._ask_pod(step, wait_s, pool)

        try:
            if len(body) <= ORDINARY.body_bytes:
                with suppress(TooMuchWorkError):
                    step = attempt(EVENT_LOOP)
                    if isinstance(step, ParsedRequest):
                        return step
                    return await self._ask_pod(step, _ORDINARY_WAIT_S, None)
                with suppress(TooMuchWorkError):
                    return await in_pool(self._ordinary, ORDINARY, _ORDINARY_WAIT_S)
            return await in_pool(self._large, LARGE, _LARGE_WAIT_S)
        except TimeoutError:
            return skim_request(method, path, encoding, body, "busy")

    def _tokenize(self, request: DecodedRequest, limits: WorkLimits) -> ParsedRequest | _ForPod:
        """The tokens, if they can be had without asking a pod. Raises `TooMuchWorkError`."""
        prompt = request.prompt
        if prompt is None:
            return request.facts
        model = self._by_name.get(request.facts.model)
        context = model.max_tokens if model else MAX_TOKENS
        max_tokens = min(context, self._max_prefix_tokens)
        if request.keep_tokens is not None and request.keep_tokens > context:
            request = replace(request, keep_tokens=context)
        if isinstance(prompt, IdPrompt):
            return request.with_tokens("client", prompt.ids, max_tokens)
        cause = request.text_only_cause()
        if cause is not None or model is None:
            return read_as_text(request, cause or "unknown_model", max_tokens)
        proof = model.proof
        if proof and kinds_of(prompt) <= proof.proven:
            try:
                return proof.tokenizer.read(request, max_tokens, limits)
            except RenderLimitError:  # A pod would be as slow.
                return read_as_text(request, "template_limit", max_tokens)
            except RenderError:
                cause = "template_error"
        elif proof:
            cause = "unproven"
        if request.has_media():  # A pod would fetch it.
            return read_as_text(request, "media", max_tokens)
        if len(request.json) > limits.pod_bytes:
            raise TooMuchWorkError
        return _ForPod(request, model, cause)

    async def _ask_pod(
        self, step: _ForPod, wait_s: float, pool: _ThreadPool | None
    ) -> ParsedRequest:
        """A pod's tokens, or else the text. With no pool, the event loop hashes the text itself."""
        request, model = step.request, step.model
        not_local = step.cause or model.cause_without_proof()
        max_tokens = min(model.max_tokens, self._max_prefix_tokens)
        try:
            ids = await model.ask_pod(request, _POD_SHARE * wait_s)
        except PodError as error:
            as_text = partial(read_as_text, request, error.args[0], max_tokens)
        else:
            return request.with_tokens("pod", ids, max_tokens, fallback=not_local)
        return await pool.run(as_text) if pool else as_text()

    def skim(
        self, method: str, path: str, content_encoding: str | None, body: bytes
    ) -> ParsedRequest:
        """The request without its prompt, for a picker that is behind. It is routed by load."""
        return self._log_fallback(skim_request(method, path, content_encoding, body, "behind"))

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
                self._session, pod, self._api_key, name, names, base.max_model_len, base.engine
            )
            self._watch(self._models[name].set_pod(client, self._loader_for(base)))
        self._drop_unused()

    def remove_pod(self, pod: str) -> None:
        for model in self._models.values():
            model.remove_pod(pod)
        self._drop_unused()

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
        self._ordinary.threads.shutdown(wait=False)
        self._large.threads.shutdown(wait=False)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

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

    def _drop_unused(self) -> None:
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

    def _log_fallback(self, parsed: ParsedRequest) -> ParsedRequest:
        if parsed.fallback and self._is_first(parsed.source, parsed.fallback):
            _log.log(
                logging.WARNING if parsed.fallback.startswith("pod_") else logging.INFO,
                "a request was %s: %s (logged once; the metrics count the rest)",
                _LOGGED_AS[parsed.source],
                parsed.fallback,
            )
        return parsed

    def _is_first(self, source: str | None, cause: str) -> bool:
        is_new = (source, cause) not in self._logged
        self._logged.add((source, cause))
        return is_new
