"""Findings about a gateway that cannot carry a feature which is on."""

from collections import Counter
from collections.abc import Iterable
from typing import Final

from picker.doctor.facts import PodFacts
from picker.doctor.findings import Finding
from picker.doctor.traffic import RecentRise
from picker.records import DecisionRecord

_UNSUPPORTED: Final = 501
# By the refusal's kind: what the gateway would drop, and how to do without it.
_DROPPED: Final = {
    "cannot_isolate": ("each tenant's cache salt", "Turn --isolate-tenants off"),
    "cannot_rewrite": ("the rewrite of their model", "Delete the InferenceModelRewrite"),
    "cannot_rank": ("the header that names a rank", "Give each rank a port of its own"),
    "cannot_split": ("the header that names a prefill pod", "Set --split=never"),
}
_OTHERWISE: Final = ", or use another gateway: see docs/reference/kubernetes.md."
_IDLE_PREFILL_PODS: Final = Finding(
    None,
    "gateway_limit",
    "The prefill pods get no work, as the gateway would drop the header that names one.",
    f"Remove the pods' prefill role{_OTHERWISE}",
)


class GatewayLimits:
    """What recent records show of the gateway's limits. NGINX tells clients only `500`."""

    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()
        self._recent = {kind: RecentRise() for kind in (*_DROPPED, "unwatched")}

    def count(self, record: DecisionRecord) -> None:
        if record.completed is None:
            self._counts["unwatched"] += 1
        elif record.status == _UNSUPPORTED and record.refusal in _DROPPED:
            self._counts[record.refusal] += 1

    def check(self, pods: Iterable[PodFacts], now_s: float) -> list[Finding]:
        """At most one finding, and a refusal comes first."""
        seen = {
            kind for kind, rise in self._recent.items() if rise.update(self._counts[kind], now_s)
        }
        for kind, (dropped, fix) in _DROPPED.items():
            if kind in seen:
                problem = f"Requests are refused, as the gateway would drop {dropped}."
                return [Finding(None, "gateway_limit", problem, fix + _OTHERWISE)]
        has_idle_pods = "unwatched" in seen and any(pod.role == "prefill" for pod in pods)
        return [_IDLE_PREFILL_PODS] if has_idle_pods else []
