"""A decision log as traffic: the same arrivals, lengths and sharing, with no text."""

import dataclasses
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median_low

import msgspec

from picker.analysis.traces.reading import Trace, json_records, numbered_lines
from picker.analysis.traces.traffic import (
    DEFAULT_OUTPUT_TOKENS,
    ENGINE_BLOCK_SIZE,
    PodPlan,
    Request,
    Segment,
    Workload,
    coarse_block_size,
    leading,
    with_reply,
)
from picker.core import tokens_covered
from picker.errors import InputError
from picker.records import FORMAT_VERSION, SNAPSHOT_SUFFIX, DecisionRecord, FleetSnapshot, LogReader

_MAX_TOKENS = 1 << 24
_MAX_CACHE_TOKENS = 1 << 40


@dataclasses.dataclass(frozen=True, slots=True)
class LogTrace(Trace):
    """A log's traffic, with the records that it came from."""

    records: list[DecisionRecord]  # one for each request, in the same order
    cache_tokens: int | None  # of the median pod, by the snapshots
    guessed_outputs: int  # requests whose response carried no usage


def read_log(path: Path) -> LogTrace:
    """The traffic of a log folder, or of one of its files."""
    if path.is_dir():
        reader = LogReader(path)
        records, snapshots = list(reader.decisions()), list(reader.snapshots())
        return _distinct_trace(records, snapshots, reader.skipped_lines, "")
    # One file of a log is read like any other trace, and keeps its snapshots beside it.
    records, broken = [], []
    decode = msgspec.json.Decoder(DecisionRecord, strict=False).decode
    for number, text in json_records(path):
        try:
            records.append(decode(text))
        except (ValueError, RecursionError):
            broken.append(number)
    if any(record.version > FORMAT_VERSION for record in records):
        raise InputError(f"{path} has a later log format: upgrade picker to read it")
    first = f", first line {broken[0]}" if broken else ""
    return _distinct_trace(records, _snapshots_in(path.parent), len(broken), first)


def _distinct_trace(
    records: list[DecisionRecord], snapshots: list[FleetSnapshot], skipped: int, first_skipped: str
) -> LogTrace:
    """The traffic with each id once. A log copied twice would double the rate and the hits."""
    distinct = list({record.id: record for record in reversed(records)}.values())
    trace = log_trace(distinct, snapshots)
    trace.notes[:0] = [
        *_note(skipped, f"lines were no records and were skipped{first_skipped}"),
        *_note(
            len(records) - len(distinct), "records repeat an earlier one's id, and were dropped"
        ),
    ]
    return trace


def _note(count: int, what: str) -> list[str]:
    return [f"{count:,} {what}"] if count else []


def _snapshots_in(folder: Path) -> list[FleetSnapshot]:
    decode = msgspec.json.Decoder(FleetSnapshot).decode
    snapshots = []
    for path in sorted(folder.glob(f"*{SNAPSHOT_SUFFIX}")):
        for _, text in numbered_lines(path):
            with suppress(ValueError, RecursionError):
                snapshots.append(decode(text))
    return snapshots


def log_trace(records: list[DecisionRecord], snapshots: list[FleetSnapshot]) -> LogTrace:
    """The traffic of any selection of a log's records, such as its peak hour, in any order."""
    # Health checks and model lists are no traffic, and so are not counted as left out either.
    records = [record for record in records if record.route != "no_body"]
    usable = [record for record in map(_with_length, records) if _was_served(record)]
    usable.sort(key=lambda record: (record.time, record.id))
    if not usable:
        raise InputError("the log holds no served request with a known prompt length")
    usual_output = _usual_output_tokens(usable, snapshots)
    sharing = _Sharing()
    requests = [sharing.request(each, usable[0].time, usual_output) for each in usable]
    pods = [pod for snapshot in snapshots for pod in snapshot.pods]
    block_size = _median([pod.block_size for pod in pods], _MAX_TOKENS) or ENGINE_BLOCK_SIZE
    # A request that waited for room in the caches was offered only the pods that had some.
    pool_sizes = Counter(
        record.pool_size for record in usable if record.pool_size and not record.cache_wait_s
    )
    pool_size = max(pool_sizes, key=pool_sizes.__getitem__, default=None)
    named = {each.pod for each in usable if each.pod} or {pod.endpoint for pod in pods}
    plans = (PodPlan(),) * min(pool_size or len(named) or 1, 10_000)
    workload = Workload("log", requests, plans, block_size=coarse_block_size(block_size, requests))
    cache_tokens = _median([pod.cache_tokens for pod in pods], _MAX_CACHE_TOKENS)
    left_out = len(records) - len(usable)
    guessed = sum(record.output_tokens is None for record in usable)
    notes = _note(left_out, "requests failed or have no known length, and were left out")
    notes += _note(guessed, "requests have no known output length, and were given the mean")
    return LogTrace(workload, notes, usable, cache_tokens, guessed)


def _with_length(record: DecisionRecord) -> DecisionRecord:
    """The record with our estimate of its prompt's length, where the response gave none."""
    if record.prompt_tokens is None and record.rule and record.prefix is not None:
        return msgspec.structs.replace(
            record, prompt_tokens=int(record.rule.inputs.get("prompt_tokens", 0))
        )
    return record


def _was_served(record: DecisionRecord) -> bool:
    hits = (record.cached_tokens, record.best_cached_tokens, record.predicted_cached_tokens)
    return (
        0 < (record.prompt_tokens or 0) < _MAX_TOKENS
        and all(0 <= (count or 0) < _MAX_TOKENS for count in (record.output_tokens, *hits))
        and 1 <= _priced_tokens(record) < _MAX_TOKENS
        # In shadow mode behind a Service, the pod that served is often unknown.
        and (record.endpoint is not None or record.reason not in ("rejected", "cancelled"))
        and (record.status or 200) < 400
        and not record.error
    )


def _priced_tokens(record: DecisionRecord) -> float:
    return (record.rule and record.rule.inputs.get("prompt_tokens")) or record.prompt_tokens or 1


def _median(values: list[int | None], limit: int) -> int | None:
    known = [value for value in values if value and 0 < value < limit]
    return median_low(known) if known else None


def _usual_output_tokens(records: list[DecisionRecord], snapshots: list[FleetSnapshot]) -> int:
    """The mean output length: by the pods' counters, else by the responses that carried usage."""
    last: dict[tuple[str, str], tuple[int, int]] = {}
    tokens = requests = 0
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.time):
        for pod in snapshot.pods:
            if pod.output_tokens_total is None or pod.prefill_requests_total is None:
                continue
            now = (pod.output_tokens_total, pod.prefill_requests_total)
            before = last.get((snapshot.replica, pod.endpoint), now)
            last[snapshot.replica, pod.endpoint] = now
            if now[0] >= before[0] and now[1] >= before[1]:  # else the pod restarted
                tokens += now[0] - before[0]
                requests += now[1] - before[1]
    if requests and tokens < requests * _MAX_TOKENS:
        return round(tokens / requests)
    known = [each.output_tokens for each in records if each.output_tokens is not None]
    return round(fmean(known)) if known else DEFAULT_OUTPUT_TOKENS


class _Sharing:
    """Builds each prompt from the start of an earlier one and new content after it.

    Hashes place the end of the shared part only between two steps. Where some pod held it, the
    logged hit places it exactly; otherwise it is taken to lie half way.
    """

    def __init__(self) -> None:
        self._latest: dict[str, Request] = {}  # by each of its hashes
        self._latest_on_pod: dict[tuple[str, str | None], Request] = {}  # by its last hash
        self._ids = 0

    def request(self, record: DecisionRecord, origin: float, usual_output: int) -> Request:
        tokens, hashes = record.prompt_tokens or 1, record.prefix or []
        depth = 0
        while depth < len(hashes) and hashes[depth] in self._latest:
            depth += 1
        shared = self._shared_part(record, hashes[depth - 1], depth) if depth else ()
        new_tokens = tokens - sum([segment.tokens for segment in shared])
        self._ids += 2
        request = Request(
            record.time - origin,
            (*shared, Segment(self._ids, new_tokens)) if new_tokens else shared,
            max(1, usual_output if record.output_tokens is None else record.output_tokens),
            reply_id=self._ids + 1,
            streamed=record.streamed is not False,
        )
        self._latest.update(dict.fromkeys(hashes, request))
        if hashes:
            self._latest_on_pod[hashes[-1], record.pod] = request
        return request

    def _shared_part(self, record: DecisionRecord, last: str, depth: int) -> tuple[Segment, ...]:
        tokens = record.prompt_tokens or 1
        # Text is measured in units of four bytes, and the pod may since have given the true length.
        scale = tokens / _priced_tokens(record)
        low, high = (min(tokens, round(scale * tokens_covered(n))) for n in (depth, depth + 1))
        held = max(round(scale * (record.best_cached_tokens or 0)), record.cached_tokens or 0)
        parent = self._latest[last]
        if held < low:
            ends = min(high, parent.prompt_tokens)
            return leading(parent.segments, (low + ends) // 2 if ends > low else low)
        if held > low:
            # Several prompts can end within one step. This one goes on from that which it hit.
            parent = self._latest_on_pod.get((last, _holder(record)), parent)
        return leading(with_reply(parent), min(held, high))


def _holder(record: DecisionRecord) -> str | None:
    best = max(
        record.candidates, key=lambda each: each.inputs.get("cached_tokens", 0), default=None
    )
    return best.endpoint if best else record.pod
