"""The plain facts of a log: its span, outcomes, lengths, latencies and where sharing ends."""

from picker.analysis.calculators import DAY_S
from picker.analysis.report.hits import share
from picker.analysis.report.schema import (
    Moment,
    Outcomes,
    Percentiles,
    Sharing,
    SharingStop,
    Traffic,
)
from picker.analysis.report.snapshots import mean_output_tokens
from picker.analysis.report.store import EmptyLogError, Store
from picker.core import tokens_covered

_STOPS = 8
# A change of policy or secret counts once this many requests, or this share, came after it.
_PERIOD_REQUESTS = 1000
_PERIOD_SHARE = 0.1
_EDGE_REQUESTS = 200

_LEVELS = [0.5, 0.9, 0.95, 0.99, 1]
_SPREADS = {
    "kv_tokens": "tokens + coalesce(output_tokens, $usual_output::DOUBLE)",
    "ttft_s": "ttft_s",
    "tpot_s": "CASE WHEN output_tokens > 1 THEN (duration_s - ttft_s) / (output_tokens - 1) END",
    "duration_s": "duration_s",
}

_DECISIONS = "FROM lines WHERE outcome != 'skipped'"
_SPAN = f"SELECT min(time), max(time), count(DISTINCT policy), count(DISTINCT key_id) {_DECISIONS}"
# Counted at one time, since each restart brings a new name.
_MOST_REPLICAS_AT_ONCE = f"""
WITH changes AS (
    SELECT unnest([min(time), max(time)]) AS time, unnest([1, -1]) AS change
    {_DECISIONS} GROUP BY replica)
SELECT max(running)
FROM (SELECT sum(change) OVER (ORDER BY time, change DESC) AS running FROM changes)
"""
# A gateway's subset can make the pool look smaller to one request, hence the most of several.
_POOL_SIZE = f"""SELECT max(pool_size) FROM (
    SELECT pool_size {_DECISIONS} AND pool_size IS NOT NULL ORDER BY time {{order}} LIMIT $edge)"""
_LATEST_PERIOD = """
WITH changes AS (
    SELECT time, policy, key_id,
        hash(policy, key_id) IS DISTINCT FROM lag(hash(policy, key_id)) OVER in_time AS changed,
        row_number() OVER in_time AS place
    FROM lines WHERE outcome != 'skipped' WINDOW in_time AS (ORDER BY time, policy, key_id)
), numbered AS (
    SELECT *, sum(changed::INT) OVER (ORDER BY place ROWS UNBOUNDED PRECEDING) AS period
    FROM changes
)
SELECT policy, min(time) AS since, max(time) AS until FROM numbered
GROUP BY period, policy HAVING count(*) >= $enough ORDER BY period DESC LIMIT 1
"""
_LATEST_POLICY = """
SELECT policy, min(time) AS since, max(time) AS until FROM lines WHERE outcome != 'skipped'
GROUP BY policy, key_id ORDER BY count(*) >= $enough DESC, max(time) DESC, policy LIMIT 1
"""
# A snapshot shows that an hour without requests was quiet, and not just missing from the log.
_HOURS_OF_THE_DAY = f"""
SELECT count(DISTINCT floor((time - $since) % {DAY_S} / 3600))
FROM (SELECT time {_DECISIONS} UNION ALL SELECT time FROM snapshot_lines WHERE whole)
WHERE time BETWEEN $since AND $until
"""


class Overview:
    """A log's size, span, outcomes and policies. Raises `EmptyLogError` if it has no decision."""

    def __init__(self, store: Store) -> None:
        rows = store.rows("SELECT outcome, count(*) AS lines FROM lines GROUP BY outcome")
        counts: dict[str, int] = {row["outcome"]: row["lines"] for row in rows}
        skipped = counts.pop("skipped", 0)
        # The commonest fault of the skipped decision lines; it goes on from "the line".
        self.usual_flaw: str | None = store.value("SELECT mode(flaw) FROM lines")
        if not counts:
            raise EmptyLogError(_why_empty(skipped, self.usual_flaw, store.bodiless))
        self.requests = sum(counts.values())
        self.skipped_lines = skipped + store.value(
            "SELECT count(*) FROM snapshot_lines WHERE NOT whole"
        )
        self.copies = store.copies
        self.outcomes = Outcomes(**{n: counts.get(n, 0) for n in Outcomes.__struct_fields__})
        self.start, self.end, self.policies, self.secrets = store.row(_SPAN).values()
        self.router_replicas: int = store.value(_MOST_REPLICAS_AT_ONCE)
        edge = max(1, min(_EDGE_REQUESTS, self.requests // 20))
        self.pods_at_start = store.value(_POOL_SIZE.format(order="ASC"), edge=edge)
        self.pods_at_end = store.value(_POOL_SIZE.format(order="DESC"), edge=edge)
        # The latest period with one policy and one secret. Where replicas differed all along there
        # is none, and the replay then refuses.
        enough = min(_PERIOD_REQUESTS, _PERIOD_SHARE * self.requests)
        is_mixed = self.policies > 1 or self.secrets > 1
        periods = store.rows(_LATEST_PERIOD, enough=enough) if is_mixed else []
        period = periods[0] if periods else store.row(_LATEST_POLICY, enough=enough)
        self.policy, self.policy_since, self.policy_until = period.values()
        hours = store.value(_HOURS_OF_THE_DAY, since=self.policy_since, until=self.policy_until)
        self.covered_s: float = min(self.policy_until - self.policy_since, 3600.0 * hours)


def _why_empty(skipped: int, flaw: str | None, bodiless: int) -> str:
    causes = ["the log holds no decision"]
    if bodiless:
        causes.append(f"requests with no body, such as health checks: {bodiless:,}")
    if skipped:
        causes.append(f"lines that are not one: {skipped:,}, and the usual one {flaw}")
    return "; ".join(causes)


def read_traffic(store: Store, overview: Overview, series: list[Moment]) -> Traffic:
    totals = store.row(
        """SELECT count(tokens) AS requests, coalesce(sum(tokens), 0) AS prompt,
        coalesce(sum(output_tokens), 0) AS output, avg(output_tokens) AS mean_output,
        count(output_tokens) AS outputs FROM requests WHERE tokens IS NOT NULL"""
    )
    requests, span_s = totals["requests"], overview.end - overview.start
    usual_output = mean_output_tokens(store) or totals["mean_output"]
    output = totals["output"] + round((usual_output or 0) * (requests - totals["outputs"]))
    columns = ", ".join(
        f"{{samples: count({value}), found: quantile_cont({value}, {_LEVELS})}} AS {name}"
        for name, value in _SPREADS.items()
    )
    query = f"SELECT {columns} FROM requests WHERE tokens IS NOT NULL"
    spreads = store.row(query, usual_output=usual_output)
    return Traffic(
        prompt_tokens=totals["prompt"],
        output_tokens=output,
        mean_rps=requests / span_s if span_s > 0 else None,
        peak_rps=max((moment.rps for moment in series), default=None),
        mean_tokens=(totals["prompt"] + output) / requests if requests else None,
        **{name: _percentiles(**spread) for name, spread in spreads.items()},
    )


def read_sharing(store: Store) -> Sharing:
    totals = store.row(
        """SELECT sum(tokens) AS tokens, count(depth) AS hashed,
        coalesce(sum(tokens) FILTER (token_source IS NULL), 0) AS blind,
        coalesce(sum(tokens) FILTER (token_source = 'text'), 0) AS text,
        avg(seen) FILTER (token_source IS NOT NULL) AS shared,
        avg(tokens - seen) FILTER (token_source IS NOT NULL) AS unique
        FROM requests WHERE tokens IS NOT NULL"""
    )
    rows = store.rows(
        f"""SELECT depth, count(*) AS requests, sum(tokens - seen) AS unshared FROM requests
        WHERE depth IS NOT NULL AND tokens IS NOT NULL GROUP BY depth
        ORDER BY unshared DESC, depth LIMIT {_STOPS}"""
    )
    stops = [
        SharingStop(
            from_token=tokens_covered(row["depth"]),
            to_token=tokens_covered(row["depth"] + 1),
            request_share=row["requests"] / totals["hashed"],
            unshared_tokens=row["unshared"],
        )
        for row in rows
    ]
    return Sharing(
        stop=stops[0] if stops else None,
        stops=sorted(stops, key=lambda stop: stop.from_token),
        mean_shared_tokens=totals["shared"],
        mean_unique_tokens=totals["unique"],
        blind_share=share(totals["blind"], totals["tokens"]),
        text_share=share(totals["text"], totals["tokens"]),
    )


def _percentiles(samples: int, found: list[float] | None) -> Percentiles | None:
    if not found:
        return None
    p50, p90, p95, p99, highest = found
    return Percentiles(samples=samples, p50=p50, p90=p90, p95=p95, p99=p99, max=highest)
