"""Setting pods aside and probing them back in, with the waits shortened."""

import asyncio
import time

import aiohttp
import pytest

from picker.core import _health
from picker.core._decision import Request
from picker.core._health import Health
from picker.core._observations import EventsLost, PodAdded, PodRemoved
from picker.server import _sick_pods
from picker.server._sick_pods import SickPods, generates
from tests.support import extproc as proxy
from tests.support.chats import pod as simulated_pod
from tests.support.requests import Log, play, prompt, routing_for
from tests.support.routing import router_with

A, B = "10.0.0.1:8000", "10.0.0.2:8000"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(_health, "_FIRST_REST_S", 0.001)
    monkeypatch.setattr(_sick_pods, "_CHECK_S", 0.001)
    monkeypatch.setattr(_sick_pods, "_SILENCE_S", 0.001)


class Probes:
    """Each waits for the test to answer it."""

    def __init__(self):
        self._asked = asyncio.Queue()

    async def __call__(self, pod):
        self._asked.put_nowait(answer := asyncio.Future())
        return await answer

    async def next(self):
        return await asyncio.wait_for(self._asked.get(), 30)

    async def answer(self, passes):
        (await self.next()).set_result(passes)
        await asyncio.sleep(0)


@pytest.fixture
async def ward():
    router, probes = router_with(A, B), Probes()
    sick = SickPods(router, probes)
    running = asyncio.create_task(sick.run())
    yield router, probes, sick
    running.cancel()


def send(router, pod=A):
    return router.route(Request(allowed=[pod]), time.monotonic())


async def test_three_errors_in_a_row_set_a_pod_aside_until_it_passes_a_probe(ward):
    router, probes, sick = ward
    pod = router.pods[A]
    for _ in range(5):
        sick.erred(pod)
        sick.erred(pod)
        pod.health.answered()
    assert not sick.set_aside

    for _ in range(3):
        sick.erred(pod)
    await probes.answer(False)
    assert sick.set_aside == {A}
    assert [sample.value for sample in next(sick.collect()).samples] == [1, 0]
    await probes.answer(True)
    assert not sick.set_aside


async def test_a_pod_that_errs_just_as_it_comes_back_is_probed_again(ward):
    router, probes, sick = ward
    sick.unreachable(router.pods[A])
    await probes.answer(True)
    assert not sick.set_aside
    sick.unreachable(router.pods[A])
    await probes.answer(True)
    assert not sick.set_aside


async def test_a_silent_pod_is_set_aside_only_if_its_probe_fails_too(ward):
    router, probes, sick = ward
    send(router, A)
    await probes.answer(True)
    assert not sick.set_aside
    send(router, B)
    await probes.answer(False)
    assert sick.set_aside == {B}
    assert router.pods[B].health.cause == "hangs"


async def test_a_busy_pod_whose_probe_waits_in_line_stays_in_use(ward):
    router, probes, sick = ward
    flight = send(router)
    probe = await probes.next()
    router.first_token(flight, time.monotonic())
    probe.set_result(False)
    await asyncio.sleep(0)
    assert not sick.set_aside


@pytest.mark.parametrize("meanwhile", ["a client gives up and retries", "its events are lost"])
async def test_only_work_of_its_own_speaks_for_a_hung_pod(ward, meanwhile):
    router, probes, sick = ward
    flight = send(router)
    for _ in range(2):  # the probe that sets it aside, and one that could bring it back
        probe = await probes.next()
        if meanwhile == "its events are lost":
            router.observe(EventsLost(A), time.monotonic())
        else:
            router.finish(flight, served=False)
            flight = send(router)
        probe.set_result(False)
        await asyncio.sleep(0)
        assert sick.set_aside == {A}


async def test_a_new_pod_on_a_sick_ones_address_starts_healthy(ward):
    router, probes, sick = ward
    old = router.pods[A]
    sick.unreachable(old)
    probe = await probes.next()
    router.observe(PodRemoved(A), 0)
    sick.forget(A)
    router.observe(PodAdded(A), 0)
    for _ in range(3):
        sick.erred(old)  # its last requests end late
    assert probe.cancelled()
    assert not sick.set_aside


def test_rests_double_up_to_a_bound_and_start_over_after_a_good_answer():
    health, rests = Health(), []
    for _ in range(20):
        rests.append(health.rest_s)
        health.rested()
    assert rests[1] == 2 * rests[0]
    assert rests[-1] == 10
    health.answered()
    assert health.rest_s == rests[0]


@pytest.mark.parametrize(("status", "is_sick"), [(500, 1), (503, 1), (400, 0), (429, 0), (501, 0)])
async def test_only_server_errors_count_and_the_last_pod_still_gets_requests(status, is_sick):
    log = Log()
    routing = routing_for(router_with(A), log)
    for number in range(5):
        await play(routing, [proxy.post(), prompt(number), proxy.response(status, end=True)])
    assert len(routing.sick_pods.set_aside) == is_sick
    assert [record.endpoint for record in log] == [A] * 5
    routing.sick_pods.forget(A)


async def test_the_probe_asks_a_pod_for_a_real_token(monkeypatch):
    async with simulated_pod(api_key="key") as server, aiohttp.ClientSession() as session:
        pod = router_with(server.endpoint).pods[server.endpoint]
        assert await generates(session, "key", pod)
        assert server.runner.metrics.output_tokens == 1
        server.switch(requests="fail")
        assert not await generates(session, "key", pod)
        assert await generates(session, "wrong", pod)
        server.switch(requests="hang")
        monkeypatch.setattr(_sick_pods, "_PROBE_TIMEOUT_S", 0.05)
        assert not await generates(session, "key", pod)
        await server.stop()
        assert not await generates(session, "key", pod)
