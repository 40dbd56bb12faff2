import asyncio
from random import Random
from types import SimpleNamespace

from prometheus_client import generate_latest

from picker.core import MetricsScraped, PodAdded, PodMetrics, PodRemoved, Router
from picker.engines.status import PodStatus
from picker.server.admin import render_page
from picker.server.metrics.counters import Metrics, StateCollector
from picker.server.settings import Settings
from picker.server.workers.merging import MergedMetrics
from tests.support.picker_process import PickerProcess, free_ports

MAX_PAGE_BYTES = 60_000


async def test_pods_come_and_go_while_the_page_is_written():
    metrics, turns = Metrics(), 0
    page = asyncio.create_task(render_page(metrics.registry.collect()))
    while not page.done():
        metrics.pod_added(f"pod-{turns}")
        metrics.pod_removed(f"pod-{turns - 1}")
        turns += 1
        await asyncio.sleep(0)

    def comments(text):
        return [line for line in text.splitlines() if line.startswith(b"#")]

    assert turns > 10
    assert comments(page.result()) == comments(generate_latest(metrics.registry))
    assert page.result().count(b"picker_requests_total{") == 1


class Pool:
    """The page of a pool whose pods all differ a little."""

    def __init__(self, size):
        self.metrics, self.router = Metrics(Settings().metrics_max_pods), Router(Random(0))
        self.pods = [f"10.0.{number // 250}.{number % 250}:8000" for number in range(size)]
        self.statuses = {pod: PodStatus(events_connected=True) for pod in self.pods}
        self.cordoned = set()
        for number, pod in enumerate(self.pods):
            self.router.observe(PodAdded(pod), 0)
            self.metrics.pod_added(pod)
            self.scrape(pod, waiting=number % 3, kv_usage=number / size / 2)
        fleet = SimpleNamespace(status=lambda: self.statuses, refusing=frozenset)
        membership = SimpleNamespace(cordoned=self.cordoned, age_s=lambda: None)
        reader = SimpleNamespace(sources=dict)
        self.metrics.add(StateCollector(self.router, fleet, membership, reader, None))

    def scrape(self, pod, **fields):
        scraped = PodMetrics(running=9, block_size=16, cache_tokens=1000, **fields)
        self.router.observe(MetricsScraped(pod, scraped), 0)

    def remove(self, pod):
        self.router.observe(PodRemoved(pod), 0)
        self.metrics.pod_removed(pod)
        del self.statuses[pod]

    def page(self):
        return by_endpoint(self.metrics.registry.collect())


def by_endpoint(families):
    found = {}
    for sample in (sample for family in families for sample in family.samples):
        name = sample.name.removeprefix("picker_")
        found.setdefault(name, {})[sample.labels.get("endpoint")] = sample.value
    return found


def test_an_ordinary_pool_names_every_pod():
    pool = Pool(128)
    named = [set(series) for series in pool.page().values() if None not in series]

    assert len(named) > 25
    assert all(pods == set(pool.pods) for pods in named)


def test_a_large_pool_names_its_bad_pods_and_keeps_its_totals():
    pool = Pool(1000)
    slow, deaf, restarted = pool.pods[500:503]
    pool.page()
    pool.scrape(slow, waiting=90, kv_usage=0.99)
    pool.statuses[deaf] = PodStatus(events_connected=False)
    pool.statuses[restarted] = PodStatus(events_connected=True, restarts=1)
    pool.cordoned.update(pool.pods[:50])
    page = pool.page()

    assert page["pod_requests_waiting"][slow] == 90
    assert page["pod_requests_waiting"]["other"] == 2
    assert page["pod_kv_usage_ratio"][slow] == 0.99
    assert page["kv_events_connected"] == {deaf: 0, "other": 1}
    assert page["pods_without_kv_events"] == {None: 1}
    assert page["pod_restarts_total"].keys() == {restarted, "other"}
    assert sum(page["pod_cordoned"].values()) == 50
    assert page["pod_cache_tokens"] == {"other": 1_000_000}
    assert len(generate_latest(pool.metrics.registry)) < MAX_PAGE_BYTES


def test_no_counter_falls_and_rates_add_up_while_pods_fail_and_leave():
    pool, random = Pool(200), Random(0)
    before = pool.page()
    for _ in range(20):
        pool.remove(pool.pods.pop(random.randrange(len(pool.pods))))
        failing = random.sample(pool.pods, random.randrange(30))
        for pod in failing:
            pool.metrics.sent(pod)
            failures = pool.statuses[pod].scrape_failures + 1
            pool.statuses[pod] = PodStatus(scrape_failures=failures)
        page = pool.page()
        for name in ("requests_total", "pod_scrape_failures_total"):
            growth = [
                page[name][pod] - before[name][pod] for pod in page[name].keys() & before[name]
            ]
            assert min(growth) >= 0
            assert sum(growth) == len(failing)
        before = page


def test_workers_of_a_large_pool_merge_their_totals_and_the_pods_that_each_names():
    merged = MergedMetrics()
    for place in range(2):
        pool = Pool(200)
        pool.metrics.sent(pool.pods[place])
        pool.statuses[pool.pods[place]] = PodStatus(events_connected=False)
        merged.update(place, 0, pool.metrics.registry.collect())
    page = by_endpoint(merged.collect())

    assert page["requests_total"] == {"other": 2}
    assert page["kv_events_connected"] == {pool.pods[0]: 0, pool.pods[1]: 0, "other": 1}


def test_the_whole_page_is_small_though_every_pod_is_down(tmp_path):
    (port,) = free_ports(1)
    pods = tmp_path / "pods"
    pods.write_text("".join(f"127.1.{n // 250}.{n % 250 + 1}:{port}\n" for n in range(200)))
    with PickerProcess(tmp_path, "--endpoints-file", pods, listen=False) as picker:
        assert picker.metric("picker_pod_unreachable") == 200
        assert len(picker.admin("/metrics")[1]) < MAX_PAGE_BYTES
