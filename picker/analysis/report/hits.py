"""Hits and misses of the whole log, and of its parts. Nothing here is sampled or replayed."""

import datetime

from picker.analysis.report.schema import Dimension, Group, HitRate, Live, Misses, Moment
from picker.analysis.report.store import Row, Store
from picker.core import COARSE_STEP_TOKENS, FINE_LIMIT_TOKENS, FINE_STEP_TOKENS

MAX_GROUPS = 1000
_MAX_MOMENTS = 120
_REQUESTS_PER_MOMENT = 20
# Enough of the tokens for one source to speak for all of them.
FULL_COVERAGE = 0.9

_FINE_HASHES = FINE_LIMIT_TOKENS // FINE_STEP_TOKENS
# DuckDB's least and greatest skip a NULL, where these two must pass it on.
_MACROS = f"""
CREATE OR REPLACE MACRO covered(hashes) AS
    CASE WHEN hashes <= {_FINE_HASHES} THEN hashes * {FINE_STEP_TOKENS}
    ELSE {FINE_LIMIT_TOKENS} + (hashes - {_FINE_HASHES}) * {COARSE_STEP_TOKENS} END;
CREATE OR REPLACE MACRO capped(part, whole) AS
    CASE WHEN part > whole THEN whole WHEN part <= whole THEN part END::INTEGER
"""

_REQUESTS = """
CREATE OR REPLACE TABLE requests AS
WITH scaled AS (
    SELECT lines.* EXCLUDE (prefix, filename), fork, depth,
        -- Text is matched in units of four bytes, and the pod may since have given the true length.
        coalesce(CASE WHEN token_source = 'text' AND NOT is_batch THEN tokens / read_tokens END, 1)
            AS scale,
        capped(scale * coalesce(predicted_tokens, best_tokens, 0), tokens) AS stand_in,
        -- The hit of several sequences is split between the prompts and their later samples.
        capped(CASE WHEN engine_hit IS NULL THEN cached_tokens
            ELSE greatest(engine_hit - later_tokens, least(engine_hit, stand_in)) END, tokens)
            AS reported,
        -- A batch's usage covers all its prompts, so what we knew of the first is no match for it.
        CASE WHEN NOT is_batch THEN capped(scale * predicted_tokens, tokens) END AS predicted,
        CASE WHEN NOT is_batch THEN capped(scale * best_tokens, tokens) END AS best
    FROM (SELECT *, CASE WHEN NOT is_batch THEN rowid END AS hashed_line FROM lines) AS lines
    LEFT JOIN forks ON line = hashed_line WHERE outcome = 'served'
), reach AS (
    -- Hashes put a prefix's end between two steps. A pod that once held it gave the exact place.
    SELECT fork, min(best) AS reach FROM scaled
    WHERE depth > 0 AND best > scale * covered(depth) AND best < scale * covered(depth + 1)
    GROUP BY fork
)
SELECT time, replica, tenant, model, policy, endpoint, reason, token_source, token_fallback,
    pool_size, tokens, read_tokens, output_tokens, ttft_s, duration_s, depth, reported, predicted,
    ttft_s - queued_s AS pod_ttft_s,
    -- Each term is capped at `tokens`, and NULL with it. Here, greatest should skip a NULL.
    coalesce(reported, stand_in) AS hit,
    greatest(hit, predicted) AS expected,
    greatest(expected, best) AS held,
    greatest(held, CASE WHEN NOT skips_cache THEN
        capped(coalesce(reach, scale * covered(depth)), tokens - 1) // $block_size * $block_size END
    ) AS seen,
    later_tokens, least(later_tokens, greatest(0, engine_hit - hit)) AS later_hit,
    -- The engine counts no look-up for a request that skips the cache.
    CASE WHEN NOT skips_cache THEN tokens + later_tokens END AS looked_up
FROM scaled LEFT JOIN reach USING (fork)
"""

_SUMS = """
    count(*) AS requests,
    coalesce(sum(tokens + later_tokens), 0) AS tokens, coalesce(sum(looked_up), 0) AS looked_up,
    sum(reported + later_hit) AS reported,
    sum(looked_up) FILTER (reported IS NOT NULL) AS reported_of,
    sum(predicted + later_hit) AS predicted,
    sum(looked_up) FILTER (predicted IS NOT NULL) AS predicted_of,
    coalesce(sum(hit + later_hit), 0) AS hit, coalesce(sum(expected + later_hit), 0) AS expected,
    coalesce(sum(held + later_hit), 0) AS held, coalesce(sum(seen + later_hit), 0) AS seen,
    quantile_cont(ttft_s, [0.5, 0.9]) AS ttft_s
"""
_LIVE_SUMS = """
SELECT count(*) AS requests, sum(live.gained_tokens) / sum(live.tokens) AS gain,
    sum(live.avoided_s) FILTER (live.baseline_s IS NOT NULL) / nullif(sum(live.baseline_s), 0)
        AS factor,
    sum(live.avoided_s) AS avoided_s
FROM lines WHERE live IS NOT NULL
"""
_COUNTER_SUMS = "sum(queried_tokens) AS engine_queried, sum(hit_tokens) AS engine_hit"
_KEYS = {"model": "model", "tenant": "tenant", "pod": "endpoint", "hour": "floor(time / 3600)"}


def tabulate_requests(store: Store, block_size: int) -> None:
    """Adds the table `requests`. Each row has hit <= expected <= held <= seen <= tokens."""
    store.run(_MACROS)
    store.run(_REQUESTS, block_size=block_size)


def whole_log(store: Store) -> Group:
    totals = store.row(f"SELECT {_SUMS} FROM requests")
    return _group(None, totals | store.row(f"SELECT {_COUNTER_SUMS} FROM counters"))


def live_estimates(store: Store, hit_rate: HitRate) -> Live | None:
    """deploy/grafana/savings.py works the same figures out from the same sums."""
    sums = store.row(_LIVE_SUMS)
    if not sums["requests"]:
        return None
    return Live(
        requests=sums["requests"],
        baseline_hit_rate=None if hit_rate.measured is None else hit_rate.less(sums["gain"]),
        factor=sums["factor"],
        prefill_s_avoided=round(sums["avoided_s"], 6),
    )


def groups_by(store: Store, by: Dimension) -> list[Group]:
    """The breakdown: hours in order, and other groups by size."""
    key = _KEYS[by]
    order = "key DESC" if by == "hour" else "tokens DESC, key"
    query = f"SELECT {key} AS key, {_SUMS} FROM requests GROUP BY key ORDER BY {order}"
    rows = store.rows(f"{query} LIMIT {MAX_GROUPS}")
    counters = _counters_by(store, key) if by in ("pod", "hour") else {}
    return [
        _group(
            hour_name(row["key"]) if by == "hour" else row["key"],
            row | counters.get(row["key"], {}),
        )
        for row in (rows[::-1] if by == "hour" else rows)
    ]


def hour_name(hour: float) -> str:
    return f"{datetime.datetime.fromtimestamp(hour * 3600, datetime.UTC):%Y-%m-%d %H:00}"


def time_series(store: Store, start: float, end: float, requests: int) -> list[Moment]:
    if end <= start:
        return []
    count = max(1, min(_MAX_MOMENTS, requests // _REQUESTS_PER_MOMENT))
    span_s = (end - start) / count
    key = f"least(floor((time - {start!r}::DOUBLE) / {span_s!r}::DOUBLE), {count - 1})"
    query = f"SELECT {key} AS key, {_SUMS}, max(pool_size) AS pods FROM requests GROUP BY key"
    rows = {row["key"]: row for row in store.rows(query)}
    counters = _counters_by(store, key)
    moments = []
    for number in range(count):
        moment = Moment(time=start + number * span_s)
        if row := rows.get(number):
            group = _group(None, row | counters.get(number, {}))
            moment = Moment(
                time=moment.time,
                rps=group.requests / span_s,
                measured=group.hit_rate.measured,
                predicted=group.hit_rate.predicted,
                ceiling=group.hit_rate.ceiling,
                ttft_p50_s=group.ttft_p50_s,
                ttft_p90_s=group.ttft_p90_s,
                pods=row["pods"],
            )
        moments.append(moment)
    return moments


def share(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole or whole < 0 else min(1.0, max(0.0, part / whole))


def _counters_by(store: Store, key: str) -> dict[object, Row]:
    rows = store.rows(f"SELECT {key} AS key, {_COUNTER_SUMS} FROM counters GROUP BY key")
    return {row["key"]: row for row in rows}


def _group(name: str | None, sums: Row) -> Group:
    tokens, queried = sums["tokens"], sums.get("engine_queried")
    looked_up = sums["looked_up"]
    coverage = share(sums["reported_of"], looked_up) or 0.0
    engine = share(sums.get("engine_hit"), queried)
    snapshot_coverage = queried / looked_up if queried and queried > 0 and looked_up else None
    # Counters that saw twice our tokens say as little about them as those that saw half.
    overlap = min(snapshot_coverage, 1 / snapshot_coverage) if snapshot_coverage else 0.0
    from_snapshots = engine is not None and coverage < min(overlap, FULL_COVERAGE)
    measured = engine if from_snapshots else share(sums["reported"], sums["reported_of"])

    hit, expected, held, seen = (sums[name] for name in ("hit", "expected", "held", "seen"))
    if from_snapshots and engine is not None and overlap >= FULL_COVERAGE:
        # Predictions stood in for the missing reports, and the counters say how far off they were.
        hit = round(engine * looked_up)
        expected, held, seen = max(hit, expected), max(hit, held), max(hit, seen)
    ttft_p50_s, ttft_p90_s = sums["ttft_s"] or (None, None)
    return Group(
        name=name,
        requests=sums["requests"],
        prompt_tokens=tokens,
        hit_rate=HitRate(
            measured=measured,
            predicted=share(sums["predicted"], sums["predicted_of"]),
            baseline=None,
            ceiling=share(seen, looked_up),
            available=share(held, looked_up),
            source=None if measured is None else "snapshots" if from_snapshots else "responses",
            coverage=coverage,
            engine=engine,
            snapshot_coverage=snapshot_coverage,
        ),
        misses=Misses(
            new_content=tokens - seen,
            evicted=seen - held,
            load_tradeoff=held - expected,
            wrong_index=expected - hit,
        ),
        factor=None,
        ttft_p50_s=ttft_p50_s,
        ttft_p90_s=ttft_p90_s,
    )
