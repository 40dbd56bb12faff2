"""Block keys, packed eight bytes each.

A key is the key before it times a constant, plus a digest of the block's tokens. So it stands for
the whole prefix, and a prompt's keys are one running sum that numpy takes in a few passes.
"""

import struct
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
_FEW_TOKENS = 64
# Longer prompts are keyed in slices, which stay in the processor's cache.
_SLICE_TOKENS = 1 << 15


def _powers(base: int) -> NDArray[np.uint64]:
    return np.full(_SLICE_TOKENS, base, np.uint64).cumprod(dtype=np.uint64)


_FORWARD, _BACKWARD = _powers(_STEP), _powers(pow(_STEP, -1, 1 << 64))


@lru_cache(maxsize=8)
def _weights(block_size: int) -> NDArray[np.uint64]:
    noise = shake_128(b"picker block").digest(8 * block_size)
    return np.frombuffer(noise, np.uint64) | np.uint64(1)


_FEW_WEIGHTS: list[int] = _weights(_FEW_TOKENS).tolist()


def pack(numbers: Sequence[int]) -> bytes:
    if isinstance(numbers, memoryview):
        return numbers.tobytes()
    return struct.pack(f"{len(numbers)}Q", *numbers)


def unpack(packed: bytes) -> Sequence[int]:
    return memoryview(packed).cast("Q")


def block_keys(parent: int, content: bytes, block_size: int) -> bytes:
    """One key for each full block of uint32 tokens."""
    tokens = len(content) // TOKEN_BYTES // block_size * block_size
    if tokens <= _FEW_TOKENS:
        ids = struct.unpack_from(f"{tokens}I", content)
        keys = []
        for start in range(0, tokens, block_size):
            digest = sum(map(mul, ids[start : start + block_size], _FEW_WEIGHTS)) & _MASK
            parent = (parent * _STEP + (digest ^ digest >> 32) * _MIX) & _MASK
            keys.append(parent)
        return pack(keys)
    blocks = np.frombuffer(content, np.uint32, tokens).reshape(-1, block_size)
    step = max(1, _SLICE_TOKENS // block_size)
    slices = []
    for start in range(0, len(blocks), step):
        sums = blocks[start : start + step].astype(np.uint64) @ _weights(block_size)
        sums ^= sums >> np.uint64(32)
        sums *= np.uint64(_MIX)
        sums *= _BACKWARD[: len(sums)]
        sums = sums.cumsum()
        sums += np.uint64(parent)
        sums *= _FORWARD[: len(sums)]
        parent = int(sums[-1])
        slices.append(sums.tobytes())
    return b"".join(slices)
