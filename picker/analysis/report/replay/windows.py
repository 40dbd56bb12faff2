"""Which windows of a log are replayed, and their records.

A window is an unbroken run of requests: leave any out, and the caches turn over more slowly than
they did. So a long log is sampled in time, and the cost of a report does not grow with it. The
records are read from the files again, as keeping every candidate of every decision would slow
the scan.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from picker.analysis.report.overview import Overview
from picker.analysis.report.store import Row, Store
from picker.records import DecisionRecord

UNKNOWN_POD = "unknown"  # Stands for the pod of a record that names none.

_MAX_WINDOWS = 3
_WARM_UP_SHARES = (0.2, 0.5)
_MIN_SPIKE_REQUESTS = 200
_SPIKE_FACTOR = 1.3
# A window should hold this many times the tokens of the fleet's caches, and last this many times
# as long as a slow request.
_CACHE_TURNS = 3
_REQUEST_LIFETIMES = 10
_MAX_UNREAD_SHARE = 0.1
# A cancelled request stays, since its pod did work on it.
_REPLAYABLE = "outcome IN ('served', 'cancelled') AND reason != 'cancelled' AND tokens IS NOT NULL"


class _Span(NamedTuple):
    first_time: float
    last_time: float
    requests: int


class Peak(NamedTuple):
    records: list[DecisionRecord]
    lead_requests: int  # Those that come before the peak itself.
    boost: float  # Over 1 if the true peak came too early in the log to follow a warm-up.


class NoReplayError(Exception):
    """The log cannot be replayed. The message says why, and goes into the report's notes."""


class Windows:
    """The parts of a log that are replayed. Raises `NoReplayError` if there are none."""

    def __init__(
        self, store: Store, overview: Overview, budget: int, fleet_cache_tokens: int, slow_s: float
    ) -> None:
        """`budget` is the most requests in one replay; `slow_s` is how long a slow one takes."""
        columns = store.run(
            f"""SELECT time, tokens FROM lines
            WHERE {_REPLAYABLE} AND time BETWEEN $since AND $until ORDER BY time""",
            since=overview.policy_since,
            until=overview.policy_until,
        ).fetchnumpy()
        times, tokens = np.asarray(columns["time"]), np.asarray(columns["tokens"], np.int64)
        count = len(times)
        if not count:
            raise NoReplayError("the log has no served request with a known prompt length")
        lasting_s = _REQUEST_LIFETIMES * slow_s
        busiest = (times.searchsorted(times + lasting_s) - np.arange(count)).max()
        filling = _CACHE_TURNS * fleet_cache_tokens / tokens.mean()
        wanted = int(max(filling, busiest))
        size = min(count, budget, max(wanted, budget // _MAX_WINDOWS, 1))

        def span(first: int, requests: int) -> _Span:
            return _Span(float(times[first]), float(times[first + requests - 1]), requests)

        if count <= budget:
            samples = [span(0, count)]
        else:
            parts = min(_MAX_WINDOWS, budget // size)
            samples = [
                span((count - size) * (2 * n + 1) // (2 * parts), size) for n in range(parts)
            ]
        least, most = (share * size for share in _WARM_UP_SHARES)
        warm_up = int(min(max(least, filling / 2), most))
        spike = min(size - warm_up, max(_MIN_SPIKE_REQUESTS, size // 4, int(busiest) // 2))
        start, length, boost = _find_peak(times, tokens, warm_up, size - warm_up, spike)
        lead = min(start, size - length)
        spans = [*samples, span(start - lead, lead + length), span(count - size, size)]
        chosen = [_rows(store, each) for each in spans]
        by_id = {row["id"]: row for rows in chosen for row in rows}
        records, error = read_records(by_id.values())
        found = [[records[row["id"]] for row in rows if row["id"] in records] for rows in chosen]
        unread = f"{len(by_id) - len(records):,} of {len(by_id):,} requests cannot be read: {error}"
        pairs = zip(found, chosen, strict=True)
        if any(len(read) < (1 - _MAX_UNREAD_SHARE) * len(rows) for read, rows in pairs):
            raise NoReplayError(unread)

        # The samples are evenly spaced, or are the whole log in one.
        *self.samples, at_peak, self.latest = found
        self.peak = Peak(at_peak, lead, boost)
        self.whole_log = count <= budget
        self.warm_up_requests = warm_up  # At the start of each window. They only fill the caches.
        self.wanted_requests = wanted  # What a window needs for this fleet to reach a steady state.
        self.log_tokens = int(tokens.sum())  # Of all that the windows were chosen from.
        self.unread = unread if error else None  # Why a few of their requests are missing.


def _find_peak(
    times: NDArray[np.float64], tokens: NDArray[np.int64], earliest: int, length: int, spike: int
) -> tuple[int, int, float]:
    """The peak's first request, length and boost. A short spike wins if it is more than chance."""
    rates, spike_rates = (_token_rates(times, tokens, n) for n in (length, spike))
    if spike_rates.max() > _SPIKE_FACTOR * rates[earliest:].max():
        rates, length = spike_rates, spike
    start = earliest + int(np.argmax(rates[earliest:]))
    return start, length, float(rates.max() / rates[start])


def _token_rates(
    times: NDArray[np.float64], tokens: NDArray[np.int64], requests: int
) -> NDArray[np.float64]:
    """Tokens a second in each run of so many requests."""
    sums = np.concatenate(([0], np.cumsum(tokens)))
    spans_s = times[requests - 1 :] - times[: len(times) - requests + 1]
    return np.asarray((sums[requests:] - sums[:-requests]) / np.maximum(spans_s, 1e-6))


def _rows(store: Store, span: _Span) -> list[Row]:
    # Where many lines have one time, the times alone would be no bound.
    return store.rows(
        f"""SELECT id, filename, tokens, output_tokens FROM lines
        WHERE {_REPLAYABLE} AND time BETWEEN $first_time AND $last_time
        ORDER BY time, id LIMIT $requests""",
        **span._asdict(),
    )


def logged_hit_tokens(record: DecisionRecord) -> int:
    """What the pod reported, or else what we expected of it."""
    tokens = record.prompt_tokens or 0
    if record.cached_tokens is not None:
        return max(0, min(tokens, record.cached_tokens))
    expected = record.predicted_cached_tokens
    expected = record.best_cached_tokens or 0 if expected is None else expected
    read_tokens = record.rule.inputs.get("prompt_tokens") if record.rule else None
    scale = tokens / read_tokens if read_tokens and record.token_source == "text" else 1
    return max(0, min(tokens, round(scale * expected)))


# A replay can do without these, so a fault in one does not cost the record.
_DISPENSABLE = ("candidates", "spill", "request_id", "would_pick", "replica")


class _Named(msgspec.Struct):
    id: str | int


_decode_name = msgspec.json.Decoder(_Named).decode
_decode_record = msgspec.json.Decoder(DecisionRecord).decode


def read_records(rows: Iterable[Row]) -> tuple[dict[str, DecisionRecord], str | None]:
    """The records of these rows of `lines`, by id; and the first error, if one is missing."""
    files: defaultdict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        files[row["filename"]][row["id"]] = row
    records: dict[str, DecisionRecord] = {}
    first_error = None
    for filename, wanted in sorted(files.items()):
        path, errors = Path(filename), {}
        for number, name, line in _named_lines(path):
            if name not in wanted:
                continue
            try:
                records[name] = _for_replay(_decode(line), wanted[name])
            except (ValueError, RecursionError) as error:
                errors[name] = f"line {number:,} of {path.name}: {error}"
                continue
            del wanted[name]
            if not wanted:
                break
        if wanted and first_error is None:
            causes = (error for name, error in errors.items() if name in wanted)
            first_error = next(causes, f"{path.name} no longer has a line with their `id`")
    return records, first_error


def _named_lines(path: Path) -> Iterator[tuple[int, str, bytes]]:
    try:
        with path.open("rb", buffering=1 << 20) as file:
            for number, line in enumerate(file, start=1):
                try:
                    name = str(_decode_name(line).id)
                except (ValueError, RecursionError):
                    continue  # The scan counted it as skipped.
                yield number, name, line
    except FileNotFoundError:
        return  # A running picker deleted it to stay under the disk cap.


def _decode(line: bytes) -> DecisionRecord:
    try:
        return _decode_record(line)
    except msgspec.ValidationError:
        fields: dict[str, Any] = msgspec.json.decode(line)
    for name in _DISPENSABLE:
        fields.pop(name, None)
    # Ids and hashes are only compared, so numbers serve as well.
    fields["id"] = str(fields["id"])
    if isinstance(prefix := fields.get("prefix"), list):
        fields["prefix"] = [str(each) if isinstance(each, int) else each for each in prefix]
    return msgspec.convert(fields, DecisionRecord)


def _for_replay(record: DecisionRecord, row: Row) -> DecisionRecord:
    return replace(
        record,
        prompt_tokens=row["tokens"],
        output_tokens=row["output_tokens"],
        endpoint=record.pod or UNKNOWN_POD,
        rank=None,
        # The rule saw a batch's first prompt. By that length, its hits would be scaled up to all.
        rule=None if (record.prompts or 1) > 1 else record.rule,
        # It hits under no policy.
        prefix=[] if record.skips_cache else record.prefix,
    )
