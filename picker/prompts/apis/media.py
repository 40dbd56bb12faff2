"""Images, sound and video. A digest stands for each item; nothing is fetched or decoded."""

import re
import secrets
from typing import Any, Final

import msgspec
import xxhash
from msgspec.structs import replace

from picker.prompts.apis.prompt import ChatPrompt, Message, Part, part_text

# An image is hundreds of tokens. A bare digest could fall in the last partial block and be lost.
_ITEM_BYTES: Final = 256 * 4
# Later items get a bare digest, so that a small body cannot grow fifty-fold.
_MAX_WEIGHTED_ITEMS: Final = 256
_MAX_PLAIN_CHARS: Final = 1024
# Passes through any template unchanged, and no client can know it.
_MARK: Final = secrets.token_hex(16)
_DIGEST_CHARS: Final = 32
# `without_media_data` looks at the body this often, so it finds every string that is longer.
_DATA_STEP_BYTES: Final = 16 << 10
_DATA_START = re.compile(rb'(?<!\\)"[A-Za-z0-9+/]')


def digest(value: Any) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.json.encode(_shortened(value), order="sorted"))


def item_digest(part: Part) -> bytes:
    """Like vLLM, takes a client's `uuid` for the item, which may then be left out."""
    uuid = part.get("uuid") if isinstance(part, dict) else None
    return digest(uuid if uuid and isinstance(uuid, str) else part)


def weighted(item: bytes, place: int) -> bytes:
    """An item's digest, as long as its tokens might be. `place` counts the items before it."""
    return item * (_ITEM_BYTES // len(item)) if place < _MAX_WEIGHTED_ITEMS else item


def with_marks(prompt: ChatPrompt, *, in_place: bool) -> ChatPrompt:
    """Each item becomes a text part, where vLLM puts its placeholder.

    For a template that takes content as a string, that is before all the text of its message.
    """

    def mark(part: Part) -> Part:
        return {"type": "text", "text": _MARK + item_digest(part).hex()}

    def marked(message: Message) -> Message:
        if not isinstance(message.content, list):
            return message
        parts = message.content
        if not in_place:
            parts = sorted(parts, key=lambda part: part_text(part) is not None)
        return replace(message, content=[mark(p) if part_text(p) is None else p for p in parts])

    return replace(prompt, messages=[marked(message) for message in prompt.messages])


def split_at_marks(text: str) -> tuple[str, bytes]:
    """The text before the first item, and all the rest. The rest is empty if there is no item."""
    head, *pieces = text.split(_MARK)
    rest = []
    for place, piece in enumerate(pieces):
        item = piece[:_DIGEST_CHARS].encode(errors="replace").ljust(_DIGEST_CHARS)
        rest += [weighted(item, place), piece[_DIGEST_CHARS:].encode(errors="replace")]
    return head, b"".join(rest)


def without_media_data(body: bytes, max_bytes: int) -> bytes | None:
    """A JSON body with a hash in place of each long string that has no space or escape.

    Base64 is such a string. `digest` hashes it likewise, so an item's digest stays the same.
    None if more than `max_bytes` would be left.
    """
    view = memoryview(body)
    pieces: list[bytes | memoryview] = []
    copied_to = at = 0
    while (at := at + _DATA_STEP_BYTES) < len(body) and (end := body.find(b'"', at)) >= 0:
        quote, at = body.rfind(b'"', 0, at), end
        if (
            end - quote > _DATA_STEP_BYTES
            and _DATA_START.match(body, quote)
            and all(body.find(byte, quote, end) < 0 for byte in (b" ", b"\\"))
        ):
            hashed = xxhash.xxh3_128_hexdigest(view[quote + 1 : end]).encode()
            pieces += [view[copied_to : quote + 1], hashed]
            copied_to = end
    pieces.append(view[copied_to:])
    return b"".join(pieces) if sum(map(len, pieces)) <= max_bytes else None


def _shortened(value: Any) -> Any:
    """Hashing a data URL as it is costs a fraction of writing it out as JSON."""
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, str) and len(value) > _MAX_PLAIN_CHARS:
        return xxhash.xxh3_128_hexdigest(value.encode())
    return value
