"""vLLM's routes for tokenising a prompt: what to send and how to read the answer. No I/O.

A render route takes the client's own body, so its ids are exact, but only some pods have one.
Every pod has `/tokenize`, which takes plain text or chat messages. Its ids for a chat can be wrong,
and only a generation shows that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import msgspec

from picker.engines.chat_fields import template_fields

_TOKENIZE_ROUTE: Final = "/tokenize"
_RENDER_ROUTES: Final = {
    "chat": "/v1/chat/completions/render",
    "responses": "/v1/responses/render",
    "messages": "/v1/messages/render",
}


class _Answer(msgspec.Struct):
    tokens: list[int] | None = None  # From /tokenize.
    token_ids: list[int] | None = None  # From a render route.
    prompt_token_ids: list[int] | None = None  # From a generation.


def render_route(api: str) -> str | None:
    """The route that takes a client's body of this API as it is, if vLLM has one."""
    return _RENDER_ROUTES.get(api)


def lacks_render_route(status: int) -> bool:
    """Whether this status from a render route means that `/tokenize` must serve instead."""
    # vLLM's API key guards the render routes and not /tokenize, so a refusal counts too.
    return status in (401, 403, 404, 405, 501)


def text_request(model: str, text: str, *, add_special_tokens: bool) -> tuple[str, bytes]:
    """The route and JSON body that tokenise a completion's prompt."""
    body = {"model": model, "prompt": text, "add_special_tokens": add_special_tokens}
    return _TOKENIZE_ROUTE, msgspec.json.encode(body)


def chat_request(
    model: str,
    messages: Sequence[object],
    tools: Sequence[object] | None,
    template_arguments: Mapping[str, Any],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    add_special_tokens: bool,
) -> tuple[str, bytes]:
    """The route and JSON body that tokenise a chat. Messages and tools have OpenAI's shape."""
    body: dict[str, Any] = {
        "model": model,
        "messages": messages,
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continue_final_message,
        "add_special_tokens": add_special_tokens,
        # /tokenize ignores `reasoning_effort` and `documents`, except as template arguments.
        **template_fields(tools, template_arguments),
    }
    return _TOKENIZE_ROUTE, msgspec.json.encode(body)


def generation_request(chat: Mapping[str, Any]) -> tuple[str, bytes]:
    """The route and JSON body that run a chat's body for one token, and return its prompt's ids."""
    body = {**chat, "max_tokens": 1, "return_token_ids": True}
    return "/v1/chat/completions", msgspec.json.encode(body)


def read_token_ids(answer: bytes) -> list[int] | None:
    """The ids in an answer from any of these routes, or None if it holds none."""
    try:
        fields = msgspec.json.decode(answer, type=_Answer)
    except (msgspec.MsgspecError, RecursionError, UnicodeError):
        return None
    found = fields.tokens, fields.prompt_token_ids, fields.token_ids
    return next((ids for ids in found if ids is not None), None)
