"""A request in its two forms, and the way from its bytes to the first.

`decode_request` gives a `DecodedRequest`, which holds the prompt. Once a tokenizer has the ids,
`with_tokens` gives the `ParsedRequest` that the rest of the picker sees.
"""

import json
import re
import sys
import zlib
from typing import Final, Literal, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import replace

from picker.prompts.apis import (
    PLAIN,
    Body,
    ChatBatchBody,
    ChatBody,
    ChatPrompt,
    CohereBody,
    CompletionBody,
    Demand,
    GenerateBody,
    MessagesBody,
    Prompt,
    ResponsesBody,
    SglangGenerateBody,
    UnreadableError,
    without_media_data,
)
from picker.prompts.multipart import form_fields

_T = TypeVar("_T")
TokenSource: TypeAlias = Literal["local", "pod", "client", "text"]

TOKEN_BYTES: Final = 4
# The most that is read of any prompt, and the context length of a model whose pods state none.
MAX_TOKENS: Final = 1 << 20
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
_CONTAINER_STARTS: Final = b"[{"
_SCAN_BYTES: Final = 1 << 20
_FEW_CONTAINERS: Final = 32
_MIN_COUNTED_BYTES: Final = 64 << 10
# Model names and response ids end up in logs and tables.
_MAX_NAME_CHARS: Final = 256
_MAX_FIELD_BYTES: Final = 4096

# By how the path ends, since a gateway may put its own prefix in front.
_BODIES: Final[dict[str, type[Body]]] = {
    "/chat/completions": ChatBody,
    "/completions": CompletionBody,
    "/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/chat/completions/batch": ChatBatchBody,
    "/inference/v1/generate": GenerateBody,
    "/cohere/v2/chat": CohereBody,
    "/generate": SglangGenerateBody,
}
_STORED_RESPONSE = re.compile(r"/v1/responses/([^/]{1,256})(?:/cancel|/input_items)?$")
_NOT_RESPONSE_IDS = ("render", "compact", "input_tokens")
_DECODE_ERRORS = (msgspec.MsgspecError, RecursionError, UnicodeError)


class TooMuchWorkError(Exception):
    """The prompt needs more than this attempt's `WorkLimits`."""


class WorkLimits(Struct, frozen=True, kw_only=True):
    """How much work one attempt to decode and tokenise a prompt may take."""

    body_bytes: int = 1 << 20  # Once unzipped.
    containers: int = sys.maxsize  # JSON objects and arrays in the body.
    items: int = sys.maxsize  # Messages, parts, calls and tools, each a few µs of Python.
    render_s: float  # CPU time in the chat template.
    new_chars: int = sys.maxsize  # Text to tokenise, less the pieces whose ids are cached.
    pod_bytes: int = 256 << 10  # The body, if a pod is to tokenise it, at about 1 µs a byte.


# A hop to a thread costs more than tokenising a long prompt whose start was seen before.
EVENT_LOOP: Final = WorkLimits(containers=4096, items=256, render_s=0.003, new_chars=64 << 10)
ORDINARY: Final = WorkLimits(containers=32_768, items=4096, render_s=0.05, new_chars=1 << 20)
# The last attempt, which never raises `TooMuchWorkError`.
LARGE: Final = WorkLimits(body_bytes=MAX_UNZIPPED_BYTES, render_s=0.5, pod_bytes=sys.maxsize)


class ParsedRequest(Struct, frozen=True, kw_only=True):
    """What the picker learned from one request: its tokens, and which pods may serve it."""

    # None when the request has no prompt that we can read: it is routed by load.
    source: TokenSource | None = None
    # Native uint32 token ids. For the `text` source, the request's own text, four bytes a token.
    content: bytes = b""
    # With media, `content` ends at the first item. This is the rest as text, four bytes a token,
    # with a digest in place of each item.
    tail: bytes = b""
    # The whole prompt's length. An estimate where there is a tail, or `content` was cut short.
    prompt_tokens: int | None = None
    demand: Demand = PLAIN
    body_bytes: int = 0  # Set by the server, where the prompt's length is unknown.
    max_output_tokens: int | None = None  # For each answer, if the client set a limit.
    session: str | None = None  # The client's `prompt_cache_key`. As private as the prompt.
    model: str | None = None
    salt: str | None = None
    streamed: bool | None = None
    # The stored response that this request follows up, fetches or cancels.
    response_id: str | None = None
    # Why a better source was not used: one of a small fixed set of words, never request text.
    fallback: str | None = None

    def __repr__(self) -> str:
        # Prompts and salts are private, and a repr can end up in a log.
        return f"ParsedRequest(source={self.source!r}, prompt_tokens={self.prompt_tokens!r})"


class DecodedRequest(Struct, frozen=True):
    """A request whose body is decoded, and whose prompt is not yet tokenised."""

    # All that is known without tokens. It is the whole answer when `prompt` is None.
    facts: ParsedRequest
    prompt: Prompt | None = None
    json: bytes = b""
    keep_tokens: int | None = None  # The client's `truncate_prompt_tokens`.
    keep_tail: bool = True
    untokenizable: str | None = None  # The body's own `text_only_cause`.

    def __repr__(self) -> str:
        return "DecodedRequest(...)"

    def has_media(self) -> bool:
        return isinstance(self.prompt, ChatPrompt) and self.prompt.has_media()

    def text_only_cause(self) -> str | None:
        """Why neither we nor a pod may tokenise this prompt for routing."""
        if isinstance(self.prompt, ChatPrompt) and self.prompt.has_own_template():
            return "own_template"
        if self.untokenizable:
            return self.untokenizable
        # Where the cut falls depends on how many tokens each item takes.
        return "media" if self.keep_tokens is not None and self.has_media() else None

    def with_tokens(
        self,
        source: TokenSource,
        content: bytes,
        max_tokens: int = MAX_TOKENS,
        *,
        tail: bytes = b"",
        prompt_tokens: int | None = None,
        fallback: str | None = None,
    ) -> ParsedRequest:
        """The request with these ids. Give `prompt_tokens` if they are only the prompt's start."""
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


def decode_request(
    method: str, path: str, encoding: str | None, body: bytes, limits: WorkLimits = LARGE
) -> DecodedRequest:
    """The request's prompt, or the reason why it has none. Raises only `TooMuchWorkError`."""
    if response_id := _response_id_in(path):
        return DecodedRequest(ParsedRequest(response_id=response_id, fallback="stored_response"))
    if encoding and limits is EVENT_LOOP:
        raise TooMuchWorkError
    try:
        body = _decompress(encoding, body, limits.body_bytes) if method == "POST" and body else b""
    except UnreadableError as error:
        if error.args[0] == "too_large" and limits is not LARGE:
            raise TooMuchWorkError from None
        return DecodedRequest(ParsedRequest(fallback=error.args[0]))
    if not body:
        return DecodedRequest(ParsedRequest(fallback="no_prompt"))
    # Converting a body to chat is Python too, and comes before its items can be counted.
    if limits is not LARGE and _has_more_containers(body, limits.containers):
        raise TooMuchWorkError
    shape = _shape_of(path)
    try:
        request = (_decode if len(body) <= MAX_DECODED_BYTES else _decode_huge)(shape, body)
    except UnreadableError as error:
        cause = error.args[0]
    except RecursionError:
        cause = "too_deep"
    except _DECODE_ERRORS:
        cause = "other_route" if shape is Body else "malformed"
    else:
        if limits is not LARGE and _has_more_items(request.prompt, limits.items):
            raise TooMuchWorkError
        return request
    return DecodedRequest(skim_request(method, path, None, body, cause))


def _decode(shape: type[Body], body: bytes) -> DecodedRequest:
    if _is_too_dense(body):
        raise UnreadableError("too_large")
    fields = msgspec.json.decode(body, type=shape, strict=False)
    follows = fields.previous_response_id if isinstance(fields, ResponsesBody) else None
    facts = ParsedRequest(
        model=_bounded(fields.model),
        demand=fields.demand(),
        max_output_tokens=_count(fields.output_limit()),
        session=_bounded(fields.prompt_cache_key),
        salt=fields.salt(),
        streamed=bool(fields.stream),
        response_id=_bounded(follows),
    )
    try:
        prompt = fields.to_prompt()
    except UnreadableError as error:
        return DecodedRequest(replace(facts, fallback=error.args[0]))
    except RecursionError:
        return DecodedRequest(replace(facts, fallback="too_deep"))
    if isinstance(prompt, ChatPrompt) and not prompt.messages:
        return DecodedRequest(replace(facts, fallback="no_prompt"))
    # A negative count means the model's own limit, which a prompt seldom reaches.
    keep_tokens = max(fields.truncate_prompt_tokens or 0, 0) or None
    keep_tail = fields.truncation_side != "right"
    return DecodedRequest(facts, prompt, body, keep_tokens, keep_tail, fields.text_only_cause())


def _decode_huge(shape: type[Body], body: bytes) -> DecodedRequest:
    """Decodes the body without its media: nothing else makes a prompt that fits a pod so large."""
    if shortened := without_media_data(body, MAX_DECODED_BYTES):
        request = _decode(shape, shortened)
        if request.prompt is None or request.has_media():
            return request
    raise UnreadableError("too_large")


class _Skimmed(Struct):
    """The fields that `skim_request` wants, undecoded so that a bad one spoils no other."""

    model: Raw = Raw()
    stream: Raw = Raw()
    previous_response_id: Raw = Raw()
    prompt_cache_key: Raw = Raw()
    max_tokens: Raw = Raw()
    max_completion_tokens: Raw = Raw()
    max_output_tokens: Raw = Raw()
    sampling_params: Raw = Raw()


def skim_request(
    method: str, path: str, encoding: str | None, body: bytes, cause: str
) -> ParsedRequest:
    """Only what decides which pods can serve the request. The prompt is skipped, not decoded."""
    if response_id := _response_id_in(path):
        return ParsedRequest(response_id=response_id, fallback=cause)
    if method != "POST":
        return ParsedRequest(fallback=cause)
    try:
        fields = _skim(_decompress(encoding, body))
    except (UnreadableError, ValueError, *_DECODE_ERRORS):
        return ParsedRequest(fallback=cause)
    shape = _shape_of(path)
    can_follow = shape is ResponsesBody
    return ParsedRequest(
        model=_bounded(_field(fields.model, str)),
        streamed=bool(_field(fields.stream, bool)),
        response_id=_bounded(_field(fields.previous_response_id, str)) if can_follow else None,
        max_output_tokens=_count(_skimmed_output_limit(shape, fields)),
        session=_bounded(_field(fields.prompt_cache_key, str)),
        fallback=cause,
    )


def _skim(body: bytes) -> _Skimmed:
    """Reads all that a pod would: a form, and JSON that is not UTF-8 or that holds a NaN."""
    found: object = form_fields(body, _MAX_FIELD_BYTES)
    if found is None:
        try:
            return msgspec.json.decode(body, type=_Skimmed)
        except (msgspec.DecodeError, UnicodeError):
            if _is_too_dense(body):
                raise
        found = json.loads(body)
    if not isinstance(found, dict):
        raise UnreadableError("malformed")
    wanted = (name for name in _Skimmed.__struct_fields__ if name in found)
    return _Skimmed(**{name: Raw(json.dumps(found[name])) for name in wanted})


def _skimmed_output_limit(shape: type[Body], fields: _Skimmed) -> int | None:
    if shape is GenerateBody:
        fields = _field(fields.sampling_params, _Skimmed) or _Skimmed()
    if shape is ResponsesBody:
        return _field(fields.max_output_tokens, int)
    limit = _field(fields.max_completion_tokens, int)
    return _field(fields.max_tokens, int) if limit is None else limit


def _decompress(encoding: str | None, body: bytes, max_bytes: int = MAX_UNZIPPED_BYTES) -> bytes:
    """Raises `UnreadableError`."""
    encoding = (encoding or "").strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding in ("gzip", "x-gzip"):
        wbits = zlib.MAX_WBITS | 16
    elif encoding == "deflate":
        # It should come in zlib's wrapper, but some clients leave that out.
        is_wrapped = int.from_bytes(body[:2]) % 31 == 0 and body[:1] and body[0] & 0x0F == 8
        wbits = zlib.MAX_WBITS if is_wrapped else -zlib.MAX_WBITS
    else:
        raise UnreadableError("encoding")
    stream = zlib.decompressobj(wbits)
    try:
        plain = stream.decompress(body, max_bytes + 1)
    except zlib.error:
        raise UnreadableError("encoding") from None
    if len(plain) > max_bytes:
        raise UnreadableError("too_large")
    if not stream.eof:
        raise UnreadableError("encoding")
    return plain


def _is_too_dense(body: bytes) -> bool:
    return len(body) > ORDINARY.body_bytes and (
        _count_bytes(body, _CONTAINER_STARTS) > MAX_JSON_CONTAINERS
        or _count_bytes(body, _VALUE_STARTS) > MAX_JSON_VALUES
    )


def _has_more_containers(body: bytes, limit: int) -> bool:
    """False for any short body, as that is quick to decode whatever it holds."""
    if len(body) <= _MIN_COUNTED_BYTES or all(_has_few(body, byte) for byte in _CONTAINER_STARTS):
        return False
    return _count_bytes(body, _CONTAINER_STARTS) > limit


def _has_few(body: bytes, byte: int) -> bool:
    # Skipping from one to the next is quicker still than counting, while they are few.
    at = 0
    return any(not (at := body.find(byte, at) + 1) for _ in range(_FEW_CONTAINERS))


def _has_more_items(prompt: Prompt | None, limit: int) -> bool:
    if not isinstance(prompt, ChatPrompt):
        return False
    items = len(prompt.messages) + len(prompt.tools or ())
    for message in prompt.messages[:limit]:
        items += len(message.tool_calls or ())
        items += len(message.content) if isinstance(message.content, list) else 0
    return items > limit


def _count_bytes(body: bytes, wanted: bytes) -> int:
    """Many times faster than `bytes.count`, and other threads can run meanwhile."""
    data = np.frombuffer(body, np.uint8)
    slices = (data[start : start + _SCAN_BYTES] for start in range(0, len(data), _SCAN_BYTES))
    return sum(int(np.count_nonzero(piece == byte)) for piece in slices for byte in wanted)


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


def _bounded(name: object) -> str | None:
    return name if isinstance(name, str) and 0 < len(name) <= _MAX_NAME_CHARS else None


def _count(tokens: int | None) -> int | None:
    return None if tokens is None or tokens < 0 else min(tokens, MAX_TOKENS)
