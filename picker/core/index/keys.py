"""Prompts as chains of block keys, packed eight bytes each.

A key is the key before it times a constant, plus a digest of the block's tokens. So it stands for
the whole prefix, and a prompt's keys are one running sum that numpy takes in a few passes. The
chain's root holds the secret, the adapter and the salt.

The digest gives each token a 64-bit weight, drawn from the secret, and scrambles their sum. That is
a universal hash: whatever two blocks are, they collide for at most one secret in 2**32, and for one
in 2**43 if token ids are below a million. The tree compares keys only after equal prefixes, so no
other kind of collision can make a false hit. An xxh3 of each block would make a pick 20% slower.
"""

import math
import struct
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from hashlib import shake_128
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4
KEY_BYTES = 8

_MASK = (1 << 64) - 1
_STEP = 0x9E3779B97F4A7C15
_MIX = 0xD6E8FEB86659FD93
_HALF_WORD = np.uint64(32)
# Longer prompts are keyed in slices, which bounds the tables of powers.
_SLICE_TOKENS = 1 << 17

# Text has no engine blocks to line up with, so it is cut coarsely, which is cheaper.
TEXT_BLOCK_SIZE = 64
# Bounds the work that one body can cause. No engine's context is longer.
MAX_KEYED_TOKENS = 1 << 21

# Checkpoints sketch a prompt whatever the block size. The log stores them, so these are fixed.
FINE_STEP_TOKENS = 64
FINE_LIMIT_TOKENS = 2048
COARSE_STEP_TOKENS = 512
_FINE_CHECKPOINTS = FINE_LIMIT_TOKENS // FINE_STEP_TOKENS
# A prompt that repeats itself can hold some tokens thousands of times, off the blocks' edges.
_MAX_SEARCHES = 8

_CACHED_SLICE_TOKENS = 8192
_MAX_CACHED_BYTES = 8 << 20  # The keys of about 13 million tokens, in blocks of 16.
_ENTRY_OVERHEAD_BYTES = 256


class Prompt(Protocol):
    """What routing needs to know of a prompt."""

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
    """What comes before a prompt's first key. Prompts with other roots share no key."""
    return xxh3_64_intdigest(ascii((adapter or None, salt or None, exact)).encode(), seed)


def chain_keys(parent: int, content: bytes, block_size: int) -> list[int]:
    """Keys for checkpoints: each an xxh3 of a block, seeded with the one before. Logs hold them."""
    step = block_size * TOKEN_BYTES
    return [
        parent := xxh3_64_intdigest(content[start : start + step], parent)
        for start in range(0, len(content) - step + 1, step)
    ]


def _packed_chain_keys(parent: int, content: bytes, block_size: int) -> bytes:
    return pack(chain_keys(parent, content, block_size))


class KeyCache:
    """An LRU cache of keys, by slice of a prompt. Most of a long prompt repeats an earlier one.

    A slice is found by its hash, seeded with the key before it, so only after the same prefix.
    That hash takes a tenth of the time that computing the slice's keys does.
    """

    def __init__(self) -> None:
        self._keys: OrderedDict[tuple[object, ...], bytes] = OrderedDict()  # Oldest use first.
        self._bytes = 0

    def chain(
        self,
        kind: str,
        keys_of: Callable[[int, bytes, int], bytes],
        parent: int,
        content: bytes,
        block_size: int,
    ) -> bytes:
        """What `keys_of(parent, content, block_size)` gives. `kind` names that function."""
        step = math.ceil(_CACHED_SLICE_TOKENS / block_size) * block_size * TOKEN_BYTES
        view, slices, start = memoryview(content), [], 0
        while (end := start + step) <= len(content):
            name = kind, block_size, xxh3_64_intdigest(view[start:end], parent)
            if keys := self._keys.get(name):
                self._keys.move_to_end(name)
            else:
                self._keep(name, keys := keys_of(parent, content[start:end], block_size))
            slices.append(keys)
            parent, start = int.from_bytes(keys[-KEY_BYTES:], sys.byteorder), end
        return b"".join([*slices, keys_of(parent, content[start:], block_size)])

    def _keep(self, name: tuple[object, ...], keys: bytes) -> None:
        self._keys[name] = keys
        self._bytes += len(keys) + _ENTRY_OVERHEAD_BYTES
        while self._bytes > _MAX_CACHED_BYTES:
            self._bytes -= len(self._keys.popitem(last=False)[1]) + _ENTRY_OVERHEAD_BYTES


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

    __slots__ = ("_cache", "_checkpoints", "_content", "_root", "_seed")

    def __init__(
        self,
        content: bytes,
        root: int,
        *,
        tokens: int,
        exact: bool,
        tail: bytes = b"",
        seed: int = 0,
        cache: KeyCache | None = None,
    ) -> None:
        """Prompts that share a `cache` must have the same `seed`."""
        tail_start = len(content) // TOKEN_BYTES if tail else None
        super().__init__({}, tokens=tokens, exact=exact, tail_start=tail_start)
        self._content = (content + tail)[: MAX_KEYED_TOKENS * TOKEN_BYTES]
        self._root, self._seed, self._cache = root, seed, cache or KeyCache()
        self._checkpoints: list[int] | None = None

    def keys(self, block_size: int) -> Sequence[int]:
        if block_size not in self._keys:
            keys_of = partial(block_keys, seed=self._seed)
            keys = self._cache.chain("blocks", keys_of, self._root, self._content, block_size)
            self._keys[block_size] = keys
        return unpack(self._keys[block_size])

    def checkpoints(self) -> list[int]:
        if self._checkpoints is None:
            cut = FINE_LIMIT_TOKENS * TOKEN_BYTES
            keys = chain_keys(self._root, self._content[:cut], FINE_STEP_TOKENS)
            if len(self._content) > cut:
                rest = keys[-1], self._content[cut:], COARSE_STEP_TOKENS
                keys += unpack(self._cache.chain("checkpoints", _packed_chain_keys, *rest))
            self._checkpoints = keys
        return self._checkpoints

    def prefixes_before(self, tokens: bytes, block_size: int) -> set[bytes]:
        """The packed keys of each prefix after which this prompt goes on with `tokens`."""
        step = block_size * TOKEN_BYTES
        found: set[bytes] = set()
        blocks = 0
        for _ in range(_MAX_SEARCHES):
            # Two places already make the answer ambiguous.
            if len(found) > 1 or (start := self._content.find(tokens, (blocks + 1) * step)) < 0:
                return found
            blocks, remainder = divmod(start, step)
            if not remainder:
                found.add(pack(self.keys(block_size)[:blocks]))
        return set()


def confirmable_blocks(prompt: Prompt, block_size: int) -> int:
    """How many of the prompt's leading keys an event could match."""
    if not prompt.exact:
        return 0
    blocks = len(prompt.keys(block_size))
    if isinstance(prompt, KeyedPrompt) and prompt.tail_start is not None:
        return min(blocks, prompt.tail_start // block_size)
    return blocks


def _powers(base: int) -> NDArray[np.uint64]:
    return np.full(_SLICE_TOKENS, base, np.uint64).cumprod(dtype=np.uint64)


_FORWARD = _powers(_STEP)
_MIXED_BACKWARD = _powers(pow(_STEP, -1, 1 << 64)) * np.uint64(_MIX)


@lru_cache(maxsize=16)
def _weights(seed: int, tokens: int) -> NDArray[np.uint64]:
    return np.frombuffer(shake_128(b"picker block %d" % seed).digest(8 * tokens), np.uint64)


pack_one = struct.Struct("Q").pack


def pack(numbers: Sequence[int]) -> bytes:
    if isinstance(numbers, memoryview):
        return numbers.tobytes()
    return struct.pack(f"{len(numbers)}Q", *numbers)


def unpack(packed: bytes) -> Sequence[int]:
    return memoryview(packed).cast("Q")


def next_key(keys: bytes, block: bytes, seed: int) -> bytes:
    """The key of the one block that follows these."""
    tokens = np.frombuffer(block, np.uint32)
    digest = int(_weights(seed, len(tokens)).dot(tokens))
    parent = int.from_bytes(keys[-KEY_BYTES:], sys.byteorder)
    return pack_one((parent * _STEP + (digest ^ digest >> 32) * _MIX) & _MASK)


def block_keys(parent: int, content: bytes, block_size: int, seed: int = 0) -> bytes:
    """One key for each full block of uint32 tokens."""
    count = len(content) // TOKEN_BYTES // block_size
    if count == 1:
        return next_key(pack_one(parent), content[: block_size * TOKEN_BYTES], seed)
    blocks = np.ndarray((count, block_size), np.uint32, content)
    step = max(1, _SLICE_TOKENS // block_size)
    slices = []
    for start in range(0, count, step):
        wide = blocks[start : start + step].astype(np.uint64)
        sums = np.einsum("ij,j->i", wide, _weights(seed, block_size))  # Quicker than `@`.
        sums ^= sums >> _HALF_WORD
        sums *= _MIXED_BACKWARD[: len(sums)]
        sums[0] = (sums.item(0) + parent) & _MASK
        np.add.accumulate(sums, out=sums)
        sums *= _FORWARD[: len(sums)]
        parent = sums.item(-1)
        slices.append(sums.tobytes())
    return b"".join(slices)
