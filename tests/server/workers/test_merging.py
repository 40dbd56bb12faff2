"""The workers' metrics as one page."""

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from picker.server.workers.merging import MergedMetrics


def page(pods, *, requests, in_flight=0, batches=0):
    families = []
    for kind, name, value in (
        (GaugeMetricFamily, "picker_pod_cordoned", 0),
        (GaugeMetricFamily, "picker_requests_in_flight", in_flight),
        (CounterMetricFamily, "picker_requests", requests),
        (CounterMetricFamily, "picker_kv_event_batches", batches),
    ):
        families.append(family := kind(name, "", labels=["endpoint"]))
        for pod in pods:
            family.add_metric([pod], value)
    return families


def values(merged, name):
    samples = [sample for family in merged.collect() for sample in family.samples]
    return {each.labels["endpoint"]: each.value for each in samples if each.name == name}


def test_shares_of_the_traffic_are_added_and_views_of_a_pod_are_not():
    merged = MergedMetrics()
    merged.update(0, 0, page("a", requests=3, in_flight=1, batches=10))
    merged.update(1, 0, page("a", requests=4, in_flight=2, batches=11))

    assert values(merged, "picker_requests_total") == {"a": 7}
    assert values(merged, "picker_requests_in_flight") == {"a": 3}
    assert values(merged, "picker_kv_event_batches_total") == {"a": 11}


def test_a_dead_worker_keeps_its_counts_but_not_its_gauges_or_departed_pods():
    merged = MergedMetrics()
    merged.update(0, 0, page("ab", requests=3, in_flight=1))
    merged.silent(0)
    assert values(merged, "picker_requests_total") == {"a": 3, "b": 3}
    assert values(merged, "picker_requests_in_flight") == {}

    for life in (1, 1, 2):
        merged.update(0, life, page("a", requests=1, in_flight=5))

    assert values(merged, "picker_requests_total") == {"a": 5}
    assert values(merged, "picker_requests_in_flight") == {"a": 5}
