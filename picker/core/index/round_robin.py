"""What round robin would have hit, estimated as requests go by.

Each pod gets a stand-in cache that is fed the same prompts in turn. It works on a prompt's
checkpoints, which are far fewer than its blocks.

So two prompts that differ between the same two checkpoints count as sharing nothing past the first.
The caches start empty: in front of warm pods, the saving reads high until they fill.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from picker.core.index.keys import (
    COARSE_STEP_TOKENS,
    FINE_LIMIT_TOKENS,
    FINE_STEP_TOKENS,
    tokens_covered,
)

_MAX_ENTRIES = 32_768
# An engine recomputes a prompt's last block even when it holds it.
_LAST_BLOCK_TOKENS = 128


class _StandIn:
    def __init__(self) -> None:
        # Tokens by key, next victim first. Whatever no checkpoint names has a key of its own.
        self._entries: OrderedDict[object, int] = OrderedDict()
        self._tokens = 0

    def serve(self, checkpoints: Sequence[int], total_tokens: int, capacity_tokens: int) -> int:
        """Returns how many leading checkpoints it held."""
        entries = self._entries
        # A checkpoint always outlives those after it, so what is held is a leading run.
        held = bisect_left(checkpoints, True, key=lambda key: key not in entries)
        covered_tokens = tokens_covered(len(checkpoints))
        rest = entries[object()] = max(1, total_tokens - covered_tokens)
        self._tokens += rest + covered_tokens - tokens_covered(held)
        for place in range(len(checkpoints) - 1, held - 1, -1):
            is_fine = place * FINE_STEP_TOKENS < FINE_LIMIT_TOKENS
            entries[checkpoints[place]] = FINE_STEP_TOKENS if is_fine else COARSE_STEP_TOKENS
        for key in reversed(checkpoints[:held]):
            entries.move_to_end(key)
        while entries and (self._tokens > capacity_tokens or len(entries) > _MAX_ENTRIES):
            self._tokens -= entries.popitem(last=False)[1]
        return held


class RoundRobinEstimate:
    def __init__(self) -> None:
        self._stand_ins: dict[str, _StandIn] = {}
        self._capacities: Mapping[str, int] = {}
        self._order: list[str] = []
        self._turn = 0

    def set_pods(self, capacity_tokens: Mapping[str, int]) -> None:
        self._capacities = capacity_tokens
        self._stand_ins = {pod: self._stand_ins.get(pod) or _StandIn() for pod in capacity_tokens}
        self._order = list(capacity_tokens)

    def cached_tokens(
        self, checkpoints: Sequence[int], prompt_tokens: int, output_tokens: int, our_hit: int
    ) -> int:
        if not self._order:
            return our_hit
        self._turn += 1
        pod = self._order[self._turn % len(self._order)]
        total_tokens = prompt_tokens + output_tokens
        held = self._stand_ins[pod].serve(checkpoints, total_tokens, self._capacities[pod])
        # Between two checkpoints we cannot tell the hits apart, and must not call that a saving.
        if tokens_covered(held) - _LAST_BLOCK_TOKENS <= our_hit < tokens_covered(held + 1):
            return our_hit
        return min(tokens_covered(held), prompt_tokens - 1)
