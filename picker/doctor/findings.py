"""A finding, and the fixed words that name its kind."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Final, Literal, TypeAlias, get_args

from msgspec import Struct

# A problem costs requests, cache hits or the means to notice that they are lost.
ProblemCheck: TypeAlias = Literal[
    "unreachable",
    "unsupported_split",
    "no_models",
    "failed_request",
    "set_aside",
    "stale_metrics",
    "missing_metrics",
    "prefix_caching_off",
    "no_events",
    "silent_events",
    "unmatched_events",
    "lost_events",
    "wrong_events",
    "tokens_differ",
    "no_tokens",
    "no_cached_tokens",
    "no_hit",
    "low_trust",
    "empty_pool",
    "stale_pool",
    "unresolved_name",
    "behind_on_events",
    "token_fallback",
    "gateway_limit",
    "bad_config",
    "dropped_log_lines",
]
# Routing works without these, at some cost in speed or in what the reports can say.
AdviceCheck: TypeAlias = Literal[
    "few_metrics",
    "no_replay",
    "pods_tokenise",
    "unchecked_tokens",
    "no_stream_usage",
    "partial_hit",
    "routed_by_load",
]
Check: TypeAlias = ProblemCheck | AdviceCheck
Severity: TypeAlias = Literal["problem", "advice"]

SEVERITIES: Final[dict[Check, Severity]] = {
    **dict.fromkeys(get_args(ProblemCheck), "problem"),
    **dict.fromkeys(get_args(AdviceCheck), "advice"),
}
_NAMED_PODS: Final = 5


class Finding(Struct, frozen=True):
    """One thing that is wrong, and how to fix it."""

    endpoint: str | None  # None for the pool or the picker as a whole.
    check: Check
    problem: str
    fix: str

    @property
    def severity(self) -> Severity:
        return SEVERITIES[self.check]


def of_severity(findings: Iterable[Finding], severity: Severity) -> list[Finding]:
    return [finding for finding in findings if finding.severity == severity]


def grouped(findings: Iterable[Finding]) -> list[tuple[str, Finding]]:
    """Each finding once, with the pods that have it: a pool's pods mostly share their flags."""
    groups: defaultdict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.problem, finding.fix].append(finding)
    return [(_names(group), group[0]) for group in groups.values()]


def _names(group: list[Finding]) -> str:
    pods = [finding.endpoint for finding in group if finding.endpoint]
    rest = f" and {len(pods) - _NAMED_PODS} more" if len(pods) > _NAMED_PODS else ""
    return ", ".join(pods[:_NAMED_PODS]) + rest if pods else "the picker"
