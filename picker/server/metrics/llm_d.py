"""The few metrics that autoscalers read, under llm-d's names."""

from collections.abc import Callable, Iterator
from statistics import fmean

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.core import Router

# llm-d calls a pod saturated at either of these.
_SATURATED_QUEUE = 5
_SATURATED_KV_USAGE = 0.8
_FLOW = {"fairness_id": "default-flow", "priority": "0"}


class LlmdCollector(Collector):
    def __init__(
        self, router: Router, pool_name: str, namespace: str, queued: Callable[[], int]
    ) -> None:
        self._queued = queued
        self._router = router
        self._pool_name = pool_name
        self._namespace = namespace

    def collect(self) -> Iterator[Metric]:
        pods = self._router.pods
        scraped = [pod.metrics for pod in pods.values() if pod.metrics]
        queues = [each.waiting for each in scraped if each.waiting is not None]
        usages = [each.kv_usage for each in scraped if each.kv_usage is not None]
        saturations = [
            max((each.waiting or 0) / _SATURATED_QUEUE, (each.kv_usage or 0) / _SATURATED_KV_USAGE)
            for each in scraped
        ]
        by_name, by_pool = {"name": self._pool_name}, {"inference_pool": self._pool_name}
        producer = {"namespace": self._namespace, "producer_name": "inflight-load-producer"}
        in_flight = {name: pod.own_in_flight for name, pod in pods.items()}
        yield _gauge(
            "inflight_requests",
            [({"endpoint_name": pod, **producer, **_FLOW}, n) for pod, n in in_flight.items()],
        )
        yield _gauge("ready_endpoints", [(by_name, len(pods))])
        yield _gauge("average_queue_size", [(by_name, fmean(queues))] if queues else [])
        yield _gauge("average_kv_cache_utilization", [(by_name, fmean(usages))] if usages else [])
        # An empty pool counts as saturated, which is what lets an autoscaler leave zero.
        saturation = fmean(saturations) if saturations else None if pods else 1.0
        staged = by_pool | {"stage": "effective"}
        yield _gauge(
            "flow_control_pool_saturation", [] if saturation is None else [(staged, saturation)]
        )
        # Autoscalers select these two by model, so they are given under the pool's first.
        model = next((pod.models[0] for pod in pods.values() if pod.models), "")
        by_model = {"model_name": model, "target_model_name": model, **_FLOW}
        yield _gauge("request_running", [(by_model, sum(in_flight.values()))])
        yield _gauge("flow_control_queue_size", [(by_pool | by_model, self._queued())])


def _gauge(name: str, series: list[tuple[dict[str, str], float]]) -> Metric:
    family = GaugeMetricFamily(f"llm_d_epp_{name}", "As llm-d's picker names it.")
    for labels, value in series:
        family.add_sample(family.name, labels, value)
    return family
