"""The last resort: a prompt's own text as its tokens, laid out so that a chat only grows."""

import itertools

import msgspec
from msgspec.structs import replace

from picker.prompts.apis import (
    ChatPrompt,
    Message,
    TextPrompt,
    digest,
    item_digest,
    part_text,
    parts_of,
    weighted,
)
from picker.prompts.request import MAX_TOKENS, TOKEN_BYTES, DecodedRequest, ParsedRequest


def read_as_text(
    request: DecodedRequest, cause: str, max_tokens: int = MAX_TOKENS
) -> ParsedRequest:
    prompt = request.prompt
    assert isinstance(prompt, TextPrompt | ChatPrompt)
    try:
        text = prompt.text.encode() if isinstance(prompt, TextPrompt) else _chat_text(prompt)
    except RecursionError:
        return replace(request.facts, fallback="too_deep")
    whole_tokens = text[: len(text) - len(text) % TOKEN_BYTES]
    return request.with_tokens("text", whole_tokens, max_tokens, fallback=cause)


def _chat_text(prompt: ChatPrompt) -> bytes:
    pieces = []
    media_places = itertools.count()

    def add(messages: list[Message]) -> None:
        for message in messages:
            pieces.append(f"\x1e{message.role}".encode())
            if message.reasoning:
                pieces.append(message.reasoning.encode())
            for part in parts_of(message):
                text = part_text(part)
                if text is None:
                    pieces.append(weighted(item_digest(part), next(media_places)))
                elif text:
                    pieces.append(text.encode())
            if message.tool_calls:
                pieces.append(msgspec.json.encode(message.tool_calls))

    if prompt.has_own_template():
        pieces.append(digest([prompt.own_template, prompt.template_kwargs]))
    # Templates put tools and documents after the system prompt and before the other messages.
    head = 1 if prompt.messages[0].role in ("system", "developer") else 0
    add(prompt.messages[:head])
    pieces.extend(msgspec.json.encode(each) for each in (prompt.tools, prompt.documents) if each)
    add(prompt.messages[head:])
    return b"\n".join(pieces)
