"""What must stay true of counts and labels however long the picker runs."""

import asyncio
import time

from prometheus_client import generate_latest

from picker.core.facts import MetricsScraped, PodAdded, PodMetrics, PodRemoved
from picker.core.scoring.selector import Request
from tests.support.protocol import extproc as proxy
from tests.support.protocol.requests import Log, play, prompt, routing_for
from tests.support.routing import router_with

POD = "10.0.0.1:8000"


async def test_age_alone_never_releases_a_request():
    routing = routing_for(router := router_with(POD), Log())
    chunk = proxy.body(b"data: a\n\n", phase="response_body", end=False)
    answers = [[], [proxy.response(kind="text/event-stream"), chunk]]
    streams = [
        asyncio.create_task(
            play(routing, [proxy.post(), prompt(n), *answers[n % 2]], then_hang=True)
        )
        for n in range(50)
    ]
    while router.pods[POD].own_in_flight < 50:
        await asyncio.sleep(0)

    for minute in range(1, 31):
        now_s = time.monotonic() + 60 * minute
        router.observe(MetricsScraped(POD, PodMetrics(running=0, waiting=0)), now_s)
        assert router.preview(Request(), now_s).chosen.inputs.in_flight == 50

    for stream in streams:
        stream.cancel()
    await asyncio.wait(streams)
    assert router.pods[POD].own_in_flight == 0


async def test_clients_names_make_no_series_and_departed_pods_leave_none():
    routing = routing_for(router := router_with(), None, queue_budget=60.0)
    routing.recorder._metrics.registry.register(routing.queue)

    async def series_after(pods, requests_each):
        for pod in pods:
            router.observe(PodAdded(pod), 0)
            routing.recorder._metrics.pod_added(pod)
            for n in range(requests_each):
                names = dict.fromkeys(
                    ["x-llm-d-inference-fairness-id", "x-llm-d-inference-objective"], f"{pod} {n}"
                )
                body = proxy.body(b'{"model": "%s %d"}' % (pod.encode(), n))
                await play(routing, [proxy.post(extra=names), body, proxy.response(end=True)])
            router.observe(PodRemoved(pod), 0)
            routing.recorder._metrics.pod_removed(pod)
        page = generate_latest(routing.recorder._metrics.registry).decode()
        return {line.rpartition(" ")[0] for line in page.splitlines()}

    at_first = await series_after([POD], 1)

    assert await series_after([f"10.1.0.1:{port}" for port in range(1, 501)], 100) == at_first
