"""What the picker learned from one request."""

from typing import Literal, TypeAlias

from msgspec import Struct

TokenSource: TypeAlias = Literal["local", "pod", "client", "text"]


class ParsedRequest(Struct, frozen=True, kw_only=True):
    # None when the request has no prompt that we can read: it is routed by load.
    source: TokenSource | None = None
    # Native uint32 token ids. For the `text` source, the request's own text, four bytes a token.
    content: bytes = b""
    # With media, `content` ends at the first item. This is the rest as text, four bytes a token,
    # with a digest in place of each item.
    tail: bytes = b""
    # The whole prompt's length. An estimate where there is a tail, or `content` was cut short.
    prompt_tokens: int | None = None
    prompts: int = 1  # More in a batch, of which only the first is read.
    model: str | None = None
    salt: str | None = None
    streamed: bool | None = None
    # The stored response that this request follows up, fetches or cancels.
    response_id: str | None = None
    # Why a better source was not used: one of a small fixed set of words, never request text.
    fallback: str | None = None

    def __repr__(self) -> str:
        # Prompts and salts are private, and a repr can end up in a log.
        return f"Reading(source={self.source!r}, prompt_tokens={self.prompt_tokens!r})"
