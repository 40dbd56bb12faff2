"""Prompts as chains of block keys.

A key is an xxh3 of a block's tokens, seeded with the key before it, so one key stands for the
whole prefix. The chain's root holds the secret, the adapter and the salt.
"""

from collections.abc import Sequence
from typing import Protocol

from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4
# Text has no engine blocks to line up with, so it is cut coarsely, which is cheaper.
TEXT_BLOCK_SIZE = 64
# Bounds the work that one body can cause. No engine's context is longer.
MAX_KEYED_TOKENS = 1 << 21

# Checkpoints sketch a prompt whatever the block size. The log stores them, so these are fixed.
FINE_STEP_TOKENS = 64
FINE_LIMIT_TOKENS = 2048
COARSE_STEP_TOKENS = 512
_FINE_CHECKPOINTS = FINE_LIMIT_TOKENS // FINE_STEP_TOKENS


class Prompt(Protocol):
    @property
    def tokens(self) -> int:
        """The whole length, even where the keys cover only the leading tokens."""

    @property
    def exact(self) -> bool:
        """Whether the keys come from the engine's own tokens, so that its events can match them."""

    def keys(self, block_size: int) -> Sequence[int]:
        """One key for each full block."""


def tokens_covered(checkpoints: int) -> int:
    """The length of the prefix that a prompt's first so many checkpoints stand for."""
    if checkpoints <= _FINE_CHECKPOINTS:
        return checkpoints * FINE_STEP_TOKENS
    return FINE_LIMIT_TOKENS + (checkpoints - _FINE_CHECKPOINTS) * COARSE_STEP_TOKENS


def root_key(seed: int, adapter: str | None, salt: str | None, *, exact: bool = True) -> int:
    return xxh3_64_intdigest(ascii((adapter or None, salt or None, exact)).encode(), seed)


def chain_keys(parent: int, content: bytes, block_size: int) -> list[int]:
    step = block_size * TOKEN_BYTES
    return [
        parent := xxh3_64_intdigest(content[start : start + step], parent)
        for start in range(0, len(content) - step + 1, step)
    ]


class TokenPrompt:
    """A prompt whose content is known: uint32 token ids, or text when it is not `exact`."""

    __slots__ = ("_checkpoints", "_content", "_keys", "_root", "exact", "tokens")

    def __init__(self, content: bytes, root: int, *, tokens: int, exact: bool) -> None:
        self._content = content[: MAX_KEYED_TOKENS * TOKEN_BYTES]
        self._root = root
        self._keys: dict[int, list[int]] = {}
        self._checkpoints: list[int] | None = None
        self.tokens = tokens
        self.exact = exact

    def keys(self, block_size: int) -> list[int]:
        keys = self._keys.get(block_size)
        if keys is None:
            keys = self._keys[block_size] = chain_keys(self._root, self._content, block_size)
        return keys

    def checkpoints(self) -> list[int]:
        if self._checkpoints is None:
            cut = FINE_LIMIT_TOKENS * TOKEN_BYTES
            keys = chain_keys(self._root, self._content[:cut], FINE_STEP_TOKENS)
            if len(self._content) > cut:
                keys += chain_keys(keys[-1], self._content[cut:], COARSE_STEP_TOKENS)
            self._checkpoints = keys
        return self._checkpoints

    def keys_before(self, run: bytes, block_size: int) -> set[int]:
        """The key of each block after which this prompt goes on with `run`."""
        step = block_size * TOKEN_BYTES
        keys = self.keys(block_size)
        found: set[int] = set()
        start = self._content.find(run, step)
        # Two places already make the answer ambiguous.
        while start >= 0 and len(found) < 2:
            blocks, remainder = divmod(start, step)
            if not remainder:
                found.add(keys[blocks - 1])
            start = self._content.find(run, (blocks + 1) * step)
        return found
