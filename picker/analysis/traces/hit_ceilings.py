"""Hit rates to judge a router by: what one cache would give if it saw every request."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from picker.analysis.traces.traffic import Request, block_keys


class Ceilings(NamedTuple):
    infinite: float
    pooled: float


def ceilings(
    requests: Iterable[Request], *, block_size: int, pooled_tokens: int, scored_from_s: float = 0.0
) -> Ceilings:
    """Shares of prompt tokens hit in an unlimited cache, and in one LRU of `pooled_tokens`.

    Requests take no time here, and hold no blocks but their cacheable ones.
    """
    capacity = pooled_tokens // block_size
    seen: set[int] = set()
    pool: OrderedDict[int, None] = OrderedDict()
    total_tokens = infinite_blocks = pooled_blocks = 0
    for request in requests:
        keys = block_keys(request, block_size)
        if request.arrival_s >= scored_from_s:
            prompt_tokens = request.prompt_tokens
            usable = keys[: (prompt_tokens - 1) // block_size]
            total_tokens += prompt_tokens
            # Tails leave before heads, so whatever is held of a prompt is a prefix of it.
            infinite_blocks += len(seen.intersection(usable))
            pooled_blocks += sum(map(pool.__contains__, usable))
        seen.update(keys)
        for key in reversed(keys):
            pool[key] = None
            pool.move_to_end(key)
        for _ in range(len(pool) - capacity):
            pool.popitem(last=False)
    share = block_size / total_tokens if total_tokens else 0.0
    return Ceilings(infinite_blocks * share, pooled_blocks * share)
