"""From the bytes of a request to its prompt, and from the prompt's tokens to a `Reading`."""

import re
import zlib
from typing import Final

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from picker.prompts._messages_api import MessagesBody
from picker.prompts._openai_api import Body, ChatBody, CompletionBody, UnreadableError
from picker.prompts._prompt import ChatPrompt, Prompt
from picker.prompts._reading import Reading, TokenSource
from picker.prompts._responses_api import ResponsesBody

TOKEN_BYTES: Final = 4
MAX_UNZIPPED_BYTES: Final = 16 << 20
# Decoding holds up the whole process, and takes up to 30 times the bytes of a dense body. Every
# value follows one of these bytes; those inside strings are counted too, as that is quick.
MAX_JSON_VALUES: Final = 1 << 21
_VALUE_STARTS: Final = b",[{"
_SCAN_BYTES: Final = 1 << 20
# Model names and response ids end up in logs and tables.
_MAX_NAME_CHARS: Final = 256

# By how the path ends, since a gateway may put its own prefix in front.
_BODIES: Final[dict[str, type[Body]]] = {
    "/chat/completions": ChatBody,
    "/completions": CompletionBody,
    "/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_STORED_RESPONSE = re.compile(r"/v1/responses/([^/]{1,256})(?:/cancel|/input_items)?$")
_NOT_RESPONSE_IDS = ("render", "compact", "input_tokens")
_DECODE_ERRORS = (msgspec.MsgspecError, RecursionError, UnicodeError)


class _Named(Struct):
    model: str | None = None


class Request(Struct, frozen=True):
    # All that is known without tokens. It is the whole answer when `prompt` is None.
    facts: Reading
    prompt: Prompt | None = None
    json: bytes = b""
    keep_tokens: int | None = None  # The client's `truncate_prompt_tokens`.
    keep_tail: bool = True

    def __repr__(self) -> str:
        return "Request(...)"

    def has_media(self) -> bool:
        return isinstance(self.prompt, ChatPrompt) and self.prompt.has_media()

    def text_only_cause(self) -> str | None:
        """Why neither we nor a pod may tokenise this prompt for routing."""
        if isinstance(self.prompt, ChatPrompt) and self.prompt.has_own_template():
            return "own_template"
        # Where the cut falls depends on how many tokens each item takes.
        return "media" if self.keep_tokens is not None and self.has_media() else None

    def reading(
        self,
        source: TokenSource,
        content: bytes,
        max_tokens: int | None,
        *,
        tail: bytes = b"",
        prompt_tokens: int | None = None,
        fallback: str | None = None,
    ) -> Reading:
        """`prompt_tokens` is for content that is already cut to the prompt's leading tokens."""
        if self.keep_tokens is not None:
            size = self.keep_tokens * TOKEN_BYTES
            content = content[-size:] if self.keep_tail else content[:size]
        tokens = (len(content) + len(tail)) // TOKEN_BYTES
        kept_bytes = TOKEN_BYTES * (tokens if max_tokens is None else min(tokens, max_tokens))
        return replace(
            self.facts,
            source=source,
            content=content[:kept_bytes],
            tail=tail[: max(0, kept_bytes - len(content))],
            prompt_tokens=prompt_tokens or tokens,
            fallback=fallback,
        )


def count_bytes(body: bytes, wanted: bytes) -> int:
    """Many times faster than `bytes.count`, and other threads can run meanwhile."""
    data = np.frombuffer(body, np.uint8)
    slices = (data[start : start + _SCAN_BYTES] for start in range(0, len(data), _SCAN_BYTES))
    return sum(int(np.count_nonzero(piece == byte)) for piece in slices for byte in wanted)


def parse_request(method: str, path: str, content_encoding: str | None, body: bytes) -> Request:
    path = path.partition("?")[0].rstrip("/")
    stored = _STORED_RESPONSE.search(path)
    if stored and stored[1] not in _NOT_RESPONSE_IDS:
        return Request(Reading(response_id=stored[1], fallback="stored_response"))
    if method != "POST" or not body:
        return Request(Reading(fallback="no_prompt"))
    shape = next((shape for end, shape in _BODIES.items() if path.endswith(end)), Body)
    try:
        body = _decompress(content_encoding, body)
        if len(body) > MAX_JSON_VALUES and count_bytes(body, _VALUE_STARTS) > MAX_JSON_VALUES:
            raise UnreadableError("too_large")
        fields = msgspec.json.decode(body, type=shape, strict=False)
    except UnreadableError as error:
        return Request(Reading(fallback=error.args[0]))
    except RecursionError:
        return Request(Reading(fallback="too_deep"))
    except _DECODE_ERRORS:
        cause = "other_route" if shape is Body else "malformed"
        return Request(Reading(model=_model_alone(body), fallback=cause))
    follows = fields.previous_response_id if isinstance(fields, ResponsesBody) else None
    facts = Reading(
        model=_bounded(fields.model),
        prompts=fields.count_prompts(),
        salt=fields.cache_salt or None,
        streamed=bool(fields.stream),
        response_id=_bounded(follows),
    )
    try:
        prompt = fields.to_prompt()
    except UnreadableError as error:
        return Request(replace(facts, fallback=error.args[0]))
    except RecursionError:
        return Request(replace(facts, fallback="too_deep"))
    if isinstance(prompt, ChatPrompt) and not prompt.messages:
        return Request(replace(facts, fallback="no_prompt"))
    # A negative count means the model's own limit, which a prompt seldom reaches.
    keep_tokens = max(fields.truncate_prompt_tokens or 0, 0) or None
    return Request(facts, prompt, body, keep_tokens, fields.truncation_side != "right")


def _decompress(content_encoding: str | None, body: bytes) -> bytes:
    encoding = (content_encoding or "").strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "x-gzip"):
        raise UnreadableError("encoding")
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    try:
        plain = stream.decompress(body, MAX_UNZIPPED_BYTES + 1)
    except zlib.error:
        raise UnreadableError("encoding") from None
    if len(plain) > MAX_UNZIPPED_BYTES:
        raise UnreadableError("too_large")
    if not stream.eof:
        raise UnreadableError("encoding")
    return plain


def _model_alone(body: bytes) -> str | None:
    try:
        return _bounded(msgspec.json.decode(body, type=_Named).model)
    except _DECODE_ERRORS:
        return None


def _bounded(name: str | None) -> str | None:
    return name if name and len(name) <= _MAX_NAME_CHARS else None
