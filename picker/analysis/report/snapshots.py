"""What the fleet snapshots say: each pod's shape, and how far its counters rose."""

from statistics import median_low
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from picker.analysis.report.schema import Fleet, Pod
from picker.analysis.report.store import Store
from picker.core import Targets
from picker.records import FORMAT_VERSION, FleetSnapshot, PodSnapshot

_Value = TypeVar("_Value")

_MAX_PODS = 2000
# Snapshots this near the first or the last one count with it. A large pool's come minutes apart, so
# one replica may then speak for all, which does no harm: they all list the same pods.
_EDGE_S = 20

# Replicas scrape the same pods, so their readings are merged by when each was taken. A fall
# between two replicas' readings can then be mere lag: it is kept, and cancels in any sum.
_COUNTERS = """
CREATE OR REPLACE TABLE counters AS
WITH readings AS (
    SELECT *, time - coalesce(metrics_age_s, 0) AS read_at,
        cache_query_tokens_total AS queried, cache_hit_tokens_total AS hit
    FROM (SELECT time, replica, unnest(pods, recursive := true) FROM snapshot_lines WHERE whole)
    WHERE endpoint IS NOT NULL
), steps AS (
    SELECT *, lag(queried IGNORE NULLS) OVER pod AS old_queried,
        lag(hit IGNORE NULLS) OVER pod AS old_hit,
        lag(output_tokens_total IGNORE NULLS) OVER pod AS old_output,
        lag(prefill_requests_total IGNORE NULLS) OVER pod AS old_requests,
        coalesce(abs(process_start_time - lag(process_start_time IGNORE NULLS) OVER pod) > 2, false)
            OR coalesce(queried < old_queried
                AND (replica = lag(replica) OVER pod OR queried < old_queried / 2), false) AS reset
    FROM readings WINDOW pod AS (PARTITION BY endpoint ORDER BY read_at, queried)
)
SELECT time, replica, endpoint, hears_events, prefix_caching, waiting, block_size, cache_tokens,
    gpu, gpus, reset,
    CASE WHEN hit IS NOT NULL THEN queried - if(reset, 0, old_queried) END AS queried_tokens,
    CASE WHEN queried IS NOT NULL THEN hit - if(reset, 0, old_hit) END AS hit_tokens,
    output_tokens_total - if(reset, 0, old_output) AS output_tokens,
    prefill_requests_total - if(reset, 0, old_requests) AS requests
FROM steps
"""

# An idle pod sends no events either, so only readings taken after it worked count.
_PODS = f"""
SELECT endpoint,
    arg_max(cache_tokens, time) FILTER (cache_tokens > 0) AS cache_tokens,
    arg_max(block_size, time) FILTER (block_size > 0) AS block_size,
    avg(hears_events::INT) FILTER (hears_events OR queried_tokens > 0) >= 0.5 AS hears_events,
    arg_max(prefix_caching, time) AS prefix_caching,
    count(*) FILTER (reset) AS counter_resets,
    arg_max(gpu, time) FILTER (gpu != '') AS gpu,
    arg_max(gpus, time) FILTER (gpus BETWEEN 1e-6 AND 1e6) AS gpus
FROM counters GROUP BY endpoint ORDER BY max(time) DESC, endpoint LIMIT {_MAX_PODS}
"""

# Pods that one replica knew and another never did, while both ran.
_SEPARATE_POOLS = """
WITH pools AS (
    SELECT replica, list(DISTINCT endpoint) AS pods, min(time) AS first, max(time) AS last
    FROM counters GROUP BY replica
)
SELECT count(*) > 0 AS separate FROM pools a JOIN pools b
    ON a.replica < b.replica AND a.first < b.last AND b.first < a.last
WHERE NOT list_has_any(a.pods, b.pods)
"""
_CORDONED = """
SELECT coalesce(arg_min(cordoned, time), 0) AS cordoned_at_start,
    coalesce(arg_max(cordoned, time), 0) AS cordoned_at_end, max(time) AS last_snapshot
FROM (SELECT time, len([pod FOR pod IN pods IF pod.cordoned]) AS cordoned
    FROM snapshot_lines WHERE whole AND len(pods) > 0)
"""
# The pods in the first snapshots of the replicas that ran at the start, and likewise at the end.
_RUNNING = f"""
WITH edges AS (
    SELECT endpoint, min(time) OVER () AS first, max(time) OVER () AS last,
        time = min(time) OVER (PARTITION BY replica) AND time <= first + {_EDGE_S} AS at_start,
        time = max(time) OVER (PARTITION BY replica) AND time >= last - {_EDGE_S} AS at_end
    FROM counters
)
SELECT nullif(count(DISTINCT endpoint) FILTER (at_start), 0) AS running_at_start,
    nullif(count(DISTINCT endpoint) FILTER (at_end), 0) AS running_at_end
FROM edges WHERE last > first
"""
# Those in force at a time. A log's first snapshot can come after its first requests.
_LEVERS = """
SELECT CASE WHEN ttft_slo_s BETWEEN 1e-6 AND 1e6 THEN ttft_slo_s END AS ttft_s,
    CASE WHEN tpot_slo_s BETWEEN 1e-6 AND 1e6 THEN tpot_slo_s END AS tpot_s,
    CASE WHEN admission_wait_s BETWEEN 1e-6 AND 1e6 THEN admission_wait_s END AS wait_s
FROM snapshot_lines WHERE whole ORDER BY time > $time, abs(time - $time), replica LIMIT 1
"""


class Levers(NamedTuple):
    """The settings with which `picker serve` paces prefills, and admits by working set."""

    targets: Targets | None = None
    admission_wait_s: float | None = None


def read_levers(store: Store, time: float) -> Levers:
    rows = store.rows(_LEVERS, time=time)
    if not rows:
        return Levers()
    ttft_s, tpot_s, wait_s = rows[0].values()
    return Levers(Targets(ttft_s, tpot_s) if ttft_s and tpot_s else None, wait_s)


def read_fleet(store: Store, pods_at_start: int | None, pods_at_end: int | None) -> Fleet:
    """The pool, whose sizes as requests saw them are given. Also adds the table `counters`."""
    store.run(_COUNTERS)
    pods = sorted((Pod(**row) for row in store.rows(_PODS)), key=lambda pod: pod.endpoint)
    return Fleet(
        pods_at_start=pods_at_start,
        pods_at_end=pods_at_end,
        cache_tokens=known_median([pod.cache_tokens for pod in pods]),
        pods=pods,
        gpu=_agreed([pod.gpu for pod in pods]),
        gpus_per_replica=_agreed([pod.gpus for pod in pods]),
        **store.row(_CORDONED),
        **store.row(_RUNNING),
    )


def _agreed(values: list[_Value | None]) -> _Value | None:
    known = {value for value in values if value is not None}
    return known.pop() if len(known) == 1 else None


def known_median(values: list[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return median_low(known) if known else None


def has_separate_pools(store: Store) -> bool:
    return bool(store.value(_SEPARATE_POOLS))


def mean_output_tokens(store: Store) -> float | None:
    query = "SELECT sum(output_tokens) AS tokens, sum(requests) AS requests FROM counters"
    totals = store.row(query)
    if (totals["tokens"] or 0) > 0 and (totals["requests"] or 0) > 0:
        return float(totals["tokens"] / totals["requests"])
    return None


def typical_snapshots(store: Store, pods: list[Pod]) -> list[FleetSnapshot]:
    """All snapshots boiled down to two, which a replay takes its pods' shape from.

    Both show one median pod: before and after it served one request of the mean output length.
    """
    output_tokens = mean_output_tokens(store)
    idle = PodSnapshot(endpoint="", in_flight=0, indexed_blocks=0, hears_events=True, s_per_token=0)
    snapshots = []
    for requests in (0, 1):
        pod = replace(
            idle,
            block_size=known_median([pod.block_size for pod in pods]),
            cache_tokens=known_median([pod.cache_tokens for pod in pods]),
            output_tokens_total=round(requests * output_tokens) if output_tokens else None,
            prefill_requests_total=requests,
        )
        snapshots.append(
            FleetSnapshot(version=FORMAT_VERSION, time=requests, replica="", pods=[pod])
        )
    return snapshots
