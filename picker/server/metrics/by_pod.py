"""Series for each pod, which a large pool folds so that its page stays small.

Past a limit on pods, each metric names only the few pods that stand out in it. One more series,
`endpoint="other"`, stands for the rest, so that sums and worst values over the pool stay right.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from heapq import nsmallest
from typing import TypeAlias

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

OTHER = "other"

_Values: TypeAlias = Mapping[str, float]
_MoreLabels: TypeAlias = tuple[tuple[str, str], ...]

_NAMED_PODS = 20
_TROUBLE_SHOWN_S = 3600.0
# Gauges in which no pod is worse than another. Only their total is given.
_AMOUNTS = {"picker_requests_in_flight", "picker_index_blocks", "picker_pod_cache_tokens"}
# Gauges that are 0 on a sound pod, and whose sum counts the others.
_MARKS = {f"picker_pod_{name}" for name in ("cordoned", "unreachable", "sick", "full", "findings")}
# Gauges in which low is bad. In the rest, high is.
_LOW_IS_BAD = {"picker_pod_trust_ratio", "picker_kv_events_connected"}
# Counters that stand still on a sound pod. The rest give only their total.
_TROUBLES = {
    *(f"picker_kv_event_{name}" for name in ("gaps", "lost_batches", "replays", "bad_frames")),
    *(f"picker_index_{name}_blocks" for name in ("orphan", "dropped")),
    *("picker_pod_restarts", "picker_pod_scrape_failures"),
}


class ByPod(Metric):
    """A family as plain values, which spares making the samples that a large pool would drop."""

    def __init__(self, name: str, text: str, kind: str, values: Mapping[str, float | None]) -> None:
        super().__init__(name, text, kind)
        self.values = {pod: value for pod, value in values.items() if value is not None}


class _FoldedCounter:
    """Growth that no named series shows goes to `other`, so that rates add up and nothing falls."""

    def __init__(self, names_pods: bool) -> None:
        self._names_pods = names_pods
        self._last: _Values = {}
        self._named: dict[str, float] = {}  # When each last grew.
        self._other = 0.0

    def fold(self, values: _Values, now_s: float) -> _Values:
        last, self._last = self._last, values
        named = self._named = {
            pod: grew_s
            for pod, grew_s in self._named.items()
            if pod in values and now_s - grew_s < _TROUBLE_SHOWN_S
        }
        newcomers = {}
        for pod, value in values.items():
            before = last.get(pod, 0)
            if value == before:
                continue
            growth = value - before if value > before else value  # Else a new pod has the name.
            if pod in named:
                named[pod] = now_s
            else:
                self._other += growth
                newcomers[pod] = growth
        if self._names_pods and newcomers:
            # Those in trouble now displace those that were longest ago.
            ranks = {pod: (-grew_s, -float("inf")) for pod, grew_s in named.items()}
            ranks |= {pod: (-now_s, -growth) for pod, growth in newcomers.items()}
            kept = nsmallest(_NAMED_PODS, ranks, key=ranks.__getitem__)
            self._named = {pod: named.get(pod, now_s) for pod in kept}
        return {**{pod: values[pod] for pod in self._named}, OTHER: self._other}


def _folded_gauge(name: str, values: _Values) -> _Values:
    if name in _AMOUNTS:
        return {OTHER: sum(values.values())}
    sign = 1 if name in _LOW_IS_BAD else -1
    ranked = sorted([(sign * value, pod) for pod, value in values.items()])
    # A pod that is as good as the best does not stand out.
    best = 0 if name in _MARKS else ranked[-1][0]
    named = {pod: values[pod] for rank, pod in ranked[:_NAMED_PODS] if rank < best}
    rest = [sign * rank for rank, _ in ranked[len(named) :]]
    return {**named, OTHER: sum(rest) if name in _MARKS else rest[0]}


class FoldingCollector(Collector):
    """Another collector's families, with those that have an `endpoint` folded in a large pool."""

    def __init__(self, inner: Collector, is_large: Callable[[], bool]) -> None:
        self._inner = inner
        self._is_large = is_large
        self._counters: dict[tuple[str, _MoreLabels], _FoldedCounter] = {}

    def collect(self) -> Iterator[Metric]:
        is_large = self._is_large()
        if not is_large:
            self._counters.clear()
        for family in self._inner.collect():
            if isinstance(family, ByPod):
                yield self._filled(family, {(): family.values}, is_large)
            elif is_large and family.samples and "endpoint" in family.samples[0].labels:
                yield self._filled(family, _grouped(family), is_large)
            else:
                yield family

    def _filled(self, like: Metric, groups: Mapping[_MoreLabels, _Values], folds: bool) -> Metric:
        family = Metric(like.name, like.documentation, like.type)
        name = like.name + "_total" * (like.type == "counter")
        for more, values in groups.items():
            for pod, value in (self._folded(like, more, values) if folds else values).items():
                family.add_sample(name, {"endpoint": pod, **dict(more)}, value)
        return family

    def _folded(self, family: Metric, more: _MoreLabels, values: _Values) -> _Values:
        if family.type != "counter":
            return _folded_gauge(family.name, values) if values else {}
        key = family.name, more
        if key not in self._counters:
            self._counters[key] = _FoldedCounter(family.name in _TROUBLES)
        return self._counters[key].fold(values, time.monotonic())


def _grouped(family: Metric) -> Mapping[_MoreLabels, _Values]:
    groups: defaultdict[_MoreLabels, dict[str, float]] = defaultdict(dict)
    for sample in family.samples:
        labels = dict(sample.labels)
        pod = labels.pop("endpoint")
        groups[tuple(labels.items())][pod] = sample.value
    return groups
