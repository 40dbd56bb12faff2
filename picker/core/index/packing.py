"""Block keys, packed eight bytes each.

A key is the key before it times a constant, plus a digest of the block's tokens. So it stands for
the whole prefix, and a prompt's keys are one running sum that numpy takes in a few passes.
"""

import struct
import sys
from collections.abc import Sequence
from functools import lru_cache
from hashlib import shake_128
from operator import mul

import numpy as np
from numpy.typing import NDArray

TOKEN_BYTES = 4
KEY_BYTES = 8

_MASK = (1 << 64) - 1
_STEP = 0x9E3779B97F4A7C15
_MIX = 0xD6E8FEB86659FD93
# Up to here, plain integers are quicker than numpy's calls.
_FEW_WORDS = 32
# Longer prompts are keyed in slices, which bounds the tables of powers.
_SLICE_TOKENS = 1 << 17


def _powers(base: int) -> NDArray[np.uint64]:
    return np.full(_SLICE_TOKENS, base, np.uint64).cumprod(dtype=np.uint64)


_FORWARD, _BACKWARD = _powers(_STEP), _powers(pow(_STEP, -1, 1 << 64))


@lru_cache(maxsize=8)
def _weights(words: int) -> NDArray[np.uint64]:
    noise = shake_128(b"picker block").digest(8 * words)
    return np.frombuffer(noise, np.uint64) | np.uint64(1)


_FEW_WEIGHTS: list[int] = _weights(_FEW_WORDS).tolist()
pack_one = struct.Struct("Q").pack


def pack(numbers: Sequence[int]) -> bytes:
    if isinstance(numbers, memoryview):
        return numbers.tobytes()
    return struct.pack(f"{len(numbers)}Q", *numbers)


def unpack(packed: bytes) -> Sequence[int]:
    return memoryview(packed).cast("Q")


def next_key(keys: bytes, block: bytes) -> bytes:
    """The key of the one block that follows these."""
    words = memoryview(block).cast("I" if len(block) % 8 else "Q")
    parent = int.from_bytes(keys[-KEY_BYTES:], sys.byteorder)
    if len(words) > _FEW_WORDS:
        return block_keys(parent, block, len(block) // TOKEN_BYTES)
    digest = sum(map(mul, words, _FEW_WEIGHTS)) & _MASK
    return pack_one((parent * _STEP + (digest ^ digest >> 32) * _MIX) & _MASK)


def block_keys(parent: int, content: bytes, block_size: int) -> bytes:
    """One key for each full block of uint32 tokens."""
    count = len(content) // TOKEN_BYTES // block_size
    # Two tokens to a word halves the work.
    word, words = ("I", block_size) if block_size % 2 else ("Q", block_size // 2)
    if count * words <= _FEW_WORDS:
        keys, size = pack_one(parent), block_size * TOKEN_BYTES
        for start in range(0, count * size, size):
            keys += next_key(keys, content[start : start + size])
        return keys[KEY_BYTES:]
    blocks = np.frombuffer(content, word, count * words).reshape(count, words)
    step = max(1, _SLICE_TOKENS // block_size)
    slices = []
    for start in range(0, count, step):
        sums = blocks[start : start + step] @ _weights(words)
        sums ^= sums >> np.uint64(32)
        sums *= np.uint64(_MIX)
        sums *= _BACKWARD[: len(sums)]
        sums = sums.cumsum()
        sums += np.uint64(parent)
        sums *= _FORWARD[: len(sums)]
        parent = int(sums[-1])
        slices.append(sums.tobytes())
    return b"".join(slices)
