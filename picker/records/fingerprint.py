"""The log's picture of a prompt: enough to tell what it shares with another, and no more."""

from base64 import urlsafe_b64encode
from functools import lru_cache
from hashlib import blake2b

from picker.core import TokenPrompt

# 42 bits. A hash only has to differ from the others that follow the same prefix.
_HASH_CHARACTERS = 7
# Most of a long prompt's checkpoints were in an earlier one. These take about 7 MiB.
_REMEMBERED_HASHES = 1 << 15
# Shorter prompts would gain little, and take hours to fill that memory, like a leak.
_MIN_REMEMBERED_CHECKPOINTS = 32


class Fingerprinter:
    def __init__(self, secret: bytes) -> None:
        key = blake2b(secret, person=b"picker key").digest()
        self._keyed = blake2b(key=key, digest_size=6, person=b"picker prefix")
        self.key_id = blake2b(key=key, digest_size=4, person=b"picker key id").hexdigest()
        # Seeds the block keys, so that they too are the same across replicas and restarts.
        seed = blake2b(key=key, digest_size=8, person=b"picker blocks").digest()
        self.key_seed = int.from_bytes(seed)
        self._hidden = lru_cache(_REMEMBERED_HASHES)(self._hide)

    def prefix(self, prompt: TokenPrompt) -> list[str]:
        checkpoints = prompt.checkpoints()
        is_long = len(checkpoints) >= _MIN_REMEMBERED_CHECKPOINTS
        return list(map(self._hidden if is_long else self._hide, checkpoints))

    def _hide(self, key: int) -> str:
        # xxh3 condenses each prefix quickly, but it is no MAC: keyed BLAKE2 is what hides it.
        keyed = self._keyed.copy()
        keyed.update(key.to_bytes(8))
        return urlsafe_b64encode(keyed.digest())[:_HASH_CHARACTERS].decode()
