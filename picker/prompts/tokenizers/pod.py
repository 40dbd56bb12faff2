"""Tokens from one pod, over HTTP. The engine says which route to call, and with what body.

aiohttp and the engines are imported on first use. The tokenizer's child process imports this
package too, needs neither, and has only a few seconds of CPU.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Final

import msgspec

from picker.prompts.apis import ChatPrompt, TextPrompt, UnreadableError, pack_ids
from picker.prompts.request import MAX_TOKENS, DecodedRequest

if TYPE_CHECKING:
    import aiohttp

_FIRST_OPEN_S: Final = 1.0
_LAST_OPEN_S: Final = 8.0
_REQUEST_AT_FAULT: Final = (400, 413, 422)
_MAX_FAILURES: Final = 2
# A byte of prompt is at most one token, which is at most seven digits and a separator.
_REPLY_BYTES_PER_BYTE: Final = 9
_REPLY_SLACK_BYTES: Final = 1 << 20


class RefusedError(Exception):
    """The pod is well, and rejects this request."""


class PodError(Exception):
    """The pod gave no tokens. The argument is the fallback word."""


class Breaker:
    """A circuit breaker: it stops calls that keep failing, and lets a trial through at times."""

    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._failures = 0
        self._open_s = _FIRST_OPEN_S
        self._trial_at_s = 0.0

    @property
    def is_open(self) -> bool:
        return self._failures >= self._max_failures

    def allows(self, now_s: float) -> bool:
        return not self.is_open or now_s >= self._trial_at_s

    def begin(self, now_s: float) -> None:
        # The next trial is booked now, so one that is cancelled cannot leave the breaker stuck.
        if self.is_open:
            self._open_s = min(2 * self._open_s, _LAST_OPEN_S)
            self._trial_at_s = now_s + self._open_s

    def succeed(self) -> None:
        self._failures = 0
        self._open_s = _FIRST_OPEN_S

    def fail(self, now_s: float) -> None:
        self._failures += 1
        self._trial_at_s = now_s + self._open_s


class PodTokenizer:
    """A client for one pod's tokenizer, for one base model."""

    def __init__(
        self,
        session: "aiohttp.ClientSession",
        address: str,
        api_key: str | None,
        base_model: str,
        names: frozenset[str],
        max_model_len: int | None = None,
        engine: str | None = None,
    ) -> None:
        from picker.engines import DEFAULT_ENGINE, ENGINES

        self._tokenizing = ENGINES.get(engine or "", DEFAULT_ENGINE).tokenizing
        self.address = address
        self.names = names  # The base model and its adapters on this pod.
        self.max_tokens = min(max_model_len or MAX_TOKENS, MAX_TOKENS)
        self.breaker = Breaker(_MAX_FAILURES)
        self.in_flight = 0
        self.renders_chats = False  # Whether its render route has given a chat's ids.
        self.misreads_chats = False  # Whether its `/tokenize` has proven wrong for chats.
        self._session = session
        self._base_model = base_model
        self._missing_routes: set[str] = set()
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def tokenize(self, request: DecodedRequest, budget_s: float) -> bytes:
        """The prompt's packed ids. Raises `RefusedError` or `PodError`."""
        async with self._calling(budget_s):
            return await self._ask(request)

    async def generate(self, probe: DecodedRequest, budget_s: float) -> bytes:
        """As `tokenize`, but the pod runs the chat. That is work for it, so only probes do this."""
        prompt, tokenizing = probe.prompt, self._tokenizing
        assert isinstance(prompt, ChatPrompt)
        chat = {"model": self._base_model, "messages": prompt.messages}
        if prompt.api == "chat":
            chat = msgspec.json.decode(probe.json)
        async with self._calling(budget_s):
            status, reply = await self._post(*tokenizing.generation_request(chat))
            ids = tokenizing.read_token_ids(reply)
            if status in (200, 404) and ids is None:
                raise RefusedError
            return _packed(status, ids)

    @asynccontextmanager
    async def _calling(self, budget_s: float) -> AsyncIterator[None]:
        import aiohttp

        self.in_flight += 1
        try:
            async with asyncio.timeout(budget_s):
                yield
        except TimeoutError:
            raise PodError("pod_timeout") from None
        except (aiohttp.ClientError, OSError, UnreadableError):
            raise PodError("pod_error") from None
        finally:
            self.in_flight -= 1

    async def _ask(self, request: DecodedRequest) -> bytes:
        prompt, tokenizing = request.prompt, self._tokenizing
        assert isinstance(prompt, TextPrompt | ChatPrompt)
        route = None
        if isinstance(prompt, ChatPrompt) and not prompt.is_from_batch:
            route = tokenizing.render_route(prompt.api)
        if route and route not in self._missing_routes:
            status, reply = await self._post(route, request.json)
            if not tokenizing.lacks_render_route(status):
                self.renders_chats |= status == 200
                return _packed(status, tokenizing.read_token_ids(reply))
            self._missing_routes.add(route)
        if isinstance(prompt, TextPrompt):
            route, body = tokenizing.text_request(
                self._base_model, prompt.text, add_special_tokens=prompt.add_special_tokens
            )
        else:
            route, body = tokenizing.chat_request(
                self._base_model,
                prompt.messages,
                prompt.tools,
                prompt.template_arguments(),
                add_generation_prompt=prompt.add_generation_prompt,
                continue_final_message=prompt.continue_final_message,
                add_special_tokens=prompt.add_special_tokens,
            )
        status, reply = await self._post(route, body)
        return _packed(status, tokenizing.read_token_ids(reply))

    async def _post(self, route: str, body: bytes) -> tuple[int, bytes]:
        import aiohttp

        max_bytes = _REPLY_SLACK_BYTES + _REPLY_BYTES_PER_BYTE * min(len(body), MAX_TOKENS)
        async with self._session.post(
            f"http://{self.address}{route}",
            data=body,
            headers=self._headers,
            allow_redirects=False,
            raise_for_status=False,
            timeout=aiohttp.ClientTimeout(),  # The caller's budget governs, not the session's.
        ) as response:
            reply = bytearray()
            async for chunk in response.content.iter_any():
                reply += chunk
                if len(reply) > max_bytes:
                    # A well pod can give this many tokens, but only for a body this long.
                    raise RefusedError if len(body) > MAX_TOKENS else PodError("pod_error")
            return response.status, bytes(reply)


def _packed(status: int, ids: list[int] | None) -> bytes:
    if status in _REQUEST_AT_FAULT:
        raise RefusedError
    if status != 200 or ids is None:
        raise PodError("pod_denied" if status in (401, 403) else "pod_error")
    return pack_ids(ids)
