import asyncio

from prometheus_client import generate_latest

from picker.server.admin import render_page
from picker.server.metrics.counters import Metrics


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
