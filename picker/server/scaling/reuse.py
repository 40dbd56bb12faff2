"""How the hit rate depends on the size of the pool's cache.

A pod that leaves takes its cache along, and the misses that follow can cost more than the pod did.
An LRU cache hits a block if fewer tokens than it holds were used since the block last was. So a
histogram of those reuse distances gives the hits at every size. A random share of the requests has
about the same histogram as all of them, so one replica's own traffic is enough.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp, log

import numpy as np

KEY_TOKENS = 512
_MEMORY_S = 1200.0
# Keys are sampled, so that about this many stand for the whole pool's cache.
_POOL_KEYS = 4096
_SPAN_KEYS = 64
_MAX_SPANS = 512
_BIN_WIDTH = log(1.03)
_BINS = 1024


@dataclass(slots=True, eq=False)
class _Span:
    """Some consecutive uses of keys. Distances are measured to the nearest span."""

    keys: list[int] = field(default_factory=list)
    tokens: int = 0  # Those not used again since.
    reused_tokens: int = 0  # Since the newest span began.


class ReuseDistances:
    """Holds at most 32,768 keys."""

    def __init__(self) -> None:
        self._spans = deque([_Span()])  # Newest first.
        self._last_use: dict[int, tuple[_Span, int]] = {}  # With the tokens that the key stood for.
        self._reused_tokens = np.zeros(_BINS)  # By the logarithm of their distance.
        self._prompt_tokens = 0.0
        self._span_prompt_tokens = 0
        self._stride = 1

    def tick(self, elapsed_s: float, pool_tokens: float) -> None:
        self._stride = 1 << int(pool_tokens / KEY_TOKENS / _POOL_KEYS).bit_length()
        decay = exp(-elapsed_s / _MEMORY_S)
        self._reused_tokens *= decay
        self._prompt_tokens *= decay

    def add(self, keys: Sequence[int], prompt_tokens: int, output_tokens: int) -> None:
        """A request, with a chained key for each `KEY_TOKENS` of its prompt."""
        stride, last_use = self._stride, self._last_use
        tokens, newest = stride * KEY_TOKENS, self._spans[0]
        self._span_prompt_tokens += prompt_tokens
        newest.tokens += max(0, prompt_tokens + output_tokens - len(keys) * KEY_TOKENS)
        for key in keys:
            if key % stride:
                continue
            if last := last_use.get(key):
                last[0].tokens -= last[1]
                last[0].reused_tokens += tokens
            last_use[key] = newest, tokens
            newest.tokens += tokens
            newest.keys.append(key)
            if len(newest.keys) == _SPAN_KEYS:
                newest = self._next_span()

    def hit_share(self, cache_tokens: float) -> float:
        """The share of prompt tokens that one LRU cache of this size would have hit lately."""
        if self._prompt_tokens < 1 or cache_tokens < 1:
            return 0.0
        bins = int(log(cache_tokens) / _BIN_WIDTH)
        return float(self._reused_tokens[:bins].sum() / self._prompt_tokens)

    def _next_span(self) -> _Span:
        distance = 1
        for span in self._spans:
            distance += span.tokens
            if span.reused_tokens:
                place = min(int(log(distance) / _BIN_WIDTH), _BINS - 1)
                self._reused_tokens[place] += span.reused_tokens
                span.reused_tokens = 0
        self._prompt_tokens += self._span_prompt_tokens
        self._span_prompt_tokens = 0
        if len(self._spans) == _MAX_SPANS:
            oldest = self._spans.pop()
            for key in set(oldest.keys):
                if self._last_use[key][0] is oldest:
                    del self._last_use[key]
        self._spans.appendleft(_Span())
        return self._spans[0]
