"""What can happen to the pool, the proxy and the picker while a request is held."""

import asyncio
import json
import time

import pytest
from msgspec.structs import replace

from picker.core.admission.pacing import Pacer
from picker.core.facts import MetricsScraped, PodAdded, PodMetrics, PodRemoved
from picker.extproc.events import RequestRead
from picker.server.requests.request import RoutedRequest
from tests.support.protocol.requests import Log, routing_for
from tests.support.routing import router_with, tokens

PODS = ("10.0.0.1:8000", "10.0.0.2:8000", "10.0.0.3:8000")
HEADERS = {":method": "POST", ":path": "/v1/completions"}
BODY = json.dumps([7] * 3000).encode()


def full_pool(**settings):
    router = router_with(PODS[0])
    router.observe(MetricsScraped(PODS[0], PodMetrics(block_size=16, cache_tokens=10_000)), 0)
    routing = routing_for(router, Log(), **settings)
    router.adopt(PODS[0], router.prompt(tokens(8500)), True, time.monotonic())
    return routing


@pytest.fixture
def paced(monkeypatch):
    """A pool whose streams can bear no prefill, until `bear` is called."""

    def set_room(room_s):
        monkeypatch.setattr(Pacer, "_room_s", lambda *_: room_s)

    set_room(0.0)
    return routing_for(router_with(*PODS), Log(), ttft_slo=600, tpot_slo=0.01), lambda: set_room(60)


async def start(routing, handler=None):
    handler = handler or RoutedRequest(**vars(routing))
    picking = asyncio.create_task(handler.pick(RequestRead(HEADERS, BODY, None, False, "own")))
    await asyncio.sleep(0)
    return handler, picking


def loads(routing):
    return [pod.load.row().in_flight for pod in routing.router.pods.values()]


async def test_a_client_that_leaves_while_it_is_paced_leaves_nothing(paced):
    routing, _ = paced
    handler, picking = await start(routing)
    assert loads(routing) == [1, 0, 0]

    picking.cancel()
    await asyncio.wait([picking])
    handler.close(completed=False)

    assert (loads(routing), routing.queue.size) == ([0, 0, 0], 0)


async def test_a_runner_up_that_leaves_during_the_hold_is_replaced(paced):
    routing, bear = paced
    _, picking = await start(routing)
    routing.router.observe(PodRemoved(PODS[1]), 0)
    bear()

    route = await picking

    assert (route.endpoint, route.runners_up) == (PODS[0], (PODS[2],))


async def test_a_request_counts_on_its_pod_though_that_left_and_came_back_during_the_hold(paced):
    routing, bear = paced
    _, picking = await start(routing)
    routing.router.observe(PodRemoved(PODS[0]), 0)
    routing.router.observe(PodAdded(PODS[0]), 0)
    bear()

    route = await picking

    assert (routing.router.pods[route.endpoint].in_flight, sum(loads(routing))) == (1, 1)


async def test_a_request_is_not_held_once_envoy_has_been_left_to_go_on_without_us(monkeypatch):
    routing = full_pool(admission_wait=300)
    handler = RoutedRequest(**vars(routing))
    with monkeypatch.context() as patch:
        patch.setattr(type(routing.lag), "is_behind", True)
        assert handler.time_needed_s() is None

    _, picking = await start(routing, handler)

    assert picking.done()


async def test_a_reload_holds_no_request_for_longer_than_envoy_was_asked_to_wait():
    routing = full_pool(admission_wait=0.05)
    _, picking = await start(routing)
    config = routing.queue._config
    assert routing.queue.size == 1

    config.settings = replace(config.settings, admission_wait=1800)

    assert (await asyncio.wait_for(picking, 10)).endpoint == PODS[0]


async def test_a_drain_sends_held_requests_in_time_for_their_answers():
    routing = full_pool(admission_wait=1800, drain_timeout=0.05)
    _, picking = await start(routing)
    assert routing.queue.size == 1

    routing.queue.drain()

    assert (await asyncio.wait_for(picking, 10)).endpoint == PODS[0]


@pytest.mark.parametrize(("part", "method"), [("router", "route"), ("eligibility", "pods_for")])
async def test_a_fault_on_the_way_through_the_queue_costs_no_request(paced, part, method):
    routing, _ = paced
    setattr(getattr(routing, part), method, None)

    _, picking = await start(routing)

    assert (await picking).endpoint in PODS
