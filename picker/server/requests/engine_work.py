"""The prompt tokens and hits that the engine counts for a request of several sequences.

A response gives each prompt's length once, however many samples it has, and the hit of just one
sequence: the first to start if it is streamed, and else the last to end. The rest is worked out.
"""

from typing import NamedTuple

from picker.prompts import Demand
from picker.records import Usage


class EngineWork(NamedTuple):
    prompt_tokens: int
    cached_tokens: int | None  # None if the pod reports no hits.


def engine_work(
    demand: Demand, usage: Usage, predicted_hit: int, block_size: int, *, streamed: bool
) -> EngineWork | None:
    """None if the response gave no usage. `predicted_hit` is for the first prompt."""
    if not usage.prompt_tokens:
        return None
    prompts, length = demand.prompts, usage.prompt_tokens // demand.prompts

    def repeat_hit(tokens: int) -> int:
        return max(0, tokens - 1) // block_size * block_size  # The last token is always computed.

    if demand.is_beam_search:
        # After the first token, each beam is sent again with all that it has so far.
        steps = max(1, (usage.output_tokens or 0) // demand.sequences)
        repeats = demand.sequences * (steps - 1)
        repeated_tokens = repeats * length + repeats * steps // 2
        hits = prompts * predicted_hit + repeats * repeat_hit(length + steps // 2)
        return EngineWork(usage.prompt_tokens + repeated_tokens, hits)
    total, reported = usage.prompt_tokens * demand.samples, usage.cached_tokens
    if reported is None or demand.skips_cache:
        return EngineWork(total, reported and 0)
    first_hit = reported if streamed else predicted_hit
    # The reported hit stands for a batch's other prompts, unless it is a later sample's.
    other_hit = first_hit if demand.samples > 1 else reported
    sample_hits = prompts * (demand.samples - 1) * repeat_hit(length)
    return EngineWork(total, min(total, first_hit + (prompts - 1) * other_hit + sample_hits))
