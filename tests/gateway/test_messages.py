"""What each gateway's source sends, played to the request handling without sockets."""

import asyncio
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.facts import MetricsScraped, PodMetrics, PodPlaced
from picker.extproc import RequestRead, handler
from picker.extproc import messages_pb2 as wire
from picker.extproc.exchange import Exchange
from picker.server.requests.destination_only import guess_method_and_path
from picker.server.requests.request import RoutedRequest
from tests.gateway import nginx
from tests.support.protocol import extproc as proxy
from tests.support.protocol.requests import Log, play, prompt, routing_for
from tests.support.routing import router_with, store

PODS = tuple(f"10.0.0.{number}:8000" for number in range(1, 5))
DESTINATION = "x-gateway-destination-endpoint"
DUPLEX = wire.FULL_DUPLEX_STREAMED
MODEL = b'{"model": "m", "prompt": "a"}'


@pytest.fixture
def log():
    return Log()


@pytest.fixture
def routing(log):
    return routing_for(router_with(*PODS), log)


def ids(number):
    return json.dumps(list(range(1000 * number, 1000 * number + 320))).encode()


def in_flight(routing):
    return [pod.in_flight for pod in routing.router.pods.values()]


def scrape(routing, later_s, **gauges):
    now_s = time.monotonic() + later_s
    for pod in PODS:
        routing.router.observe(MetricsScraped(pod, PodMetrics(**gauges)), now_s)
    routing.unwatched.end_finished(now_s)


# NGINX Gateway Fabric.


@pytest.mark.parametrize(
    ("body", "headers", "path"),
    [
        ({"messages": []}, {}, "/v1/chat/completions"),
        ({"messages": [], "max_tokens": 1}, {"anthropic-version": "1"}, "/v1/messages"),
        ({"messages": [], "max_tokens": 1, "system": "a"}, {}, "/v1/messages"),
        ({"messages": []}, {"anthropic-version": "1"}, "/v1/messages/count_tokens"),
        ({"prompt": [1]}, {}, "/v1/completions"),
        ({"input": "a", "stream": True}, {}, "/v1/responses"),
        ({"input": [{"role": "user"}]}, {}, "/v1/responses"),
        ({"previous_response_id": "a"}, {}, "/v1/responses"),
        ({"input": ["a"]}, {}, "/v1/embeddings"),
        ({"query": "a"}, {}, "/"),
    ],
)
def test_the_api_is_guessed_from_the_body(body, headers, path):
    request = RequestRead(headers, json.dumps(body).encode(), None)
    assert guess_method_and_path(request) == {":method": "POST", ":path": path}


@given(st.binary() | st.text('{}[]":,1 input', max_size=40).map(str.encode))
def test_any_body_gets_a_guess(body):
    guess = guess_method_and_path(RequestRead({}, body, None))
    assert guess[":method"] == ("POST" if body else "GET")


async def test_a_burst_spreads_before_any_scrape_and_ends_as_the_gauges_fall(routing):
    for number in range(12):
        await play(routing, nginx.messages(ids(number)))
    seen = [in_flight(routing)]
    for later_s, running in ((0, 0), (5, 9), (6, 2), (7, 0)):
        scrape(routing, later_s, running=running, waiting=0)
        seen.append(in_flight(routing))

    # The first scrape is too early to show them.
    assert seen == [[count] * 4 for count in (3, 3, 3, 2, 0)]


async def test_without_gauges_a_request_counts_for_ten_seconds(routing):
    await play(routing, nginx.messages(ids(0)))
    scrape(routing, 9)
    assert sum(in_flight(routing)) == 1
    scrape(routing, 12)
    assert sum(in_flight(routing)) == 0


async def test_another_replicas_requests_keep_none_of_ours_open(routing):
    await play(routing, nginx.messages(ids(0)))
    for pod in PODS:
        routing.router.adopt(pod, None, False, time.monotonic())
    scrape(routing, 5, running=1)

    assert in_flight(routing) == [1] * 4


TENANT = {"x-llm-d-inference-fairness-id": "a"}
DROPPED = {
    "salt": ({"isolate_tenants": True}, TENANT, MODEL, 501, "cannot_isolate"),
    "rewrite": ({}, {"x-llm-d-model-name-rewrite": "b"}, MODEL, 501, "cannot_rewrite"),
    "split": ({"split": "always"}, {}, MODEL, 501, "cannot_split"),
    "priority": ({"priorities": "a=1"}, {}, b'{"model": "m", "priority": -9}', 400, "cannot_edit"),
    "a client's header": ({}, {"x-prefiller-host-port": "a:1"}, MODEL, 400, "cannot_edit"),
    "size": ({}, {}, b" " * (2 << 20), 413, "request_too_large"),
}


@pytest.mark.parametrize("case", DROPPED.values(), ids=DROPPED)
async def test_what_nginx_would_drop_is_refused_even_under_fail_open(log, case):
    settings, headers, body, status, kind = case
    routing = routing_for(router_with(*PODS), log, **settings)
    [plain] = await play(routing, nginx.messages(body, headers))
    [to_nginx] = await play(routing, nginx.messages(body, headers | {"x-epp-host": "picker"}))

    assert plain.immediate_response.status.code == status
    assert proxy.set_headers(to_nginx) == {DESTINATION: "invalid-backend-ref"}
    assert [(each.status, each.refusal) for each in log] == [(status, kind)] * 2


async def test_ranks_that_share_a_port_get_no_request_through_nginx(routing, log):
    for pod in PODS:
        await play(routing, nginx.messages(ids(0)))
        routing.router.observe(PodPlaced(pod, rank=0), 0)
    await play(routing, nginx.messages(ids(0)))

    assert all(each.endpoint in PODS[n:] for n, each in enumerate(log[:4]))
    assert log[4].refusal == "cannot_rank"


async def test_no_request_is_split_through_nginx(routing):
    routing.router.selector.split = "always"
    routing.router.observe(PodPlaced(PODS[0], role="prefill"), 0)
    routing.reader.read = lambda *_, read=routing.reader.read: read("", "", None, ids(0))
    through_envoy, _ = await play(routing, [proxy.post(), proxy.body(MODEL)])
    through_nginx, _ = await play(routing, nginx.messages(MODEL))

    assert "x-prefiller-host-port" in proxy.set_headers(through_envoy)
    assert "x-prefiller-host-port" not in proxy.set_headers(through_nginx)


# The gateways that run in full duplex.


def agentgateway_headers():
    """Its pseudo-headers come last and in `value`, and the others in `raw_value`."""
    message = wire.ProxyMessage.FromString(proxy.headers({"accept": "*/*"}, mode=DUPLEX))
    for name, value in ((b":method", b"POST"), (b":path", b"/v1/completions")):
        message.request_headers.headers.headers.add(key=name, value=value)
    return message.SerializeToString()


async def test_agentgateway_gets_one_address_and_its_empty_last_chunks_end_each_body(routing, log):
    request = [agentgateway_headers(), proxy.body(ids(0), end=False), proxy.body(b"")]
    chunks = [proxy.body(b"{}", phase="response_body", end=False)]
    chunks += [proxy.body(b"", phase="response_body")]
    head, body, *_ = await play(routing, [*request, proxy.response(served=PODS[3]), *chunks])

    assert proxy.set_headers(head)[DESTINATION] in PODS
    assert (proxy.echoed(body).body, proxy.echoed(body).end_of_stream) == (ids(0), True)
    assert (log[0].route, log[0].endpoint, log[0].completed) == ("completions", PODS[3], True)


@pytest.mark.parametrize("mode", [DUPLEX, wire.BUFFERED])
async def test_envoy_ai_gateway_gets_one_address_and_need_not_report_the_pod(routing, log, mode):
    sent = [proxy.post(mode=mode), prompt(0), proxy.response(end=True)]
    named = [proxy.set_headers(reply).get(DESTINATION) for reply in await play(routing, sent)]

    assert [pod for pod in named if pod] == [log[0].endpoint]
    assert log[0].completed


async def test_a_gateway_that_hides_the_body_cannot_skip_a_rewrite(routing, log):
    head = proxy.post(extra={"x-llm-d-model-name-rewrite": "b"}, mode=wire.STREAMED)
    await play(routing, [head])

    assert log[0].refusal == "cannot_rewrite"


async def test_istio_gets_a_list_within_its_subset_and_its_fallback_blames_no_pod(log):
    routing = routing_for(router_with(*PODS), log, fallback_list=True)
    sent = [proxy.post(subset=list(PODS[:3])), prompt(0), proxy.response(served=PODS[2], end=True)]
    head, *_ = await play(routing, sent)

    assert proxy.destination(head) == proxy.set_headers(head)[DESTINATION]
    assert sorted(proxy.destination(head).split(",")) == list(PODS[:3])
    assert not routing.ejector.full | routing.ejector.ejected
    assert log[0].endpoint == PODS[2]


async def test_a_pod_that_a_gateway_fell_back_on_loses_no_trust(routing):
    def sent():
        yield from (proxy.post(subset=[PODS[0]]), proxy.body(ids(0)))
        content = b"".join(n.to_bytes(4, "little") for n in json.loads(ids(0)))
        store(routing.router, PODS[1], content)  # A plain response comes after its events.
        usage = {"prompt_tokens": 320, "prompt_tokens_details": {"cached_tokens": 0}}
        yield proxy.response(served=PODS[1])
        yield proxy.body(json.dumps({"usage": usage}).encode(), phase="response_body")

    await play(routing, sent())

    assert routing.router.pods[PODS[1]].trust == 1


# Expect: 100-continue.


async def wait_for_continue(routing, body, meanwhile=lambda pod: None, **extra):
    """As a client behind Istio does: the body follows the reply to the headers."""
    inbox, replies = asyncio.Queue(), []
    inbox.put_nowait(proxy.post(extra={"expect": "100-Continue", **extra}, mode=DUPLEX))

    async def send(raw):
        replies.append(reply := proxy.parse(raw))
        if proxy.phase_of(reply) == "request_headers":
            meanwhile(proxy.destination(reply))
            inbox.put_nowait(proxy.body(body))
        else:
            inbox.put_nowait(None)

    async with asyncio.timeout(60):
        await handler.run_exchange(
            Exchange(1 << 20), RoutedRequest(**vars(routing)), inbox.get, send
        )
    routing.recorder.flush()
    assert not any(in_flight(routing))
    return replies


@pytest.fixture
def no_wait(monkeypatch):
    monkeypatch.setattr(handler, "CONTINUE_WAIT_S", 0)


@pytest.mark.usefixtures("no_wait")
async def test_a_body_that_follows_its_headers_is_still_salted(log):
    routing = routing_for(router_with(*PODS), log, isolate_tenants=True)
    head, body = await wait_for_continue(routing, MODEL, **TENANT)

    assert "content-length" in head.request_headers.response.header_mutation.remove_headers
    assert "cache_salt" in json.loads(proxy.echoed(body).body)
    assert log[0].endpoint == proxy.destination(head)


@pytest.mark.usefixtures("no_wait")
async def test_a_body_that_its_promised_pod_cannot_serve_gets_417(routing):
    def eject(pod):
        routing.ejector.ejected = frozenset([pod])

    _, answer = await wait_for_continue(routing, ids(0), eject)

    assert answer.immediate_response.status.code == 417


@pytest.mark.usefixtures("no_wait")
async def test_a_waiting_client_hears_at_once_that_the_pool_is_empty(log):
    [answer] = await wait_for_continue(routing_for(router_with(), log), MODEL)

    assert answer.immediate_response.status.code == 503


async def test_a_client_that_does_not_wait_keeps_its_hit(routing, log):
    await play(routing, [proxy.post(), proxy.body(ids(0)), proxy.response(end=True)])
    await play(routing, [proxy.post(extra={"expect": "100-continue"}), proxy.body(ids(0))])

    assert (log[1].endpoint, log[1].reason) == (log[0].endpoint, "cache")
