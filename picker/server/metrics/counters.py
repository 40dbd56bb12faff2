"""The picker's Prometheus metrics. Every label is a pool member or one of a fixed set of words."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.core import Pod, Router, address_of
from picker.engines import Fleet
from picker.prompts import PromptReader
from picker.records import DecisionRecord, LogWriter
from picker.server.membership import Membership
from picker.server.metrics.by_pod import ByPod, FoldingCollector

_LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 40, 80, 160, 320)
_OVERHEAD_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5)

_TOKEN_COUNTS = {
    "prompt_tokens": "Prompt tokens, where known.",
    "output_tokens": "Output tokens that responses reported.",
    "cached_tokens": "Cached tokens that responses reported.",
    "predicted_cached_tokens": "Tokens that we expected the chosen pod to hold.",
    "best_cached_tokens": "Tokens that the best-stocked pod held.",
}

_POD_GAUGES: dict[str, tuple[str, Callable[[Pod], float | None]]] = {
    "requests_in_flight": ("Our open requests.", lambda pod: pod.own_in_flight),
    "pod_trust_ratio": ("How far its reported hits bear out the index.", lambda pod: pod.trust),
    "index_blocks": ("Entries in the prefix index.", lambda pod: pod.indexed_blocks),
    "pod_prefill_seconds_per_token": ("As learned.", lambda pod: pod.s_per_token),
    "pod_metrics_age_seconds": (
        "Time since the last good scrape.",
        lambda pod: pod.load.metrics_age_s(time.monotonic()),
    ),
}
_SCRAPED_GAUGES = {
    "pod_requests_running": ("running", "Running requests, as scraped."),
    "pod_requests_waiting": ("waiting", "Waiting requests, as scraped."),
    "pod_kv_usage_ratio": ("kv_usage", "KV cache held by live requests, as scraped."),
    "pod_cache_tokens": ("cache_tokens", "Size of the KV cache, as scraped."),
    "pod_block_size_tokens": ("block_size", "Block size, as scraped."),
}
_INDEX_COUNTERS = {
    "index_orphan_blocks": ("orphan_blocks", "Announced blocks whose parent is unknown."),
    "index_dropped_blocks": ("dropped_blocks", "Blocks dropped to keep the memory bound."),
}
_FLEET_COUNTERS = {
    "kv_event_batches": ("event_batches", "Event batches applied."),
    "kv_event_gaps": ("gaps", "Times that batches were missed."),
    "kv_event_lost_batches": ("lost_batches", "Batches that no replay recovered."),
    "kv_event_replays": ("replays", "Replays that brought a missing batch."),
    "kv_event_bad_frames": ("bad_frames", "Messages that could not be decoded."),
    "pod_restarts": ("restarts", "Restarts noticed."),
    "pod_scrape_failures": ("scrape_failures", "Failed metrics scrapes."),
}


class Metrics:
    """The registry, and what requests count. A pool of over `max_pods` has its series folded."""

    def __init__(self, max_pods: float = math.inf) -> None:
        self._max_pods = max_pods
        self._members: set[str] = set()
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="picker", registry=self.registry)
        self._requests = self._tally("requests", "Requests sent to a pod.", "endpoint")
        self._spills = self._tally("spills", "Requests turned away from a pod.", "endpoint")
        self._spilled = self._tally("spill_lost_tokens", "Hits that spills gave up.", "endpoint")
        self._tokens = {
            field: self._tally(field, text, "endpoint") for field, text in _TOKEN_COUNTS.items()
        }
        self._decisions = self._tally("decisions", "Ended requests, by reason.", "reason")
        self._responses = self._tally("responses", "Ended requests, by status class.", "code")
        self._sources = self._tally("token_source", "Prompts, by how they were read.", "source")
        self._fallbacks = self._tally("token_fallbacks", "Steps down, by cause.", "cause")
        self._predictions = self._tally(
            "predictions", "Predicted against reported cached tokens.", "outcome"
        )
        self.faults = self._counter("faults", "Errors of ours, in a request or in the background.")
        self.retries = self._counter("retries", "Requests that another pod than ours served.")
        self.envoy_restarts = self._counter("envoy_restarts", "Times that our Envoy exited.")
        self._ttft = self._histogram("ttft", "Arrival to first token.", _LATENCY_BUCKETS_S)
        self._duration = self._histogram("request_duration", "Arrival to end.", _LATENCY_BUCKETS_S)
        self.pick = self._histogram("pick", "Whole body to pick.", _OVERHEAD_BUCKETS_S)
        self.loop_lag = self._histogram("event_loop_lag", "Timer lateness.", _OVERHEAD_BUCKETS_S)
        self._by_endpoint = [self._requests, self._spills, self._spilled, *self._tokens.values()]

    def add(self, *collectors: Collector) -> None:
        for collector in collectors:
            self.registry.register(FoldingCollector(collector, self._is_large))

    def pod_added(self, pod: str) -> None:
        self._members.add(pod)
        for counter in self._by_endpoint:
            counter.setdefault(pod, 0)

    def pod_removed(self, pod: str) -> None:
        self._members.discard(pod)
        for counter in self._by_endpoint:
            counter.pop(pod, None)

    def sent(self, pod: str) -> None:
        self._requests[pod] += 1

    def ended(self, record: DecisionRecord, reported: int | None, prefiller: str | None) -> None:
        self._decisions[record.reason] += 1
        status = record.status or 0
        code = f"{status // 100}xx" if 100 <= status < 600 else "none"
        self._responses["stream_error" if record.error else code] += 1
        if record.token_source:
            self._sources[record.token_source] += 1
        if record.token_fallback:
            self._fallbacks[record.token_fallback] += 1
        if record.ttft_s is not None:
            self._ttft.observe(record.ttft_s)
        if record.duration_s is not None and record.endpoint:
            self._duration.observe(record.duration_s)
        if record.spill and record.spill.endpoint in self._members:
            self._spills[record.spill.endpoint] += 1
            self._spilled[record.spill.endpoint] += record.spill.lost_tokens
        served_by = record.pod
        if record.engine_prompt_tokens:
            record = _as_the_engine_counts(record)
        for field, counter in self._tokens.items():
            pod = prefiller if prefiller and field != "output_tokens" else served_by
            if pod in self._members and (tokens := getattr(record, field)):
                counter[pod] += tokens
        predicted = record.predicted_cached_tokens
        if predicted is not None and reported is not None:
            outcome = (
                "exact" if predicted == reported else "high" if predicted > reported else "low"
            )
            self._predictions[outcome] += 1

    def _is_large(self) -> bool:
        return len(self._members) > self._max_pods

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(f"picker_{name}", text, registry=self.registry)

    def _tally(self, name: str, text: str, label: str) -> dict[str, int]:
        tally = _Tally(f"picker_{name}", text, label)
        self.add(tally)
        return tally.counts

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"picker_{name}_seconds", text, buckets=buckets, registry=self.registry)


def _as_the_engine_counts(record: DecisionRecord) -> DecisionRecord:
    """The later sequences' hits count as predicted too, so that the counters stay comparable."""
    tokens, hit = record.tokens_and_hit
    predicted, best = record.predicted_cached_tokens or 0, record.best_cached_tokens or 0
    later_hits = max(0, (hit or 0) - predicted)
    return replace(
        record,
        prompt_tokens=tokens,
        cached_tokens=hit,
        predicted_cached_tokens=predicted + later_hits,
        best_cached_tokens=best + later_hits,
    )


class StateCollector(Collector):
    """Reads the service's state at each scrape, so a pod that has left has no series."""

    def __init__(
        self,
        router: Router,
        fleet: Fleet,
        membership: Membership,
        reader: PromptReader,
        log: LogWriter | None,
    ) -> None:
        self._membership = membership
        self._router = router
        self._fleet = fleet
        self._reader = reader
        self._log = log

    def collect(self) -> Iterator[Metric]:
        pods, statuses = self._router.pods.items(), self._fleet.status().items()
        yield GaugeMetricFamily("picker_pods", "Pods in the pool.", len(pods))
        cordoned = self._membership.cordoned
        yield _gauge(
            "pod_cordoned", "1 while cordoned.", {p: address_of(p) in cordoned for p, _ in pods}
        )
        refusing = self._fleet.refusing()
        text = "1 while left out for refusing connections."
        yield _gauge("pod_unreachable", text, {pod: pod in refusing for pod, _ in pods})
        if (age_s := self._membership.age_s()) is not None:
            text = "Time since the API server confirmed the pool."
            yield GaugeMetricFamily("picker_discovery_age_seconds", text, age_s)
        for name, (text, read) in _POD_GAUGES.items():
            yield _gauge(name, text, {pod: read(state) for pod, state in pods})
        for name, (field, text) in _SCRAPED_GAUGES.items():
            yield _gauge(name, text, {p: getattr(s.metrics, field, None) for p, s in pods})
        for name, (field, text) in _INDEX_COUNTERS.items():
            yield _counter(name, text, {pod: getattr(state.cache, field) for pod, state in pods})
        for name, (field, text) in _FLEET_COUNTERS.items():
            yield _counter(name, text, {pod: getattr(state, field) for pod, state in statuses})
        connected: dict[str, float | None] = {pod: s.events_connected for pod, s in statuses}
        yield _gauge("kv_events_connected", "1 while the event stream is up.", connected)
        down = sum(not status.events_connected for _, status in statuses)
        yield GaugeMetricFamily("picker_pods_without_kv_events", "Their stream is down.", down)
        sources = list(self._reader.sources().values())
        models = GaugeMetricFamily("picker_models", "Models, by token source.", labels=["source"])
        for source in ("local", "pod", "text"):
            models.add_metric([source], sources.count(source))
        yield models
        if log := self._log:
            yield CounterMetricFamily("picker_log_lines", "Lines written.", log.written_lines)
            yield CounterMetricFamily("picker_log_dropped_lines", "Lines lost.", log.dropped_lines)


def _gauge(name: str, text: str, values: dict[str, float | None]) -> Metric:
    return ByPod(f"picker_{name}", text, "gauge", values)


def _counter(name: str, text: str, values: dict[str, float | None]) -> Metric:
    return ByPod(f"picker_{name}", text, "counter", values)


class _Tally(Collector):
    """A counter with one label, for the event loop alone.

    A request raises ten of these. The library's counter takes two locks for each.
    """

    def __init__(self, name: str, text: str, label: str) -> None:
        self._name, self._text, self._label = name, text, label
        self.counts: defaultdict[str, int] = defaultdict(int)

    def collect(self) -> Iterator[Metric]:
        if self._label == "endpoint":
            yield ByPod(self._name, self._text, "counter", self.counts)
            return
        family = CounterMetricFamily(self._name, self._text, labels=[self._label])
        for value, count in self.counts.items():
            family.add_metric([value], count)
        yield family
