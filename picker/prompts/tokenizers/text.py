"""The last resort: a prompt's own text, laid out so that each chat turn extends the last."""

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
from picker.prompts.parsed_request import ParsedRequest
from picker.prompts.request import MAX_TOKENS, TOKEN_BYTES, Request


def read_as_text(request: Request, cause: str, max_tokens: int = MAX_TOKENS) -> ParsedRequest:
    prompt = request.prompt
    assert isinstance(prompt, TextPrompt | ChatPrompt)
    try:
        text = prompt.text.encode() if isinstance(prompt, TextPrompt) else _ChatText(prompt).bytes()
    except RecursionError:
        return replace(request.facts, fallback="too_deep")
    whole_tokens = text[: len(text) - len(text) % TOKEN_BYTES]
    return request.reading("text", whole_tokens, max_tokens, fallback=cause)


class _ChatText:
    def __init__(self, prompt: ChatPrompt) -> None:
        self._pieces: list[bytes] = []
        self._media = 0
        if prompt.has_own_template():
            self._pieces.append(digest([prompt.own_template, prompt.template_kwargs]))
        # Templates put tools and documents after the system prompt and before the first turn.
        head = 1 if prompt.messages[0].role in ("system", "developer") else 0
        for message in prompt.messages[:head]:
            self._add(message)
        self._pieces += [msgspec.json.encode(v) for v in (prompt.tools, prompt.documents) if v]
        for message in prompt.messages[head:]:
            self._add(message)

    def bytes(self) -> bytes:
        return b"\n".join(self._pieces)

    def _add(self, message: Message) -> None:
        self._pieces.append(f"\x1e{message.role}".encode())
        if message.reasoning:
            self._pieces.append(message.reasoning.encode())
        for part in parts_of(message):
            text = part_text(part)
            if text is None:
                self._pieces.append(weighted(item_digest(part), self._media))
                self._media += 1
            elif text:
                self._pieces.append(text.encode())
        if message.tool_calls:
            self._pieces.append(msgspec.json.encode(message.tool_calls))
