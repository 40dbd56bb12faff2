"""The workers' metrics and status pages as one service's. No I/O.

Each worker serves a share of the requests, so their counts are added up. Each also watches every
pod, so what they say of a pod is the same thing several times, and the highest is taken.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import TypeAlias

from msgspec.structs import replace
from prometheus_client.core import Metric

from picker.doctor import ModelFacts, Status

_Series: TypeAlias = tuple[str, tuple[tuple[str, str], ...]]  # A sample's name and labels.
_Values: TypeAlias = dict[_Series, float]
_Combine: TypeAlias = Callable[[list[float]], float]

_WATCHED_COUNTERS = (
    "picker_kv_event_",
    "picker_index_",
    "picker_pod_restarts",
    "picker_pod_scrape",
)
_GAUGES: dict[str, _Combine] = {
    "picker_requests_in_flight": sum,
    "picker_buffered_bytes": sum,
    "picker_queue_size": sum,
    "picker_prefill_seconds_avoided": sum,
    "picker_model_prefill_seconds_avoided": sum,
    "picker_model_gpu_seconds_avoided": sum,
    "picker_model_usd_avoided": sum,
    "picker_savings_estimate_usd_per_year": sum,
    "picker_process_resident_memory_bytes": sum,
    "picker_process_virtual_memory_bytes": sum,
    "llm_d_epp_inflight_requests": sum,
    "llm_d_epp_request_running": sum,
    "llm_d_epp_flow_control_queue_size": sum,
    "picker_hit_rate": fmean,
    "picker_savings_factor": fmean,
    "picker_model_hit_rate": fmean,
    "picker_model_savings_factor": fmean,
    "picker_prediction_error_ratio": fmean,
    "picker_pod_trust_ratio": min,
    "picker_kv_events_connected": min,
    "picker_process_start_time_seconds": min,
}


def _combiner(family: Metric) -> _Combine:
    if family.type == "gauge":
        return _GAUGES.get(family.name, max)
    return max if family.name.startswith(_WATCHED_COUNTERS) else sum


class MergedMetrics:
    """The latest figures from each worker's place. No counter falls when a worker dies."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._latest: dict[int, dict[str, _Values]] = {}
        self._endpoints: dict[int, set[str]] = {}  # Those on each live worker's own page.
        self._lives: dict[int, Hashable] = {}
        # What the dead processes of each place had counted, when last asked.
        self._inherited: dict[int, dict[str, _Values]] = {}

    def update(self, place: int, life: Hashable, families: Iterable[Metric]) -> None:
        """`life` changes when a new process has taken the place."""
        if self._lives.setdefault(place, life) != life:
            self.silent(place)
            self._lives[place], self._inherited[place] = life, self._latest[place]
        latest = self._latest[place] = {}
        self._endpoints.pop(place, None)
        for family in families:
            self._families[family.name] = Metric(family.name, family.documentation, family.type)
            values = latest[family.name] = dict(self._inherited.get(place, {}).get(family.name, {}))
            if family.name == "picker_pod_cordoned":  # Only a worker's page has it.
                self._endpoints.setdefault(place, set())
            for sample in family.samples:
                if endpoint := sample.labels.get("endpoint"):
                    self._endpoints.setdefault(place, set()).add(endpoint)
                series = sample.name, tuple(sample.labels.items())
                values[series] = values.get(series, 0) + sample.value

    def silent(self, place: int) -> None:
        """Its counters stand, and its gauges are no longer known."""
        self._endpoints.pop(place, None)
        latest = self._latest.get(place, {}).items()
        kept = {name: values for name, values in latest if self._families[name].type != "gauge"}
        self._latest[place] = kept

    def collect(self) -> Iterator[Metric]:
        # A pod that has left has no series, even if a dead worker once counted for it.
        pods, knows_pods = set().union(*self._endpoints.values()), bool(self._endpoints)
        for name, empty in list(self._families.items()):  # Another scrape can add one meanwhile.
            found: dict[_Series, list[float]] = {}
            for latest in self._latest.values():
                for series, value in latest.get(name, {}).items():
                    found.setdefault(series, []).append(value)
            family, combine = Metric(name, empty.documentation, empty.type), _combiner(empty)
            for (sample_name, pairs), values in found.items():
                labels = dict(pairs)
                if not knows_pods or "endpoint" not in labels or labels["endpoint"] in pods:
                    family.add_sample(sample_name, labels, combine(values))
            yield family


def merged_status(statuses: Sequence[Status]) -> Status:
    """The first worker's view of the pods, with every worker's findings and open requests."""
    first = statuses[0]
    findings = {(f.endpoint, f.check): f for each in statuses for f in each.findings}
    advice = {(f.endpoint, f.check): f for each in statuses for f in each.advice}
    by_endpoint = [{pod.endpoint: pod for pod in each.pods} for each in statuses]
    pods = []
    for pod in first.pods:
        views = [each[pod.endpoint] for each in by_endpoint if pod.endpoint in each]
        set_aside = next(filter(None, (view.set_aside for view in views)), None)
        in_flight = sum(view.in_flight or 0 for view in views)
        pods.append(replace(pod, in_flight=in_flight, set_aside=set_aside))
    dropped = sum(each.picker.dropped_log_lines for each in statuses)
    return replace(
        first,
        ok=False if findings else all(each.ok for each in statuses) or None,
        models=_merged_models([model for each in statuses for model in each.models]),
        findings=list(findings.values()),
        advice=list(advice.values()),
        pods=pods,
        picker=replace(first.picker, dropped_log_lines=dropped),
    )


def _merged_models(views: list[ModelFacts]) -> list[ModelFacts]:
    by_name: dict[str | None, list[ModelFacts]] = {}
    for view in views:
        by_name.setdefault(view.model, []).append(view)
    merged = []
    for alike in by_name.values():
        rates = [each.hit_rate for each in alike if each.hit_rate is not None]
        requests, failed = sum(each.requests for each in alike), sum(each.failed for each in alike)
        hit_rate = fmean(rates) if rates else None
        merged.append(replace(alike[0], requests=requests, failed=failed, hit_rate=hit_rate))
    return merged
