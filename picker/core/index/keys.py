"""Prompts as chains of block keys.

One key stands for the whole prefix. The chain's root holds the secret, the adapter and the salt.
"""

from collections.abc import Sequence
from typing import Protocol

from xxhash import xxh3_64_intdigest

from picker.core.index.packing import TOKEN_BYTES as TOKEN_BYTES
from picker.core.index.packing import block_keys, pack, unpack

# Text has no engine blocks to line up with, so it is cut coarsely, which is cheaper.
TEXT_BLOCK_SIZE = 64
# Bounds the work that one body can cause. No engine's context is longer.
MAX_KEYED_TOKENS = 1 << 21

# Checkpoints sketch a prompt whatever the block size. The log stores them, so these are fixed.
FINE_STEP_TOKENS = 64
FINE_LIMIT_TOKENS = 2048
COARSE_STEP_TOKENS = 512
_FINE_CHECKPOINTS = FINE_LIMIT_TOKENS // FINE_STEP_TOKENS
# A prompt that repeats itself can hold a run thousands of times, each off the blocks' edges.
_MAX_SEARCHES = 8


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
    """Each an xxh3 of a block, seeded with the one before. Checkpoints are made so, for good."""
    step = block_size * TOKEN_BYTES
    return [
        parent := xxh3_64_intdigest(content[start : start + step], parent)
        for start in range(0, len(content) - step + 1, step)
    ]


class KeyedPrompt:
    """A prompt known by its keys alone, and only at the block sizes given."""

    __slots__ = ("_keys", "exact", "tail_start", "tokens")

    def __init__(
        self, keys: dict[int, bytes], *, tokens: int, exact: bool, tail_start: int | None
    ) -> None:
        self._keys = keys
        self.tokens = tokens
        self.exact = exact
        self.tail_start = tail_start  # The token from which an exact prompt is exact no longer.

    def keys(self, block_size: int) -> Sequence[int]:
        return unpack(self._keys.get(block_size, b""))


class TokenPrompt(KeyedPrompt):
    """A prompt whose content is known: uint32 token ids, or text when it is not `exact`.

    `tail` stands for whatever follows the known tokens, such as an image's digest and the text
    after it. Four bytes of it count as a token, and only routing history can match them.
    """

    __slots__ = ("_checkpoints", "_content", "_root")

    def __init__(
        self, content: bytes, root: int, *, tokens: int, exact: bool, tail: bytes = b""
    ) -> None:
        tail_start = len(content) // TOKEN_BYTES if tail else None
        super().__init__({}, tokens=tokens, exact=exact, tail_start=tail_start)
        self._content = (content + tail)[: MAX_KEYED_TOKENS * TOKEN_BYTES]
        self._root = root
        self._checkpoints: list[int] | None = None

    def keys(self, block_size: int) -> Sequence[int]:
        if block_size not in self._keys:
            self._keys[block_size] = block_keys(self._root, self._content, block_size)
        return unpack(self._keys[block_size])

    def checkpoints(self) -> list[int]:
        if self._checkpoints is None:
            cut = FINE_LIMIT_TOKENS * TOKEN_BYTES
            keys = chain_keys(self._root, self._content[:cut], FINE_STEP_TOKENS)
            if len(self._content) > cut:
                keys += chain_keys(keys[-1], self._content[cut:], COARSE_STEP_TOKENS)
            self._checkpoints = keys
        return self._checkpoints

    def prefixes_before(self, run: bytes, block_size: int) -> set[bytes]:
        """The packed keys of each prefix after which this prompt goes on with `run`."""
        step = block_size * TOKEN_BYTES
        found: set[bytes] = set()
        blocks = 0
        for _ in range(_MAX_SEARCHES):
            # Two places already make the answer ambiguous.
            if len(found) > 1 or (start := self._content.find(run, (blocks + 1) * step)) < 0:
                return found
            blocks, remainder = divmod(start, step)
            if not remainder:
                found.add(pack(self.keys(block_size)[:blocks]))
        return set()


def announceable_blocks(prompt: Prompt, block_size: int) -> int:
    """How many of the prompt's leading keys an event could match."""
    if not prompt.exact:
        return 0
    blocks = len(prompt.keys(block_size))
    if isinstance(prompt, KeyedPrompt) and prompt.tail_start is not None:
        return min(blocks, prompt.tail_start // block_size)
    return blocks
