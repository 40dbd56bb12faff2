"""A pod's facts as the short cells of a table, for the terminal and the status page."""

from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from picker.doctor.facts import PodFacts
from picker.doctor.findings import Check, Finding
from picker.engines import ENGINES

UNKNOWN: Final = "-"


class Column(NamedTuple):
    """One column of the table of pods."""

    title: str
    show: Callable[[PodFacts], object]
    checks: tuple[Check, ...] = ()  # The findings that mark its cell.


class Cell(NamedTuple):
    """One pod's text in one column."""

    text: str
    is_bad: bool


def _answers(pod: PodFacts) -> str:
    if pod.set_aside:
        return "ejected"
    if not pod.answers:
        return "no"
    return "partly" if pod.models_fault or pod.request_fault or not pod.models else "yes"


def _metrics(pod: PodFacts) -> str | None:
    if pod.metrics_age_s is None:
        return "none" if pod.metrics_fault else None
    expected = len(ENGINES[pod.engine].metric_names)
    return "stale" if pod.metrics_fault else f"{expected - len(pod.missing_metrics)}/{expected}"


def _usage(pod: PodFacts) -> str | None:
    if not pod.reports_cached_tokens:
        return None if pod.reports_cached_tokens is None else "no"
    streams = {"always": "always", "if_asked": "if asked", "never": "unstreamed"}
    return streams.get(pod.stream_usage or "", "yes")


def _hit(pod: PodFacts) -> str | None:
    if pod.hit is None:
        return None
    tokens = (pod.hit.cached_tokens, pod.hit.predicted_tokens)
    return "/".join(UNKNOWN if count is None else str(count) for count in tokens)


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


_ANSWERS: Final = Column(
    "Answers", _answers, ("unreachable", "no_models", "failed_request", "set_aside")
)
_SHARED: Final = (
    _ANSWERS,
    Column(
        "Events",
        lambda pod: pod.events,
        ("no_events", "silent_events", "unmatched_events", "lost_events", "wrong_events"),
    ),
    Column(
        "Block",
        lambda pod: "off" if pod.prefix_caching is False else pod.block_size,
        ("prefix_caching_off",),
    ),
    Column(
        "Tokens",
        lambda pod: pod.tokens and pod.tokens.state.replace("_", " "),
        ("tokens_differ", "no_tokens"),
    ),
    Column("Metrics", _metrics, ("stale_metrics", "missing_metrics")),
    Column("Reports", _usage, ("no_cached_tokens",)),
)
DOCTOR_COLUMNS: Final = (*_SHARED, Column("Hit", _hit, ("no_hit",)))
STATUS_COLUMNS: Final = (
    *_SHARED,
    Column("In flight", lambda pod: pod.in_flight),
    Column("Running", lambda pod: pod.running),
    Column("Waiting", lambda pod: pod.waiting),
    Column("KV used", lambda pod: _percent(pod.kv_usage)),
    Column("Hit rate", lambda pod: _percent(pod.hit_rate)),
    Column("Trust", lambda pod: _percent(pod.trust), ("low_trust",)),
)


def rows(
    pods: Iterable[PodFacts], problems: Iterable[Finding], columns: Iterable[Column]
) -> list[tuple[PodFacts, list[Cell]]]:
    """Each pod's cells. Pods with a problem come first."""
    failed = {(problem.endpoint, problem.check) for problem in problems}
    troubled = {endpoint for endpoint, _ in failed}

    def cell(pod: PodFacts, column: Column) -> Cell:
        value = column.show(pod) if pod.answers or column is _ANSWERS else None
        is_bad = any((pod.endpoint, check) in failed for check in column.checks)
        return Cell(UNKNOWN if value is None else str(value), is_bad)

    ordered = sorted(pods, key=lambda pod: pod.endpoint not in troubled)
    return [(pod, [cell(pod, column) for column in columns]) for pod in ordered]
