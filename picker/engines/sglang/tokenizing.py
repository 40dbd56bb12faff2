"""SGLang's `/tokenize`: what to send and how to read the answer. No I/O.

It renders a chat with the code of the chat route. No route takes a client's body as it is.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import msgspec

from picker.engines.chat_fields import template_fields

_ROUTE: Final = "/tokenize"


class _Choice(msgspec.Struct):
    prompt_token_ids: list[int] | None = None


class _Answer(msgspec.Struct):
    tokens: list[int] | None = None  # From /tokenize.
    choices: list[_Choice] = []  # From a generation.


def render_route(api: str) -> str | None:
    return None


def lacks_render_route(status: int) -> bool:
    return True


def text_request(model: str, text: str, *, add_special_tokens: bool) -> tuple[str, bytes]:
    """The route and JSON body that tokenise a prompt. Generation always adds special tokens."""
    return _ROUTE, msgspec.json.encode({"model": model, "prompt": text})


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
    """The route and JSON body that tokenise a chat. Messages and tools have OpenAI's shape.

    The chat route ignores `add_generation_prompt` and `add_special_tokens`, so they are left out.
    """
    body: dict[str, Any] = {
        "model": model,
        "messages": [_message(each) for each in msgspec.to_builtins(messages)],
        "continue_final_message": continue_final_message,
        **template_fields(tools, template_arguments),
    }
    return _ROUTE, msgspec.json.encode(body)


def generation_request(chat: Mapping[str, Any]) -> tuple[str, bytes]:
    """The route and JSON body that run a chat's body for one token, and return its prompt's ids."""
    body = {**chat, "max_tokens": 1, "return_prompt_token_ids": True}
    return "/v1/chat/completions", msgspec.json.encode(body)


def read_token_ids(answer: bytes) -> list[int] | None:
    """The ids in an answer from either route, or None if it holds none."""
    try:
        fields = msgspec.json.decode(answer, type=_Answer)
    except (msgspec.MsgspecError, RecursionError, UnicodeError):
        return None
    return fields.choices[0].prompt_token_ids if fields.choices else fields.tokens


def _message(message: dict[str, Any]) -> dict[str, Any]:
    if "reasoning" in message:
        message["reasoning_content"] = message.pop("reasoning")
    return message
