"""Images, audio and video, as runs of placeholder tokens. Nothing is fetched or decoded."""

import re
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

PLACEHOLDER_TOKEN = 151_655

# Where each API keeps an item's address or bytes.
_SOURCE_FIELDS = {
    "image_url": "image_url",
    "audio_url": "audio_url",
    "video_url": "video_url",
    "input_audio": "input_audio",
    "input_image": "image_url",
    "image": "source",
}
_FENCE = "\ufdd0"  # a noncharacter, which Unicode sets aside for such use
_MARK = re.compile(f"{_FENCE}([0-9a-f]{{64}}){_FENCE}")


class Media(NamedTuple):
    identifier: str
    start: int
    end: int


class Prompt(NamedTuple):
    tokens: Sequence[int]
    media: Sequence[Media] = ()


def mark(part: dict[str, Any]) -> str:
    """What stands for a content part in the rendered chat."""
    if part["type"] not in _SOURCE_FIELDS:
        raise ValueError("unknown type of content part")
    source = part[_SOURCE_FIELDS[part["type"]]]
    if isinstance(source, dict):
        source = source.get("url") or source["data"]
    return _FENCE + sha256(source.encode()).hexdigest() + _FENCE


def is_mark(text: str) -> bool:
    return text.startswith(_FENCE)


def expand(text: str, tokenize: Callable[[str], Sequence[int]], media_tokens: int) -> Prompt:
    if _FENCE not in text:
        return Prompt(tokenize(text))
    if not media_tokens:
        raise ValueError("this is not a multimodal model")
    first, *rest = _MARK.split(text)
    tokens, media = list(tokenize(first)), []
    for identifier, after in zip(rest[::2], rest[1::2], strict=True):
        media.append(Media(identifier, len(tokens), len(tokens) + media_tokens))
        tokens += [PLACEHOLDER_TOKEN] * media_tokens + list(tokenize(after))
    return Prompt(tokens, media)


def keys_by_block(media: Sequence[Media], block_size: int) -> dict[int, list[tuple[str, int]]]:
    """vLLM's extra keys: each item that a block overlaps, and its offset from the block's start."""
    found: dict[int, list[tuple[str, int]]] = {}
    for identifier, start, end in media:
        for block in range(start // block_size, -(-end // block_size)):
            found.setdefault(block, []).append((identifier, start - block * block_size))
    return found
