"""Mooncake traces: a JSON object per line, with one content id per 512 prompt tokens."""

from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median

import msgspec

from picker.analysis.traces.reading import OutputTokens, PromptTokens, Time, naming_line, records_of
from picker.analysis.traces.traffic import DEFAULT_FLEET, Request, Segment, Workload
from picker.analysis.traces.workloads import WARM_UP_SHARE
from picker.errors import InputError

BLOCK_TOKENS = 512
_MIN_TICKS = 20
_MAX_TICK_S = 5.0


class _Line(msgspec.Struct, order=True):
    timestamp: Time  # milliseconds
    hash_ids: list[int]
    input_length: PromptTokens
    output_length: OutputTokens


def read_mooncake(path: Path) -> Workload:
    lines = []
    for number, line in records_of(path, _Line):
        with naming_line(path, number):
            blocks = -(-line.input_length // BLOCK_TOKENS)
            if len(line.hash_ids) != blocks:
                raise ValueError(
                    f"{line.input_length} tokens need {blocks} hash_ids, one per {BLOCK_TOKENS}, "
                    f"but there are {len(line.hash_ids)}"
                )
        lines.append(line)
    if not lines:
        raise InputError(f"{path} holds no requests")
    lines.sort()  # by every field, so that ties in time do not depend on the file's order
    requests = _unrounded([_request(line, lines[0].timestamp) for line in lines])
    return Workload(
        "mooncake",
        requests,
        DEFAULT_FLEET,
        scored_from_s=WARM_UP_SHARE * requests[-1].arrival_s,
        block_size=BLOCK_TOKENS,
        ttft_slo_s=6.0,
    )


def _unrounded(requests: list[Request]) -> list[Request]:
    """Spreads times that were rounded to a coarse tick, as the published trace's were to 3 s.

    Left as they are, they make bursts that never happened, which no router that polls can follow.
    """
    ticks_s = sorted({request.arrival_s for request in requests})
    if len(ticks_s) < _MIN_TICKS or len(requests) < 2 * len(ticks_s):
        return requests
    gaps_s = [later - earlier for earlier, later in pairwise(ticks_s)]
    tick_s = median(gaps_s)
    if tick_s > _MAX_TICK_S or min(gaps_s) < 0.9 * tick_s:
        return requests
    random = Random(0)
    return sorted(r._replace(arrival_s=r.arrival_s + random.uniform(0, tick_s)) for r in requests)


def _request(line: _Line, origin_ms: float) -> Request:
    *full, last = line.hash_ids
    segments = [Segment(content, BLOCK_TOKENS) for content in full]
    segments.append(Segment(last, line.input_length - len(full) * BLOCK_TOKENS))
    # An engine samples one token even for a reply that turns out empty.
    return Request((line.timestamp - origin_ms) / 1000, tuple(segments), max(1, line.output_length))
