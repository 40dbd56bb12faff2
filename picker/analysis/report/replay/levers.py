"""Pacing and admission by working set: whether a log had them, and what it would gain from them.

Each is tried only where the log itself shows its signs, so most reports replay nothing more.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from math import inf
from statistics import median
from typing import NamedTuple

import numpy as np

from picker.analysis.report.replay.replays import Replays
from picker.analysis.report.replay.windows import logged_hit_tokens
from picker.analysis.report.schema import MIN_REQUESTS, Sizing
from picker.analysis.sim import Setup, Summary, Target, simulate
from picker.analysis.traces import (
    MAX_CLIENTS,
    WARM_UP_SHARE,
    ClosedLoop,
    LogTrace,
    Request,
    block_keys,
    conversations_by_keys,
    in_closed_loop,
)

ADMISSION_WAIT_S = 300.0  # Much shorter waits gain little.

# Admission keeps a conversation's room for 15 s after an answer, and finds it in chunks of 1,024
# tokens. A client can ask again just before its last request is logged as ended.
_MIN_PAUSE_S, _MAX_PAUSE_S = -1.0, 15.0
_LONG_TOKENS = 2048
_MIN_MISSED_SHARE = 0.2  # Of all prompt tokens in the window.
_MOMENTS = 15
_MAX_LOOP_S = 10 * ADMISSION_WAIT_S
_MIN_TURNS_GAIN = 1.1
_MAX_TTFT_SHARE = 0.9  # Of its target. Above this, pacing has no time to hold a request in.
_MIN_STRAIN_CUT = 0.03


class AdmissionCase(NamedTuple):
    """Conversations that outgrow the caches. All but `turns_gain` is measured."""

    conversations: int  # The long ones that go on at a typical moment.
    context_tokens: int  # What they need between them, with shared prefixes counted once.
    cache_tokens: int  # Of the whole fleet.
    missed_share: float  # Of what their turns repeat from the turn before.
    turns_gain: (
        float | None
    )  # Turns a second, with admission over without. None if the fit is poor.


class PacingCase(NamedTuple):
    """Streams that miss their target at the peak, and that peak replayed."""

    target: Target
    logged_ttft_s: float  # These two are P90.
    logged_tpot_s: float
    unpaced: Summary
    paced: Summary


class _Turn(NamedTuple):
    request: Request
    until_s: float  # When the next turn came, or else when this one was answered.
    is_continued: bool  # By a next turn that came soon after the answer.
    repeated_tokens: int  # What it shares with the turn that it so continues.
    hit_tokens: int


def admission_case(replays: Replays, peak: LogTrace) -> AdmissionCase | None:
    """The case for admission, from the window whose conversations outgrow the caches the most."""
    windows = replays.traces if replays.windows.whole_log else [*replays.traces, peak]
    was_held = any(record.cache_wait_s for trace in windows for record in trace.records)
    if replays.levers.admission_wait_s or was_held or peak.cache_tokens is None:
        return None
    found = []
    for trace in windows:
        turns = _turns(trace) if _may_outgrow(trace, peak.cache_tokens) else []
        if case := _outgrown(turns, trace, peak.cache_tokens):
            found.append((case, turns, trace))
    if not found:
        return None
    case, turns, trace = max(found, key=lambda each: each[0].context_tokens / each[0].cache_tokens)
    gain = _turns_gain(turns, trace, replays.setup("cost"))
    if gain < _MIN_TURNS_GAIN:  # As with conversations of few turns, whose room is kept in vain.
        return None
    return case if replays.model.doubt else case._replace(turns_gain=gain)


def _may_outgrow(trace: LogTrace, pod_cache_tokens: int) -> bool:
    """A quick bound: whether it could, even if no prompt shared anything and all were continued."""
    token_s = sum(
        (record.prompt_tokens or 0) * ((record.duration_s or 0) + _MAX_PAUSE_S)
        for record in trace.records
    )
    # The median over time, which decides, is at most twice the mean.
    return 2 * token_s > pod_cache_tokens * len(trace.workload.pods) * trace.workload.duration_s


def _turns(trace: LogTrace) -> list[_Turn]:
    """The window's requests by conversation, each with the pause that its client really made."""
    block_size = trace.workload.block_size
    # By the log's own hashes: between two of those, a replayed prompt is only a guess.
    hashes = (record.prefix or () for record in trace.records)
    requests = conversations_by_keys(trace.workload.requests, hashes)
    conversations = defaultdict(list)
    for request, record in zip(requests, trace.records, strict=True):
        end_s, hit_tokens = request.arrival_s + (record.duration_s or 0), logged_hit_tokens(record)
        turn = _Turn(request._replace(think_s=0.0), end_s, False, 0, hit_tokens)
        conversations[request.conversation].append(turn)
    for turns in conversations.values():
        for first, second in pairwise(range(len(turns))):
            before, after = turns[first], turns[second]
            arrival_s = after.request.arrival_s
            pause_s = arrival_s - before.until_s
            if not _MIN_PAUSE_S <= pause_s <= _MAX_PAUSE_S:
                continue
            keys = [block_keys(each.request, block_size) for each in (before, after)]
            turns[first] = before._replace(until_s=arrival_s, is_continued=True)
            turns[second] = after._replace(
                request=after.request._replace(think_s=max(0.0, pause_s)),
                repeated_tokens=block_size * len(set(keys[0]).intersection(keys[1])),
            )
    return [turn for turns in conversations.values() for turn in turns]


def _outgrown(turns: list[_Turn], trace: LogTrace, pod_cache_tokens: int) -> AdmissionCase | None:
    workload = trace.workload
    later = [turn for turn in turns if turn.repeated_tokens >= _LONG_TOKENS]
    missed = sum(max(0, turn.repeated_tokens - turn.hit_tokens) for turn in later)
    prompt_tokens = sum(turn.request.prompt_tokens for turn in turns)
    if len(later) < MIN_REQUESTS or missed < _MIN_MISSED_SHARE * prompt_tokens:
        return None
    long = [
        turn
        for turn in turns
        if (turn.is_continued or turn.repeated_tokens)
        and turn.request.prompt_tokens >= _LONG_TOKENS
    ]
    sizes = []
    for active in _at_moments(long, workload.duration_s):
        keys = {key for turn in active for key in block_keys(turn.request, workload.block_size)}
        sizes.append((len(keys) * workload.block_size, len(active)))
    tokens, count = sorted(sizes)[len(sizes) // 2]
    cache_tokens = pod_cache_tokens * len(workload.pods)
    if tokens <= cache_tokens:
        return None
    missed_share = missed / sum(turn.repeated_tokens for turn in later)
    return AdmissionCase(count, tokens, cache_tokens, missed_share, None)


def _at_moments(turns: list[_Turn], span_s: float) -> list[list[_Turn]]:
    """The turns that are going on at each of some evenly spaced moments."""
    return [
        [turn for turn in turns if turn.request.arrival_s <= time_s < turn.until_s]
        for time_s in np.linspace(0, span_s, _MOMENTS + 2)[1:-1].tolist()
    ]


def _turns_gain(turns: list[_Turn], trace: LogTrace, setup: Setup) -> float:
    """From a closed loop: at the logged times, turns would come while the one before was held."""
    span_s = trace.workload.duration_s
    clients = min(MAX_CLIENTS, max(1, round(median(map(len, _at_moments(turns, span_s))))))
    requests = sorted((turn.request for turn in turns), key=lambda request: request.arrival_s)
    loop = ClosedLoop(clients, min(span_s, _MAX_LOOP_S))
    workload = in_closed_loop(replace(trace.workload, requests=requests), loop)
    from_s = WARM_UP_SHARE * loop.duration_s
    without, admitted = (
        sum(
            from_s <= each.arrival_s + each.duration_s <= loop.duration_s
            for each in simulate(workload, replace(setup, admission_wait_s=wait_s)).served
        )
        for wait_s in (None, ADMISSION_WAIT_S)
    )
    return admitted / without if without else 0.0


def pacing_case(replays: Replays, peak: LogTrace, sizing: Sizing) -> PacingCase | None:
    """The case for pacing, from the log's peak on the pods that it had."""
    if replays.levers.targets or any(record.paced_s for record in peak.records):
        return None
    target = Target(sizing.ttft_slo_s, sizing.tpot_slo_s)
    lead = min(replays.windows.peak.lead_requests, len(peak.records) - 1)
    streams = [
        (each.ttft_s, (each.duration_s - each.ttft_s) / (tokens - 1))
        for each in peak.records[lead:]
        if each.ttft_s and each.duration_s and (tokens := each.output_tokens or 0) > 1
    ]
    if len(streams) < MIN_REQUESTS:
        return None
    ttft_s, tpot_s = np.percentile(streams, 90, axis=0).tolist()
    if tpot_s <= target.tpot_s or ttft_s > _MAX_TTFT_SHARE * target.ttft_s:
        return None
    workload = replace(peak.workload, scored_from_s=peak.workload.requests[lead].arrival_s)
    setup = replays.setup("cost")
    unpaced = simulate(workload, setup).summary
    if (unpaced.tpot_p90_s or 0) <= target.tpot_s:
        return None
    paced = simulate(workload, setup.on(setup.profile, target)).summary
    if not target.strain(paced) <= (1 - _MIN_STRAIN_CUT) * target.strain(unpaced) < inf:
        return None
    return PacingCase(target, ttft_s, tpot_s, unpaced, paced)
