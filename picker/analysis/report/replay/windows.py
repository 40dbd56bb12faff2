"""Which stretches of a log are replayed, and their records.

A replay needs unbroken stretches: leave out any request, and the caches turn over more slowly than
they did. So a long log is sampled in time, and the cost of a report does not grow with it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from picker.analysis.report.replay.records import read_records
from picker.analysis.report.store import Row, Store
from picker.records._schema import DecisionRecord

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


@dataclass(frozen=True, slots=True)
class Windows:
    samples: list[list[DecisionRecord]]  # Evenly spaced, or the whole log in one.
    peak: Peak
    latest: list[DecisionRecord]
    whole_log: bool
    warm_up_requests: int  # At the start of each window. They only fill the caches.
    wanted_requests: int  # What a window needs for this fleet to reach a steady state.
    log_tokens: int  # Of all that the windows were chosen from.
    unread: str | None  # Why a few of their requests are missing.


def choose_windows(
    store: Store,
    *,
    since: float,
    until: float,
    budget: int,
    fleet_cache_tokens: int,
    slow_request_s: float,
) -> Windows | str:
    """Or why there are none."""
    columns = store.run(
        f"""SELECT time, tokens FROM lines
        WHERE {_REPLAYABLE} AND time BETWEEN $since AND $until ORDER BY time""",
        since=since,
        until=until,
    ).fetchnumpy()
    times, tokens = np.asarray(columns["time"]), np.asarray(columns["tokens"], np.int64)
    count = len(times)
    if not count:
        return "the log has no served request with a known prompt length"
    lasting_s = _REQUEST_LIFETIMES * slow_request_s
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
        samples = [span((count - size) * (2 * n + 1) // (2 * parts), size) for n in range(parts)]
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
    if any(len(a) < (1 - _MAX_UNREAD_SHARE) * len(b) for a, b in zip(found, chosen, strict=True)):
        return unread
    *sampled, at_peak, latest = found
    return Windows(
        samples=sampled,
        peak=Peak(at_peak, lead, boost),
        latest=latest,
        whole_log=count <= budget,
        warm_up_requests=warm_up,
        wanted_requests=wanted,
        log_tokens=int(tokens.sum()),
        unread=unread if error else None,
    )


def _find_peak(
    times: NDArray[np.float64], tokens: NDArray[np.int64], earliest: int, length: int, spike: int
) -> tuple[int, int, float]:
    """Its first request, length and boost. A short spike wins where it is more than chance."""
    rates, spike_rates = (_token_rates(times, tokens, n) for n in (length, spike))
    if spike_rates.max() > _SPIKE_FACTOR * rates.max():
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
