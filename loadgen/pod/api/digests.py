"""Digests by which a client proves that nothing on the way altered a request or its answer."""

from collections.abc import AsyncIterator, Mapping
from hashlib import sha256

REQUEST_DIGEST_HEADER = "x-simulated-request-sha256"
RESPONSE_DIGEST_HEADER = "x-simulated-response-sha256"

_LAST_LINE = b": sha256 %b\n\n"  # a comment, which readers of server-sent events skip


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()


async def with_digest(stream: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    so_far = sha256()
    async for data in stream:
        so_far.update(data)
        yield data
    yield _LAST_LINE % so_far.hexdigest().encode()


def unaltered(sent: bytes, headers: Mapping[str, str], received: bytes) -> bool:
    """Whether the pod got exactly `sent`, and answered exactly `received`."""
    if headers.get(REQUEST_DIGEST_HEADER) != digest(sent):
        return False
    if RESPONSE_DIGEST_HEADER in headers:
        return headers[RESPONSE_DIGEST_HEADER] == digest(received)
    stream = received[: -len(_LAST_LINE % digest(b"").encode())]
    return received == stream + _LAST_LINE % digest(stream).encode()
