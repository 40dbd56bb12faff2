"""Requests from a gateway that takes only a destination from us, as NGINX Gateway Fabric does.

It sends no method or path, and passes the request on with none of our changes. So the API is
guessed from the body, and a request that needs a change is refused. It shows no response either:
see `unwatched.py`.
"""

import re
from typing import Any

import msgspec
from msgspec import Raw

from picker.extproc import ROUTING_HEADERS, Refusal, RequestRead
from picker.server.requests.edits import Edited

# An embedding request has an `input` too, but none of these.
_RESPONSES_FIELDS = (
    *("instructions", "max_output_tokens", "previous_response_id", "reasoning"),
    *("store", "stream", "temperature", "tools"),
)
_FIELD_NAMES = ("messages", "system", "max_tokens", "prompt", "input", *_RESPONSES_FIELDS)
_Fields: Any = msgspec.defstruct("Fields", [(name, Raw, Raw()) for name in _FIELD_NAMES])
_decode = msgspec.json.Decoder(_Fields).decode
_LIST_OF_OBJECTS = re.compile(rb"\[\s*\{")

CANNOT_ISOLATE = Refusal(
    501, "cannot_isolate", "Tenants are isolated, and this gateway would drop the cache salt."
)
CANNOT_REWRITE = Refusal(
    501, "cannot_rewrite", "The model has a rewrite, and this gateway would not apply it."
)
CANNOT_SPLIT = Refusal(
    501, "cannot_split", "--split=always names a prefill pod in a header that this gateway drops."
)
CANNOT_RANK = Refusal(
    501, "cannot_rank", "Ranks that share a port are chosen by a header that this gateway drops."
)
_CANNOT_LOWER_PRIORITY = Refusal(
    400, "cannot_edit", "A client may not set this priority, and this gateway cannot lower it."
)


def guess_method_and_path(request: RequestRead) -> dict[str, str]:
    """The two pseudo-headers. The path is / where the body is of no API that we know."""
    if not request.body:
        return {":method": "GET", ":path": "/"}
    try:
        path = _path(_decode(request.body), "anthropic-version" in request.headers)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        path = "/"
    return {":method": "POST", ":path": path}


def _path(fields: Any, is_anthropic: bool) -> str:
    if fields.messages:
        if not (is_anthropic or fields.system):
            return "/v1/chat/completions"
        return "/v1/messages" if fields.max_tokens else "/v1/messages/count_tokens"
    if fields.prompt:
        return "/v1/completions"
    if fields.input:
        has_own_field = any(getattr(fields, name) for name in _RESPONSES_FIELDS)
        is_responses = has_own_field or _LIST_OF_OBJECTS.match(fields.input)
        return "/v1/responses" if is_responses else "/v1/embeddings"
    return "/v1/responses" if fields.previous_response_id else "/"


def refuse_change(headers: dict[str, str], edited: Edited | None) -> Refusal | None:
    """The answer to a request that must not reach a pod as the client sent it."""
    if name := next((name for name in ROUTING_HEADERS if name in headers), None):
        message = f"A client may not set {name}, and this gateway cannot remove it."
        return Refusal(400, "cannot_edit", message)
    if edited:
        return CANNOT_REWRITE if edited.renamed else _CANNOT_LOWER_PRIORITY
    return None
