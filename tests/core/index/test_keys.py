"""Block keys do not collide, and the hashes in stored logs stay the same."""

import numpy as np
import pytest

from picker.core.index import keys as keys_module
from picker.core.index.keys import KeyCache, TokenPrompt, block_keys, chain_keys, unpack
from tests.support.routing import router_with, tokens

BLOCKS = 400_000
SIZE = 16


def distinct_keys(blocks, seed):
    """How many keys these blocks get as children of one parent."""
    # Each key is its parent's times a constant, plus what it would be after a parent of 0.
    step = unpack(block_keys(1, bytes(4 * SIZE), SIZE, seed))[0]
    keys = np.frombuffer(block_keys(0, blocks.astype(np.uint32).tobytes(), SIZE, seed), np.uint64)
    own = keys - np.append(np.uint64(0), keys[:-1]) * np.uint64(step)
    assert own[-1] == unpack(block_keys(0, blocks[-1].astype(np.uint32).tobytes(), SIZE, seed))[0]
    return len(np.unique(own))


@pytest.mark.parametrize(
    "varied", [slice(1, None, 2), slice(0, None, 2), slice(13, 16), slice(5, 8, 2)]
)
def test_blocks_that_differ_only_at_some_places_do_not_collide(varied):
    blocks, numbers = np.full((BLOCKS, SIZE), 220), np.arange(BLOCKS)
    places = blocks[:, varied]
    places[:] = np.random.default_rng(0).integers(128_000, size=places.shape)
    places[:, 0], places[:, 1] = numbers % 1000, numbers // 1000  # So that all differ.

    assert distinct_keys(blocks, seed=0) == BLOCKS


def test_the_secret_changes_each_blocks_digest_and_not_just_the_root():
    assert block_keys(7, tokens(16), 16, seed=1) != block_keys(7, tokens(16), 16, seed=2)
    assert block_keys(7, tokens(64), 16, seed=1) != block_keys(7, tokens(64), 16, seed=2)


def test_checkpoints_are_those_that_stored_logs_hold():
    checkpoints = router_with(key_seed=12345).prompt(tokens(3000), salt="s").checkpoints()

    assert (len(checkpoints), checkpoints[0], checkpoints[-1]) == (
        33,
        17751565931948899794,
        8924794020299363810,
    )


@pytest.mark.parametrize("seed", range(12))
def test_cached_slices_change_no_key(seed, monkeypatch):
    monkeypatch.setattr(keys_module, "_MAX_CACHED_BYTES", 20_000)
    rng, cache = np.random.default_rng(seed), KeyCache()
    base = rng.integers(0, 50_000, 40_000, np.uint32)
    for _ in range(12):
        ids = base[: rng.choice([8192, 10_240, 16_384, rng.integers(1, 40_000)])].copy()
        ids[rng.integers(len(ids))] += rng.integers(2, dtype=np.uint32)
        content, root = ids.tobytes(), int(rng.integers(2))
        size = int(rng.choice([1, 16, 512, 528, 9000]))
        prompt = TokenPrompt(content, root, tokens=len(ids), exact=True, seed=seed, cache=cache)
        fine = chain_keys(root, content[: 2048 * 4], 64)
        coarse = chain_keys(fine[-1], content[2048 * 4 :], 512) if fine else []

        assert list(prompt.keys(size)) == list(unpack(block_keys(root, content, size, seed)))
        assert prompt.checkpoints() == fine + coarse
        assert sum(map(len, cache._keys.values())) <= 20_000
