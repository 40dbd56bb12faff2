"""The faults that a running simulated pod can be told to show."""

import asyncio
import json

import aiohttp
import msgspec
import pytest
import zmq
import zmq.asyncio

from loadgen.pod.api.digests import unaltered
from tests.loadgen.pod.test_against_vllm import replay
from tests.loadgen.pod.test_pod import LONG, cached, post
from tests.loadgen.pod.test_shapes import complete, events, samples
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("switch", "fault", "route", "status"),
    [
        ("requests", "fail", "POST /v1/completions", 500),
        ("tokenize", "refuse", "POST /tokenize", 401),
        ("metrics", "garble", "GET /metrics", 200),
        ("health", "fail", "GET /health", 500),
    ],
)
async def test_fault_hits_its_own_route_until_switched_off(
    start_pod, http, switch, fault, route, status
):
    pod = await start_pod(events=False)
    method, path = route.split()

    async def ask():
        response = await http.request(method, pod.url + path, json={"prompt": "a"})
        return response.status, b"\xff" in await response.read()

    assert (await post(http, pod, "/simulated/faults", **{switch: fault}))[switch] == fault
    assert await ask() == (status, fault == "garble")
    assert (await http.get(pod.url + "/v1/models")).status == 200
    pod.switch(**{switch: "ok"})
    assert await ask() == (200, False)


async def test_unknown_fault_is_refused_by_name(start_pod, http):
    refused = await post(http, await start_pod(events=False), "/simulated/faults", metric="hang")
    assert "`metric`" in refused["error"]["message"]


async def test_hung_request_goes_on_when_the_fault_ends(start_pod, http):
    pod = await start_pod(events=False)
    pod.switch(requests="hang")
    asking = asyncio.create_task(complete(http, pod))
    await until(lambda: pod._routes.busy)
    await post(http, pod, "/simulated/faults", cached_tokens="omit")
    assert not asking.done()
    pod.switch(requests="ok")
    assert (await (await asking).json())["usage"]["prompt_tokens_details"] is None


async def test_events_can_be_dropped_lost_cut_and_corrupted(start_pod, http):
    pod = await start_pod()
    with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as listener:
        listener.subscribe(b"")
        listener.connect(f"tcp://127.0.0.1:{pod.publisher.ports[0]}")
        receiving = listener.recv_multipart()
        for token, fault in enumerate(["drop", "lose", "cut", "corrupt"]):
            pod.switch(events=fault)
            await until(lambda fault=fault: pod.publisher.subscribed == (fault != "cut"))
            await complete(http, pod, prompt=[token] * 17)
        _, number, payload = await receiving
    assert int.from_bytes(number) == 3
    with pytest.raises(msgspec.DecodeError):
        msgspec.msgpack.decode(payload)
    assert [int.from_bytes(reply[-2]) for reply in (await replay(pod))[:-1]] == [0, 2, 3]


async def test_cache_can_be_forgotten_in_silence(start_pod, http):
    pod = await start_pod()
    await cached(http, pod)
    assert await post(http, pod, "/simulated/forget") == {"success": True}
    assert await cached(http, pod) == 0
    assert {event["type"] for event in await events(pod)} == {"BlockStored"}


async def test_restart_by_route_is_a_new_process(start_pod, http):
    pod = await start_pod(ranks=2)
    await cached(http, pod)
    [started] = await samples(http, pod, "process_start_time_seconds")
    pod.switch(requests="fail")
    await post(http, pod, "/simulated/restart")
    await until(lambda: pod.state.started_s > started.value and not pod._outages)
    assert [publisher.next_sequence for publisher in pod.state.publishers] == [0, 0]
    assert await cached(http, pod) == 0


async def test_refusing_pod_finishes_open_requests_and_keeps_its_cache(start_pod, http):
    pod = await start_pod(events=False)
    pod.switch(requests="hang")
    asking = asyncio.create_task(cached(http, pod))
    await until(lambda: pod._routes.busy)
    await (await http.get(pod.url + "/health")).read()  # leaves an idle connection
    await pod.refuse_connections()
    pod.switch(requests="ok")
    assert await asking == 0
    for _ in range(3):
        with pytest.raises(aiohttp.ClientConnectionError):
            await http.get(pod.url + "/health")
    await pod.accept_connections()
    assert await cached(http, pod) > 0


@pytest.mark.parametrize("stream", [True, False])
async def test_digests_show_any_change_to_either_body_on_ipv6(start_pod, http, stream):
    pod = await start_pod(digests=True, host="::1")
    sent = json.dumps({"prompt": LONG, "stream": stream}).encode()
    response = await http.post(pod.url + "/v1/completions", data=sent)
    received = await response.read()
    assert unaltered(sent, response.headers, received)
    assert not unaltered(sent + b" ", response.headers, received)
    assert not unaltered(sent, response.headers, received.replace(b"cmpl", b"cmpI"))
    assert not unaltered(sent, response.headers, received[:-1])


async def test_pod_past_its_queue_limit_answers_503_until_a_request_ends(start_pod, http):
    pod = await start_pod(events=False, max_num_queued_reqs=1, time_scale=1)
    endless = {"prompt": "a", "stream": True, "max_tokens": 10_000}
    running = await http.post(pod.url + "/v1/completions", json=endless)
    refused = await complete(http, pod, stream=True)
    assert (refused.status, (await refused.json())["error"]["type"]) == (503, "Service Unavailable")
    running.close()
    await until(lambda: not pod.runner.live)
    assert (await complete(http, pod, max_tokens=1)).status == 200
    pod.switch(queue="full")
    assert (await complete(http, pod)).status == 503


@pytest.mark.parametrize(
    ("switches", "fields", "plain_status"),
    [({"streams": "error"}, {}, 200), ({}, {"vllm_xargs": {"simulated_error": 1}}, 500)],
)
async def test_engine_error_comes_inside_a_200_stream(
    start_pod, http, switches, fields, plain_status
):
    pod = await start_pod(events=False)
    pod.switch(**switches)
    response = await complete(http, pod, stream=True, **fields)
    error, done = (await response.text()).removeprefix("data: ").split("\n\n", 1)
    assert (response.status, done) == (200, "data: [DONE]\n\n")
    assert json.loads(error)["error"]["type"] == "InternalServerError"
    assert (await complete(http, pod, **fields)).status == plain_status


@pytest.mark.parametrize(
    ("route", "authorization", "status"),
    [
        ("GET /v1/models", "", 401),
        ("GET /v1/models", "Bearer other", 401),
        ("GET /v1/models", "bearer key", 200),
        ("OPTIONS /v1/models", "", 405),
        ("POST /v2/rerank", "", 401),
        ("POST /inference/v1/generate", "", 401),
        ("POST /cohere/v2/chat", "", 401),
        ("POST /tokenize", "", 200),
        ("GET /metrics", "", 200),
    ],
)
async def test_key_guards_only_the_routes_that_vllm_guards(
    start_pod, http, route, authorization, status
):
    pod = await start_pod(events=False, api_key="key")
    method, path = route.split()
    headers = {"authorization": authorization}
    response = await http.request(method, pod.url + path, json={"prompt": "a"}, headers=headers)
    assert response.status == status
