"""Tokens from one pod: its render route where it has one, else `/tokenize`."""

import asyncio
from typing import Any, Final

import aiohttp
import msgspec

from picker.prompts.apis import ChatPrompt, TextPrompt, UnreadableError, pack_ids
from picker.prompts.request import MAX_TOKENS, Request
from picker.prompts.tokenizers.breaker import Breaker

_RENDER_ROUTES: Final = {
    "chat": "/v1/chat/completions/render",
    "responses": "/v1/responses/render",
    "messages": "/v1/messages/render",
}
# vLLM's API key guards the render routes and not /tokenize, so a refusal also means "use that".
_NO_SUCH_ROUTE: Final = (401, 403, 404, 405, 501)
_REQUEST_AT_FAULT: Final = (400, 413, 422)
_MAX_FAILURES: Final = 2
# A byte of prompt is at most one token, which is at most seven digits and a separator.
_REPLY_BYTES_PER_BYTE: Final = 9
_REPLY_SLACK_BYTES: Final = 1 << 20


class RefusedError(Exception):
    """The pod is well, and rejects this request."""


class PodError(Exception):
    """The pod gave no tokens. The argument is the fallback word."""


class _Reply(msgspec.Struct):
    tokens: list[int] | None = None
    token_ids: list[int] | None = None


class PodTokenizer:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        address: str,
        api_key: str | None,
        base_model: str,
        names: frozenset[str],
        max_model_len: int | None = None,
    ) -> None:
        self.address = address
        self.names = names  # The base model and its adapters on this pod.
        self.max_tokens = min(max_model_len or MAX_TOKENS, MAX_TOKENS)
        self.breaker = Breaker(_MAX_FAILURES)
        self.in_flight = 0
        self._session = session
        self._base_model = base_model
        self._render_routes = dict(_RENDER_ROUTES)
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def tokenize(self, request: Request, budget_s: float) -> bytes:
        self.in_flight += 1
        try:
            async with asyncio.timeout(budget_s):
                status, reply = await self._ask(request)
        except TimeoutError:
            raise PodError("pod_timeout") from None
        except (aiohttp.ClientError, OSError):
            raise PodError("pod_error") from None
        finally:
            self.in_flight -= 1
        if status in _REQUEST_AT_FAULT:
            raise RefusedError
        if status != 200:
            raise PodError("pod_denied" if status in (401, 403) else "pod_error")
        return _ids_in(reply)

    async def _ask(self, request: Request) -> tuple[int, bytes]:
        prompt = request.prompt
        assert isinstance(prompt, TextPrompt | ChatPrompt)
        if isinstance(prompt, ChatPrompt) and (route := self._render_routes.get(prompt.api)):
            status, reply = await self._post(route, request.json)
            if status not in _NO_SUCH_ROUTE:
                return status, reply
            self._render_routes.pop(prompt.api, None)
        body = {"model": self._base_model, **_tokenize_fields(prompt)}
        return await self._post("/tokenize", msgspec.json.encode(body))

    async def _post(self, route: str, body: bytes) -> tuple[int, bytes]:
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


def _tokenize_fields(prompt: TextPrompt | ChatPrompt) -> dict[str, Any]:
    if isinstance(prompt, TextPrompt):
        return {"prompt": prompt.text, "add_special_tokens": prompt.add_special_tokens}
    fields: dict[str, Any] = {
        "messages": prompt.messages,
        "add_generation_prompt": prompt.add_generation_prompt,
        "continue_final_message": prompt.continue_final_message,
        "add_special_tokens": prompt.add_special_tokens,
    }
    if prompt.tools is not None:
        fields["tools"] = [{"type": "function", **msgspec.to_builtins(t)} for t in prompt.tools]
    # /tokenize ignores `reasoning_effort` and `documents` unless they come as template arguments.
    if arguments := prompt.template_arguments():
        fields["chat_template_kwargs"] = arguments
    return fields


def _ids_in(reply: bytes) -> bytes:
    try:
        fields = msgspec.json.decode(reply, type=_Reply)
        ids = fields.token_ids if fields.tokens is None else fields.tokens
        if ids is not None:
            return pack_ids(ids)
    except (msgspec.MsgspecError, RecursionError, UnicodeError, UnreadableError):
        pass
    raise PodError("pod_error")
