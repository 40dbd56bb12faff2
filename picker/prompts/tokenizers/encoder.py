"""Text to packed token ids, reusing the ids of long pieces that were seen before.

Long prompts mostly repeat an earlier one's start, and tokenising is half the cost of parsing them.
"""

import re
import secrets
import threading
from collections import OrderedDict
from itertools import compress
from typing import Final

import numpy as np
import xxhash
from tokenizers import CompiledTokenizer

from picker.prompts.request import LARGE, TooMuchWorkError, WorkLimits
from picker.prompts.tokenizers.sandbox import RenderError

_MIN_REUSE_CHARS: Final = 16 << 10
_PIECE_CHARS: Final = 8 << 10
_MAX_KEPT_BYTES: Final = 32 << 20

# Text is cut only before a lone space between two letters, where most pipelines start a word.
_WORD_GAP = re.compile(r"[a-z] [a-z]")
_CUT_PROBE: Final = (
    "This is one of the ways in which it is to be done, as well as by the way: don't you "
    "think it's 42 or so?\n\n    for name in names: return not x\nnaïve and 東京 go on \n"
)


class Encoder:
    """A tokenizer with an LRU cache of ids by piece of text. Safe to share between threads."""

    def __init__(self, tokenizer: CompiledTokenizer) -> None:
        self._tokenizer = tokenizer
        self.added_ids = {token.content: id_ for id_, token in tokenizer.added_tokens.items()}
        self._kept: OrderedDict[bytes, bytes] = OrderedDict()
        self._kept_bytes = 0
        self._lock = threading.Lock()
        self._seed = secrets.randbits(64)
        self._head, bare, self._tail = self._encode(_CUT_PROBE, True).partition(
            self._encode(_CUT_PROBE, False)
        )
        self.reuses = bool(bare) and self._cuts_are_safe(bare)

    def encode(
        self,
        text: str,
        add_special_tokens: bool,
        salt: str | None = None,
        limits: WorkLimits = LARGE,
    ) -> bytes:
        """Nothing is reused across salts, which exist so that tenants cannot time each other."""
        if len(text) < _MIN_REUSE_CHARS or not self.reuses:
            if len(text) > limits.new_chars:
                raise TooMuchWorkError
            return self._encode(text, add_special_tokens)
        seed = xxhash.xxh3_64_intdigest((salt or "").encode(), self._seed)
        pieces = _pieces(text, _PIECE_CHARS)
        keys = [xxhash.xxh3_128_digest(p.encode(errors="surrogatepass"), seed) for p in pieces[:-1]]
        # The last piece ends wherever this prompt does, so it is not worth keeping.
        ids = [*self._recall(keys), b""]
        unknown = [place for place, known in enumerate(ids) if not known]
        if sum(len(pieces[place]) for place in unknown) > limits.new_chars:
            raise TooMuchWorkError
        for place in unknown:
            ids[place] = self._encode(pieces[place], False)
        self._keep([(keys[place], ids[place]) for place in unknown[:-1]])
        return b"".join([self._head, *ids, self._tail] if add_special_tokens else ids)

    def _recall(self, keys: list[bytes]) -> list[bytes]:
        """Empty for a piece that is not kept."""
        with self._lock:
            found = [self._kept.get(key, b"") for key in keys]
            for key in compress(keys, found):
                self._kept.move_to_end(key)
        return found

    def _keep(self, entries: list[tuple[bytes, bytes]]) -> None:
        with self._lock:
            for key, ids in entries:
                # An empty entry would weigh nothing, and so never be evicted.
                if ids and key not in self._kept:
                    self._kept[key] = ids
                    self._kept_bytes += len(ids)
            while self._kept_bytes > _MAX_KEPT_BYTES:
                self._kept_bytes -= len(self._kept.popitem(last=False)[1])

    def _cuts_are_safe(self, whole: bytes) -> bool:
        for token in self._tokenizer.added_tokens.values():
            # With a letter on each side: the token could hold a gap, or begin or end in one.
            before, after = " " * token.lstrip, " " * token.rstrip
            if _WORD_GAP.search(f"a{before}{token.content}{after}a"):
                return False
        return b"".join(self._encode(piece, False) for piece in _pieces(_CUT_PROBE, 1)) == whole

    def _encode(self, text: str, add_special_tokens: bool) -> bytes:
        try:
            encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A panic in Rust is not an `Exception`.
            raise RenderError from None
        return np.from_dlpack(encoding.ids_dlpack).astype(np.uint32).tobytes()


def _pieces(text: str, chars: int) -> list[str]:
    """Cuts are found from the start, so texts that begin alike are cut alike."""
    pieces, start = [], 0
    while gap := _WORD_GAP.search(text, start + chars):
        pieces.append(text[start : (start := gap.start() + 1)])
    return [*pieces, text[start:]]
