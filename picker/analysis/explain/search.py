"""Looks things up in a large log, by searching its bytes and decoding only the lines that match."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, takewhile
from typing import NamedTuple

import msgspec

from picker.records import (
    DecisionRecord,
    FleetSnapshot,
    LogReader,
    longest_snapshot_gap_s,
    request_id_in,
    response_digest,
)

_TIME = re.compile(rb'"time": ?([0-9]+)')
# A line is written a little after its request ends, so lines are only nearly in that order.
_DISORDER_S = 5.0
_SNAPSHOT_AGE_S = 60.0


class EarlierPrompt(NamedTuple):
    """A request that was served before another, and how many leading hashes the two share."""

    record: DecisionRecord
    shared_hashes: int


def find_decision(log: LogReader, wanted: str | None) -> DecisionRecord | None:
    """The latest decision with this `id`, request id or response id, or else the latest of all.

    The ids of the items inside a response are not in the log.
    """
    if not wanted:
        return _latest(log)
    wanted = wanted.encode(errors="replace").decode()
    digest, request_id = response_digest(wanted), request_id_in(wanted) or wanted
    # Both ids end with `request_id`, so one search finds either. An exact match is the better.
    named = (
        (is_exact, each)
        for each in _containing(log, msgspec.json.encode(request_id)[1:])
        if (is_exact := wanted in (each.id, each.request_id)) or each.request_id == request_id
    )
    if best := max(named, key=lambda pair: (pair[0], pair[1].time), default=None):
        return best[1]
    answered = (each for each in _containing(log, digest.encode()) if each.response_id == digest)
    return max(answered, key=lambda each: each.time, default=None)


def _containing(log: LogReader, text: bytes) -> Iterator[DecisionRecord]:
    return chain.from_iterable(log.decisions_backwards(lambda: text))


def _latest(log: LogReader) -> DecisionRecord | None:
    latest = None
    for file in log.decisions_backwards():
        for each in file:
            if latest is None or each.time > latest.time:
                latest = each
            elif each.time + (each.duration_s or 0) + _DISORDER_S < latest.time:
                break
    return latest


def nearest_earlier(log: LogReader, record: DecisionRecord) -> EarlierPrompt | None:
    """The served prompt, for the same model, that shares the most with this one.

    Each hash covers all that is before it. So the search is for one hash: the first that the best
    prompt so far lacks.
    """
    prefix, nearest, shared = record.prefix or [], None, 0
    if not prefix:
        return None

    def next_hash() -> bytes:
        return prefix[shared].encode()

    for file in log.decisions_backwards(next_hash, _not_after(record.time)):
        for each in file:
            if each.was_served and each.time < record.time and each.model == record.model:
                pairs = zip(prefix, each.prefix or (), strict=False)
                length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
                if length > shared:
                    nearest, shared = EarlierPrompt(each, length), length
                if shared == len(prefix):
                    return nearest
    return nearest


def snapshot_near(log: LogReader, record: DecisionRecord) -> FleetSnapshot | None:
    """The pool as the request's replica saw it at the nearest moment, or else as its host did.

    Of several workers, only the first may write snapshots.
    """

    def is_early_enough(line: bytes) -> bool:
        return _not_after(record.time + _reach_s(line.count(b'"endpoint"')))(line)

    def is_late_enough(each: FleetSnapshot) -> bool:
        return each.time > record.time - _reach_s(len(each.pods))

    near: list[FleetSnapshot] = []
    for file in log.snapshots_backwards(is_early_enough):
        near += takewhile(is_late_enough, file)
    host = (record.replica or "").partition("/")[0]
    own = [each for each in near if each.replica == record.replica]
    own = own or [each for each in near if each.replica.startswith(f"{host}/")]
    return min(own, key=lambda each: abs(each.time - record.time), default=None)


def _reach_s(pods: int) -> float:
    """How far from a request a snapshot of so many pods may be."""
    return max(_SNAPSHOT_AGE_S, longest_snapshot_gap_s(pods))


def _not_after(time: float) -> Callable[[bytes], bool]:
    """A test of a line that costs far less than decoding it."""
    return lambda line: not (found := _TIME.search(line)) or float(found[1]) <= time
