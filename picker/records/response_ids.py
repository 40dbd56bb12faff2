"""How the log knows a response by its own id, without holding an id that could fetch it."""

import re
from hashlib import blake2b

# vLLM names these responses after the request's x-request-id, which the log has already.
_DERIVED = re.compile(r"(?:chatcmpl|cmpl|embd)-(.+)")
# 36 bits tell apart the few million records of a full log. An id has 64 random bits or more, so
# hundreds of millions of ids fit each digest, and only the pod can say which one is real.
_DIGEST_CHARACTERS = 9


def request_id_in(response_id: str) -> str | None:
    """The request id that a response's id was made from, if it has that form."""
    found = _DERIVED.fullmatch(response_id)
    return found[1] if found else None


def response_digest(response_id: str) -> str:
    """It needs no secret, so that whoever has the id and the log can look it up."""
    digest = blake2b(response_id.encode(), digest_size=8, person=b"picker response")
    return digest.hexdigest()[:_DIGEST_CHARACTERS]
