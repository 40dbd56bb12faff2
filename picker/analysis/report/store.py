"""Log files as DuckDB tables, which spill to a temporary folder once they outgrow their memory."""

import glob
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

from picker.analysis.report.period import iso_time
from picker.errors import InputError
from picker.records import DECISION_SUFFIX, FORMAT_VERSION, SNAPSHOT_SUFFIX

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Row: TypeAlias = dict[str, Any]

_MEMORY_LIMIT = "1500MB"
_MAX_THREADS = 4  # Each has read buffers of its own.
_BATCH_BYTES = 256 << 20
_MAX_TOKENS = 1 << 24
_MAX_ENGINE_TOKENS = 1 << 40
_LAST_TIME = 32_503_680_000  # The year 3000.

_DECISION_FIELDS = {
    **dict.fromkeys(("id", "replica", "tenant", "model", "policy", "endpoint"), "VARCHAR"),
    **dict.fromkeys(("reason", "token_source", "token_fallback", "key_id", "route"), "VARCHAR"),
    "error": "VARCHAR",
    **dict.fromkeys(
        ("version", "status", "rank", "pool_size", "prompts", "prompt_tokens"), "INTEGER"
    ),
    **dict.fromkeys(("output_tokens", "cached_tokens", "best_cached_tokens"), "INTEGER"),
    **dict.fromkeys(("time", "ttft_s", "duration_s", "queued_s"), "DOUBLE"),
    **dict.fromkeys(("completed", "skips_cache"), "BOOLEAN"),
    **dict.fromkeys(("engine_prompt_tokens", "engine_cached_tokens"), "BIGINT"),
    "predicted_cached_tokens": "INTEGER",
    "rule": "STRUCT(inputs STRUCT(prompt_tokens INTEGER))",
    "prefix": "JSON",
    "live": "STRUCT(tokens BIGINT, gained_tokens BIGINT, avoided_s DOUBLE, baseline_s DOUBLE)",
}
_POD_FIELDS = """endpoint VARCHAR, hears_events BOOLEAN, prefix_caching BOOLEAN, waiting INTEGER,
    block_size INTEGER, cache_tokens BIGINT, metrics_age_s DOUBLE, process_start_time DOUBLE,
    cache_query_tokens_total BIGINT, cache_hit_tokens_total BIGINT, output_tokens_total BIGINT,
    prefill_requests_total BIGINT, cordoned BOOLEAN, models VARCHAR[], gpu VARCHAR, gpus DOUBLE"""
_SNAPSHOT_FIELDS = {
    "version": "INTEGER",
    "time": "DOUBLE",
    "replica": "VARCHAR",
    **dict.fromkeys(("ttft_slo_s", "tpot_slo_s", "admission_wait_s"), "DOUBLE"),
    "pods": f"STRUCT({_POD_FIELDS})[]",
}

# A line that is not JSON comes back as a row of nulls, so it can be counted.
_LINES = "read_json($files, format='newline_delimited', ignore_errors=true, columns=$fields)"

_DECISIONS = f"""
SELECT version, id, time, replica, tenant, model, policy, reason, token_source,
    CASE WHEN rank > 0 THEN endpoint || '#' || rank ELSE endpoint END AS endpoint,
    token_fallback, key_id, filename, coalesce(prompts > 1, false) AS is_batch,
    -- Prefixes are matched by the place of each hash, so those of another width get ours.
    CASE WHEN prefix IS NULL OR (strlen(prefix) % 10 = 1 AND prefix LIKE '["_______"%')
        THEN prefix::VARCHAR
        ELSE to_json([left(md5(hash), 7) FOR hash IN try_cast(prefix AS VARCHAR[])
            IF hash IS NOT NULL])::VARCHAR END AS prefix,
    CASE WHEN version IS NULL THEN 'is not whole JSON with a `version`'
        WHEN id IS NULL THEN 'has no `id`'
        WHEN policy IS NULL THEN 'has no `policy`'
        WHEN reason IS NULL THEN 'has no `reason`'
        WHEN NOT coalesce(time BETWEEN 0 AND {_LAST_TIME}, false)
            THEN 'has no `time` in Unix seconds' END AS flaw,
    CASE WHEN flaw IS NOT NULL THEN 'skipped'
        WHEN route = 'no_body' THEN 'no_body'
        WHEN reason = 'rejected' THEN 'rejected'
        WHEN status >= 400 OR error IS NOT NULL THEN 'failed'
        -- Some clients hang up on a stream's last event, by when it has given its usage.
        WHEN reason = 'cancelled' OR (NOT completed AND output_tokens IS NULL) THEN 'cancelled'
        ELSE 'served' END AS outcome,
    CASE WHEN pool_size > 0 THEN pool_size END AS pool_size,
    CASE WHEN token_source IS NOT NULL AND rule.inputs.prompt_tokens BETWEEN 1 AND {_MAX_TOKENS}
        THEN rule.inputs.prompt_tokens END AS read_tokens,
    CASE WHEN prompt_tokens BETWEEN 1 AND {_MAX_TOKENS} THEN prompt_tokens ELSE read_tokens END
        AS tokens,
    coalesce(skips_cache, false) AS skips_cache,
    -- What the engine counts beyond `tokens`, for further samples and beams.
    CASE WHEN engine_prompt_tokens BETWEEN tokens AND {_MAX_ENGINE_TOKENS}
        THEN engine_prompt_tokens - tokens ELSE 0 END AS later_tokens,
    CASE WHEN engine_cached_tokens BETWEEN 0 AND {_MAX_ENGINE_TOKENS} THEN engine_cached_tokens END
        AS engine_hit,
    CASE WHEN output_tokens BETWEEN 0 AND {_MAX_TOKENS} THEN output_tokens END AS output_tokens,
    CASE WHEN cached_tokens >= 0 THEN cached_tokens END AS cached_tokens,
    CASE WHEN predicted_cached_tokens >= 0 THEN predicted_cached_tokens END AS predicted_tokens,
    CASE WHEN best_cached_tokens >= 0 THEN best_cached_tokens END AS best_tokens,
    CASE WHEN ttft_s BETWEEN 0 AND 1e7 THEN ttft_s END AS ttft_s,
    CASE WHEN queued_s BETWEEN 0 AND 1e7 THEN queued_s ELSE 0 END AS queued_s,
    CASE WHEN duration_s BETWEEN 0 AND 1e7 THEN duration_s END AS duration_s,
    CASE WHEN flaw IS NULL AND live.tokens BETWEEN 1 AND {_MAX_ENGINE_TOKENS}
        AND live.gained_tokens BETWEEN -{_MAX_TOKENS} AND {_MAX_TOKENS}
        AND abs(live.avoided_s) < 1e7 AND coalesce(live.baseline_s, 0) BETWEEN 0 AND 1e7
        THEN live END AS live
FROM {_LINES}
"""
_SNAPSHOTS = f"""
SELECT *, coalesce(version > 0 AND time BETWEEN 0 AND {_LAST_TIME} AND pods IS NOT NULL, false)
    AS whole
FROM {_LINES}
"""

_DELETE_COPIES = """
DELETE FROM {table} WHERE rowid IN (
    WITH keyed AS (SELECT rowid AS line, {key} AS key FROM {table} WHERE {sound})
    SELECT line FROM keyed
    JOIN (SELECT key, min(line) AS first FROM keyed GROUP BY key HAVING count(*) > 1) USING (key)
    WHERE line > first)
"""


class EmptyLogError(InputError):
    """There is nothing to report on. A log that is still being written may yet have some."""


class Store:
    """Holds the tables `lines` and `snapshot_lines`; other modules add theirs."""

    def __init__(self, connection: "DuckDBPyConnection") -> None:
        self.connection = connection
        # Decisions that were read, and are not in `lines`.
        self.copies = 0
        self.bodiless = 0

    def run(self, query: str, **parameters: object) -> "DuckDBPyConnection":
        return self.connection.execute(query, parameters)

    def rows(self, query: str, **parameters: object) -> list[Row]:
        result = self.run(query, **parameters)
        names = [column[0] for column in result.description]
        return [dict(zip(names, values, strict=True)) for values in result.fetchall()]

    def row(self, query: str, **parameters: object) -> Row:
        return self.rows(query, **parameters)[0]

    def value(self, query: str, **parameters: object) -> Any:
        return self.run(query, **parameters).fetchall()[0][0]


@contextmanager
def open_store(paths: Sequence[Path], on_read: Callable[[float], None]) -> Iterator[Store]:
    """Loads the logs. `on_read` is told what share of the bytes has been read."""
    try:
        import duckdb
    except ImportError:
        raise InputError(
            "reading a log needs DuckDB: install the picker again with its `report` extra, "
            'as in pip install ".[report]"'
        ) from None
    decisions, snapshots = find_files(paths)
    with TemporaryDirectory(prefix="picker-report-") as spill_folder:
        settings: dict[str, Any] = {
            "memory_limit": _MEMORY_LIMIT,
            "threads": min(_MAX_THREADS, os.cpu_count() or 1),
            "temp_directory": spill_folder,
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=settings) as connection:
            store = Store(connection)
            store.run("SET enable_progress_bar = false")
            try:
                _load(store, decisions, snapshots, on_read)
                _keep_traffic_once(store)
                yield store
            except duckdb.InterruptException:
                raise KeyboardInterrupt from None
            except (duckdb.IOException, duckdb.InvalidInputException) as error:
                raise InputError(f"cannot read the log: {str(error).splitlines()[0]}") from None
            except duckdb.OutOfMemoryException:
                raise InputError("the log is too large for the temporary folder's disk") from None


def keep_period(store: Store, since: float | None, until: float | None) -> None:
    """Deletes what came before `since`, and from `until` on."""
    if since is None and until is None:
        return
    span = "SELECT min(time) AS first, max(time) AS last FROM lines WHERE flaw IS NULL"
    first, last = store.row(span).values()
    for table, sound in (("lines", "flaw IS NULL"), ("snapshot_lines", "whole")):
        store.run(
            f"DELETE FROM {table} WHERE {sound} AND (time < $since OR time >= $until)",
            since=-math.inf if since is None else since,
            until=math.inf if until is None else until,
        )
    if first is not None and store.row(span)["first"] is None:
        raise EmptyLogError(
            f"no request falls in that period; the log runs from {iso_time(first)} to "
            f"{iso_time(last)}"
        )


def find_files(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The decision files and the snapshot files under these paths, each once."""
    decisions: set[Path] = set()
    snapshots: set[Path] = set()
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        found = path.rglob(f"*{DECISION_SUFFIX}") if path.is_dir() else [path]
        beside = (path.rglob if path.is_dir() else path.parent.glob)(f"*{SNAPSHOT_SUFFIX}")
        files = {each.resolve() for each in found if each.is_file()}
        if not files:
            raise EmptyLogError(f"{path} holds no decision log (*{DECISION_SUFFIX})")
        decisions |= files
        snapshots |= {each.resolve() for each in beside if each.is_file()}
    return sorted(decisions), sorted(snapshots)


def _load(
    store: Store, decisions: list[Path], snapshots: list[Path], on_read: Callable[[float], None]
) -> None:
    total_bytes = sum(map(_size, decisions + snapshots)) or 1
    read_bytes = 0
    for table, query, fields, files in (
        ("lines", _DECISIONS, _DECISION_FIELDS, decisions),
        ("snapshot_lines", _SNAPSHOTS, _SNAPSHOT_FIELDS, snapshots),
    ):
        store.run(f"CREATE TABLE {table} AS {query} LIMIT 0", files=[os.devnull], fields=fields)
        for batch in _batches(files):
            # DuckDB takes each name for a pattern.
            names = [glob.escape(str(path)) for path in batch]
            store.run(f"INSERT INTO {table} {query}", files=names, fields=fields)
            read_bytes += sum(map(_size, batch))
            on_read(read_bytes / total_bytes)
        version = store.value(f"SELECT max(version) FROM {table}") or 0
        if version > FORMAT_VERSION:
            raise InputError(f"the log has format {version}: upgrade picker to read it")


def _keep_traffic_once(store: Store) -> None:
    """Deletes repeated lines, as of a log copied twice, and health checks and model lists."""
    decisions = _DELETE_COPIES.format(table="lines", key="id", sound="flaw IS NULL")
    store.copies = store.value(decisions)
    store.bodiless = store.value("DELETE FROM lines WHERE outcome = 'no_body'")
    key = "hash(replica, time, pods)"
    store.run(_DELETE_COPIES.format(table="snapshot_lines", key=key, sound="whole"))


def _batches(files: list[Path]) -> Iterator[list[Path]]:
    batch: list[Path] = []
    batch_bytes = 0
    for path in files:
        if size := _size(path):
            batch.append(path)
            batch_bytes += size
        if batch_bytes >= _BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0  # A running picker deleted it to stay under the disk cap.
