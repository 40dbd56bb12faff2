"""Ejecting pods and probing them back in, with the waits shortened."""

import asyncio
import time
from types import SimpleNamespace

import aiohttp
import pytest

from picker.core import health as _health
from picker.core.facts import EventsLost, PodAdded, PodRemoved
from picker.core.health import Health
from picker.core.scoring import load as _load
from picker.core.scoring.selector import Request
from picker.server.health import ejection as _ejection
from picker.server.health import pod_calls as _pod_calls
from picker.server.health.ejection import Ejector
from picker.server.health.lag import LoopLag
from picker.server.health.pod_calls import Origin, PodCalls
from tests.support.chats import pod as simulated_pod
from tests.support.protocol import extproc as proxy
from tests.support.protocol.requests import Log, play, prompt, routing_for
from tests.support.routing import router_with, tokens

A, B = "10.0.0.1:8000", "10.0.0.2:8000"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(_health, "_FIRST_REST_S", 0.001)
    for name in ("_CHECK_S", "_SILENCE_S", "_PROBE_GAP_S"):
        monkeypatch.setattr(_ejection, name, 0.001)


class Probes:
    """Each waits for the test to answer it."""

    def __init__(self):
        self._asked = asyncio.Queue()

    async def __call__(self, pod, origin):
        self._asked.put_nowait(answer := asyncio.Future())
        return await answer

    async def next(self):
        return await asyncio.wait_for(self._asked.get(), 30)

    async def answer(self, result):
        (await self.next()).set_result(result)
        await asyncio.sleep(0)


@pytest.fixture
async def ward():
    router, probes = router_with(A, B), Probes()
    ejector = Ejector(router, probes, LoopLag())
    running = asyncio.create_task(ejector.run())
    await asyncio.sleep(0)
    yield router, probes, ejector
    running.cancel()


def send(router, pod=A):
    return router.route(Request(allowed=[pod]), time.monotonic())


def err(ejector, pod, times):
    for _ in range(times):
        ejector.erred(pod, Origin())


async def test_it_takes_three_errors_in_a_row_and_a_failed_probe_to_eject_a_pod(ward):
    router, probes, ejector = ward
    pod = router.pods[A]
    err(ejector, pod, 50)
    await probes.answer("passed")
    ejector.answered(pod)
    err(ejector, pod, 2)
    await probes.answer("failed")
    assert not ejector.ejected | ejector.full

    err(ejector, pod, 1)
    await probes.answer("failed")
    assert ejector.ejected == {A}
    assert [sample.value for sample in next(ejector.collect()).samples] == [1, 0]
    await probes.answer("passed")
    assert not ejector.ejected


async def test_a_pod_that_fails_only_some_requests_is_ejected_by_two_failed_probes(ward):
    router, probes, ejector = ward
    err(ejector, router.pods[A], 1)
    await probes.answer("failed")
    ejector.answered(router.pods[A])
    assert not ejector.ejected
    await probes.answer("failed")
    assert ejector.ejected == {A}


async def test_a_failing_pod_that_will_not_be_probed_is_rested_and_not_ejected(ward):
    router, probes, ejector = ward
    err(ejector, router.pods[A], 3)
    await probes.answer("declined")
    assert (ejector.ejected, ejector.full) == (set(), {A})
    await probes.answer("declined")
    assert not ejector.full


async def test_a_pod_is_full_until_a_probe_passes_or_a_request_there_ends(ward):
    router, probes, ejector = ward
    ejector.passed_over(router.pods[A], Origin())
    await probes.answer("full")
    assert (ejector.ejected, ejector.full) == (set(), {A})
    await probes.answer("passed")
    assert not ejector.full
    ejector.passed_over(router.pods[A], Origin())
    ejector.answered(router.pods[A])
    assert not ejector.full


async def test_a_pod_that_fails_just_as_it_comes_back_is_probed_again(ward):
    router, probes, ejector = ward
    for _ in range(2):
        ejector.may_be_unfit(router.pods[A], Origin())
        await probes.answer("unreachable")
        assert ejector.ejected == {A}
        await probes.answer("passed")
        assert not ejector.ejected


@pytest.mark.parametrize("result", ["not_sent", "timed_out"])
async def test_our_own_lack_of_sockets_or_of_time_ejects_no_pod(ward, monkeypatch, result):
    router, probes, ejector = ward
    monkeypatch.setattr(LoopLag, "is_behind", True)
    ejector.may_be_unfit(router.pods[A], Origin())
    await probes.answer(result)
    assert not ejector.ejected


@pytest.fixture
def no_slow_pods(monkeypatch):
    monkeypatch.setattr(_load, "_SLOWEST_S_PER_TOKEN", 0)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=1000.0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(_ejection, "time", clock)
    monkeypatch.setattr(LoopLag, "was_behind_since", lambda *_: False)
    return clock


def prefill(router, clock, count, pod=A, *, streamed=True):
    request = Request(router.prompt(tokens(count, clock.now_s)), streamed, [pod])
    return router.route(request, clock.now_s)


def timed(router, clock, pod, count, seconds):
    reservation = prefill(router, clock, count, pod)
    clock.now_s += seconds
    router.first_token(reservation, clock.now_s)
    router.finish(reservation, served=True)


async def is_ejected_after(ward, clock, seconds):
    _, probes, ejector = ward
    clock.now_s += seconds
    await probes.answer("timed_out")
    return A in ejector.ejected


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("pool", ["nothing is timed", "another pod is fast"])
async def test_a_guessed_speed_ejects_no_pod_for_two_minutes(ward, clock, pool, streamed):
    router = ward[0]
    if pool == "another pod is fast":
        timed(router, clock, B, 4000, 0.2)
    prefill(router, clock, 2000, streamed=streamed)
    router.pods[A].load.read(clock.now_s + 1)  # As any pick does. It ends an unseen prefill.

    assert not await is_ejected_after(ward, clock, 28)
    assert await is_ejected_after(ward, clock, 93)


@pytest.mark.parametrize(("took_s", "is_spared"), [(0.2, False), (60, True)])
async def test_a_timed_pod_is_held_to_its_own_speed(ward, clock, took_s, is_spared):
    router = ward[0]
    for _ in range(20):
        timed(router, clock, B, 4000, 0.2)
    timed(router, clock, A, 2100, took_s)
    prefill(router, clock, 2100)

    assert await is_ejected_after(ward, clock, 0.9 * took_s + 2) != is_spared
    assert await is_ejected_after(ward, clock, 1.2 * took_s)


async def test_clients_that_give_up_and_retry_buy_a_hung_pod_no_time(ward, clock):
    router, verdicts = ward[0], []
    for _ in range(5):
        reservation = prefill(router, clock, 2000)
        verdicts.append(await is_ejected_after(ward, clock, 25))
        router.finish(reservation, served=False)

    assert verdicts == [False] * 4 + [True]


@pytest.mark.usefixtures("no_slow_pods")
async def test_a_silent_pod_is_ejected_only_if_its_probe_times_out_too(ward):
    router, probes, ejector = ward
    send(router, A)
    await probes.answer("passed")
    assert not ejector.ejected
    send(router, B)
    await probes.answer("timed_out")
    assert ejector.ejected == {B}
    assert router.pods[B].health.cause == "hangs"


async def test_a_busy_pod_whose_probe_waits_in_line_stays_in_use(ward):
    router, probes, ejector = ward
    reservation = send(router)
    probe = await probes.next()
    router.first_token(reservation, time.monotonic())
    probe.set_result("timed_out")
    await asyncio.sleep(0)
    assert not ejector.ejected


@pytest.mark.parametrize("meanwhile", ["a client gives up and retries", "its events are lost"])
@pytest.mark.usefixtures("no_slow_pods")
async def test_only_work_of_its_own_speaks_for_a_hung_pod(ward, meanwhile):
    router, probes, ejector = ward
    reservation = send(router)
    for _ in range(2):  # the probe that ejects it, and one that could bring it back
        probe = await probes.next()
        if meanwhile == "its events are lost":
            router.observe(EventsLost(A), time.monotonic())
        else:
            router.finish(reservation, served=False)
            reservation = send(router)
        probe.set_result("timed_out")
        await asyncio.sleep(0)
        assert ejector.ejected == {A}


async def test_a_new_pod_on_an_ejected_ones_address_starts_healthy(ward):
    router, probes, ejector = ward
    old = router.pods[A]
    ejector.may_be_unfit(old, Origin())
    await probes.answer("unreachable")
    probe = await probes.next()
    router.observe(PodRemoved(A), 0)
    ejector.forget(A)
    router.observe(PodAdded(A), 0)
    err(ejector, old, 3)  # its last requests end late
    assert probe.cancelled()
    assert not ejector.ejected


def test_rests_double_up_to_a_bound_and_start_over_after_a_good_answer():
    health, rests = Health(), []
    for _ in range(20):
        rests.append(health.rest_s)
        health.rested()
    assert rests[1] == 2 * rests[0]
    assert rests[-1] == 10
    health.answered()
    assert health.rest_s == rests[0]


@pytest.mark.parametrize(("status", "errors"), [(500, 5), (503, 0), (400, 0), (429, 0), (501, 0)])
async def test_only_server_errors_count_and_the_last_pod_still_gets_requests(status, errors):
    async def fails(pod, origin):
        return "failed"

    log = Log()
    routing = routing_for(router_with(A), log, fails)
    for number in range(5):
        await play(routing, [proxy.post(), prompt(number), proxy.response(status, end=True)])
        await asyncio.sleep(0)
    assert routing.router.pods[A].health.errors == errors
    assert [record.endpoint for record in log] == [A] * 5
    routing.ejector.forget(A)


@pytest.mark.parametrize("route", ["chat", "completions"])
async def test_the_probe_asks_a_pod_for_a_real_token(monkeypatch, route):
    async with simulated_pod(api_key="key") as server, aiohttp.ClientSession() as session:
        pod = router_with(server.endpoint).pods[server.endpoint]

        async def probe(own_key="key", clients_key=None):
            return await PodCalls(session, own_key).probe(pod, Origin(route, clients_key))

        assert await probe() == "passed"
        assert server.runner.metrics.output_tokens == 1
        assert (await probe(None), await probe(None, "Bearer key")) == ("declined", "passed")
        for switch, result in [({"streams": "error"}, "failed"), ({"queue": "full"}, "full")]:
            server.switch(**switch)
            assert await probe() == result
        server.switch(queue="ok", requests="fail")
        assert await probe() == "failed"
        server.switch(requests="hang")
        with monkeypatch.context() as patch:
            patch.setattr(_pod_calls, "_TIMEOUT_S", 0.05)
            assert await probe() == "timed_out"
        await server.stop()
        await probe()  # It may find an idle connection that was closed.
        assert await probe() == "unreachable"
