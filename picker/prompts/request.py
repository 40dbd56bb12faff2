"""From the bytes of a request to its prompt, and from the prompt's tokens to a `Reading`."""

import re
import zlib
from typing import Final, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import replace

from picker.prompts.apis import (
    Body,
    ChatBody,
    ChatPrompt,
    CompletionBody,
    MessagesBody,
    Prompt,
    ResponsesBody,
    UnreadableError,
    without_media_data,
)
from picker.prompts.parsed_request import ParsedRequest, TokenSource

_T = TypeVar("_T")

TOKEN_BYTES: Final = 4
# The most that is read of any prompt, and the context length of a model whose pods state none.
MAX_TOKENS: Final = 1 << 20
ORDINARY_BODY_BYTES: Final = 1 << 20
# Room for `MAX_TOKENS`, as text or as ids. One emoji makes a Python string take four bytes a
# character, and a template copies it several times.
MAX_DECODED_BYTES: Final = 8 << 20
MAX_UNZIPPED_BYTES: Final = 16 << 20
# Decoding holds up the whole process, and takes up to 30 times the bytes of a dense body. Every
# value follows one of these bytes; those inside strings are counted too, as that is quick.
MAX_JSON_VALUES: Final = 1 << 21
_VALUE_STARTS: Final = b",[{"
# Objects and arrays cost the most to decode, and each may be a message to convert and render.
MAX_JSON_CONTAINERS: Final = 1 << 18
CONTAINER_STARTS: Final = b"[{"
_SCAN_BYTES: Final = 1 << 20
# Model names and response ids end up in logs and tables.
_MAX_NAME_CHARS: Final = 256
_MAX_FIELD_BYTES: Final = 4096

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


class _Skimmed(Struct):
    """Fields are left undecoded, so that one that is huge or of the wrong type costs no other."""

    model: Raw = Raw()
    stream: Raw = Raw()
    previous_response_id: Raw = Raw()


class Request(Struct, frozen=True):
    # All that is known without tokens. It is the whole answer when `prompt` is None.
    facts: ParsedRequest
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
        max_tokens: int = MAX_TOKENS,
        *,
        tail: bytes = b"",
        prompt_tokens: int | None = None,
        fallback: str | None = None,
    ) -> ParsedRequest:
        """`prompt_tokens` is for content that is already cut to the prompt's leading tokens."""
        if self.keep_tokens is not None:
            size = self.keep_tokens * TOKEN_BYTES
            content = content[-size:] if self.keep_tail else content[:size]
        tokens = (len(content) + len(tail)) // TOKEN_BYTES
        kept_bytes = TOKEN_BYTES * min(tokens, max_tokens)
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


def skim_request(
    method: str, path: str, content_encoding: str | None, body: bytes, cause: str
) -> ParsedRequest:
    """Only what decides which pods can serve the request. The prompt is skipped, not decoded."""
    if response_id := _response_id_in(path):
        return ParsedRequest(response_id=response_id, fallback=cause)
    if method != "POST":
        return ParsedRequest(fallback=cause)
    try:
        fields = msgspec.json.decode(decompress(content_encoding, body), type=_Skimmed)
    except (UnreadableError, *_DECODE_ERRORS):
        return ParsedRequest(fallback=cause)
    can_follow = _shape_of(path) is ResponsesBody
    return ParsedRequest(
        model=_bounded(_field(fields.model, str)),
        streamed=bool(_field(fields.stream, bool)),
        response_id=_bounded(_field(fields.previous_response_id, str)) if can_follow else None,
        fallback=cause,
    )


def parse_request(method: str, path: str, content_encoding: str | None, body: bytes) -> Request:
    if response_id := _response_id_in(path):
        return Request(ParsedRequest(response_id=response_id, fallback="stored_response"))
    if method != "POST" or not body:
        return Request(ParsedRequest(fallback="no_prompt"))
    try:
        body = decompress(content_encoding, body)
    except UnreadableError as error:
        return Request(ParsedRequest(fallback=error.args[0]))
    shape = _shape_of(path)
    try:
        return _parse_body(shape, body)
    except UnreadableError as error:
        cause = error.args[0]
    except RecursionError:
        cause = "too_deep"
    except _DECODE_ERRORS:
        cause = "other_route" if shape is Body else "malformed"
    return Request(skim_request(method, path, None, body, cause))


def _parse_body(shape: type[Body], body: bytes) -> Request:
    if len(body) <= MAX_DECODED_BYTES:
        return _decode(shape, body)
    # Only media can make a prompt that fits a pod this large.
    if shortened := without_media_data(body, MAX_DECODED_BYTES):
        request = _decode(shape, shortened)
        if request.prompt is None or request.has_media():
            return request
    raise UnreadableError("too_large")


def _decode(shape: type[Body], body: bytes) -> Request:
    if len(body) > ORDINARY_BODY_BYTES and (
        count_bytes(body, CONTAINER_STARTS) > MAX_JSON_CONTAINERS
        or count_bytes(body, _VALUE_STARTS) > MAX_JSON_VALUES
    ):
        raise UnreadableError("too_large")
    fields = msgspec.json.decode(body, type=shape, strict=False)
    follows = fields.previous_response_id if isinstance(fields, ResponsesBody) else None
    facts = ParsedRequest(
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


def decompress(
    content_encoding: str | None, body: bytes, max_bytes: int = MAX_UNZIPPED_BYTES
) -> bytes:
    """Raises `UnreadableError`."""
    encoding = (content_encoding or "").strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "x-gzip"):
        raise UnreadableError("encoding")
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    try:
        plain = stream.decompress(body, max_bytes + 1)
    except zlib.error:
        raise UnreadableError("encoding") from None
    if len(plain) > max_bytes:
        raise UnreadableError("too_large")
    if not stream.eof:
        raise UnreadableError("encoding")
    return plain


def _route(path: str) -> str:
    return path.partition("?")[0].rstrip("/")


def _shape_of(path: str) -> type[Body]:
    route = _route(path)
    return next((shape for end, shape in _BODIES.items() if route.endswith(end)), Body)


def _response_id_in(path: str) -> str | None:
    stored = _STORED_RESPONSE.search(_route(path))
    return stored[1] if stored and stored[1] not in _NOT_RESPONSE_IDS else None


def _field(raw: Raw, kind: type[_T]) -> _T | None:
    if not 0 < len(raw) <= _MAX_FIELD_BYTES:
        return None
    try:
        return msgspec.json.decode(raw, type=kind, strict=False)
    except _DECODE_ERRORS:
        return None


def _bounded(name: str | None) -> str | None:
    return name if name and len(name) <= _MAX_NAME_CHARS else None
