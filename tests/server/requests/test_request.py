"""A request's life, from ext-proc messages to its record, without sockets."""

import asyncio
import json

import pytest

from picker.core.facts import PodPlaced
from picker.engines.sglang.engine import SGLANG
from picker.extproc import messages_pb2 as wire
from picker.server.requests.edits import BodyEditor
from tests.support.protocol import extproc as proxy
from tests.support.protocol.requests import Engines, Log, play, prompt, routing_for
from tests.support.routing import router_with

PODS = ("10.0.0.1:8000", "[fd00::2]:8000")


@pytest.fixture
def log():
    return Log()


@pytest.fixture
def routing(log):
    return routing_for(router_with(*PODS), log)


STREAMING = [
    proxy.response(kind="text/event-stream"),
    proxy.body(b"data: a\n\n", phase="response_body", end=False),
]
ENDINGS = {
    "mid-upload": lambda n: [proxy.body(b"[1,", end=False)],
    "while tokenising": lambda n: [proxy.body(b"slow")],
    "before headers": lambda n: [prompt(n)],
    "mid-stream": lambda n: [prompt(n), *STREAMING],
    "server error": lambda n: [prompt(n), proxy.response(500, end=True)],
    "trailers only": lambda n: [prompt(n), STREAMING[0], proxy.trailers("response_trailers")],
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_every_count_returns_to_zero_after_5000_cancellations(routing, log, ending):
    for batch in range(50):
        plays = [
            asyncio.create_task(
                play(
                    routing,
                    [proxy.post(), *ENDINGS[ending](n)],
                    then_hang=n % 2 or ending == "while tokenising",
                )
            )
            for n in range(100 * batch, 100 * batch + 100)
        ]
        await asyncio.sleep(0)
        for each in plays:
            each.cancel()
        await asyncio.gather(*plays, return_exceptions=True)

    [reply, _] = await play(routing, [proxy.post(), prompt(0)])
    assert proxy.destination(reply) in PODS
    for candidate in log[-1].candidates:
        idle = {"in_flight": 0, "context_tokens": 0, "queued_tokens": 0}
        assert idle.items() <= candidate.inputs.items()
    if ending not in ("mid-stream", "trailers only"):
        assert len(routing.router.index) == 0
    assert len(log) == 1 + (0 if ending == "mid-upload" else 5000)


async def test_a_fault_in_reading_costs_only_the_hit(routing, log, caplog):
    [head, body] = await play(routing, [proxy.post(), proxy.body(b"fault")])

    assert proxy.destination(head) in PODS
    assert (proxy.echoed(body).body, log[0].reason) == (b"fault", "unreadable")
    assert "RuntimeError while reading a request" in caplog.text
    assert "a private prompt" not in caplog.text.replace('RuntimeError("a private prompt")', "")


async def test_a_fault_in_the_router_still_forwards(routing, monkeypatch):
    monkeypatch.setattr(routing.router, "route", lambda *_: 1 / 0)
    [head, _] = await play(routing, [proxy.post(subset=["fd00::2"]), prompt(0)])

    assert proxy.destination(head) == PODS[1]


@pytest.mark.parametrize(("part", "method"), [("router", "route"), ("eligibility", "pods_for")])
async def test_while_picking_faults_requests_are_spread(routing, monkeypatch, part, method):
    monkeypatch.setattr(getattr(routing, part), method, lambda *_: 1 / 0)
    heads = [(await play(routing, [proxy.post(), prompt(0)]))[0] for _ in range(60)]

    assert set(map(proxy.destination, heads)) == set(PODS)


async def test_a_picker_that_is_behind_picks_by_load_without_reading(routing, log):
    routing.lag.note(1)
    [head, _] = await play(routing, [proxy.post(), proxy.body(b"slow")])

    assert proxy.destination(head) in PODS
    assert (log[0].reason, log[0].token_fallback) == ("unreadable", "behind")


async def test_under_a_gateway_only_a_lasting_overload_sheds_requests(routing):
    statuses = []
    for lag_s in (5, 0, 5, 5, 0):
        routing.lag.note(lag_s)
        reply, *_ = await play(routing, [proxy.post(), prompt(0)])
        statuses.append(reply.immediate_response.status.code)

    assert statuses == [0, 0, 0, 503, 0]


@pytest.mark.parametrize("harm", ["the body is hidden", "editing faults", "no tenant"])
async def test_isolation_refuses_what_it_cannot_salt(log, monkeypatch, harm):
    routing = routing_for(router_with(*PODS), log, isolate_tenants=True)
    tenant = {} if harm == "no tenant" else {"x-llm-d-inference-fairness-id": "a"}
    mode = wire.STREAMED if harm == "the body is hidden" else None
    if harm == "editing faults":
        monkeypatch.setattr(BodyEditor, "edit", lambda *_: 1 / 0)
    [reply] = await play(routing, [proxy.post(extra=tenant, mode=mode), proxy.body(b"{}")])

    assert reply.immediate_response.status.code >= 400
    assert (log[0].reason, log[0].endpoint) == ("rejected", None)


async def test_the_record_names_the_pod_that_served(routing, log):
    await play(
        routing, [proxy.post(subset=[PODS[0]]), prompt(0), proxy.response(served=PODS[1], end=True)]
    )

    assert (log[0].candidates[0].endpoint, log[0].endpoint) == PODS
    assert [pod.in_flight for pod in routing.router.pods.values()] == [0, 0]


async def test_an_empty_subset_is_503(routing, log):
    [reply] = await play(routing, [proxy.post(subset=[]), prompt(0)])

    assert (reply.immediate_response.status.code, log[0].reason) == (503, "rejected")


async def test_names_that_clients_choose_are_bounded(routing, log):
    names = {"x-request-id": "é" * 9000, "x-llm-d-inference-fairness-id": "a\x1b[2Jb"}
    await play(routing, [proxy.post(extra=names), prompt(0)])

    assert (log[0].request_id, log[0].tenant) == ("é" * 64, "a?[2Jb")


def answer(usage, tail=b""):
    data = b"data: " + json.dumps({"usage": usage}).encode() + b"\n\n" + tail
    return [STREAMING[0], proxy.body(data, phase="response_body", end=False)]


async def test_a_pod_that_reports_hits_means_zero_by_leaving_the_count_out(routing, log):
    for details in (None, {"cached_tokens": 16}, None):
        usage = {"prompt_tokens": 96, "prompt_tokens_details": details}
        await play(routing, [proxy.post(subset=[PODS[0]]), prompt(0), *answer(usage)])

    assert [each.cached_tokens for each in log] == [None, 16, 0]


async def test_hanging_up_after_the_last_event_is_completion(routing, log):
    for tail in (b"", b"data: [DONE]\n\n"):
        await play(routing, [proxy.post("/a/v1/chat/completions?b"), prompt(0), *answer({}, tail)])

    assert [(each.route, each.completed) for each in log] == [("chat", False), ("chat", True)]


@pytest.mark.parametrize("piece_bytes", [7, 200, 9000])
@pytest.mark.parametrize("fails", [False, True])
async def test_a_streams_last_events_are_read_though_its_client_hangs_up(
    routing, log, piece_bytes, fails
):
    data = b'data: {"text": "a"}\n\n' * 500 + b'data: {"usage": {"prompt_tokens": 96}}\n\n'
    data += b'data: {"error": {"code": 500}}\n\n' * fails + b"data: [DONE]\n\n"
    pieces = (data[start : start + piece_bytes] for start in range(0, len(data), piece_bytes))
    chunks = [proxy.body(each, phase="response_body", end=False) for each in pieces]
    results = []
    routing.recorder.listeners.append(lambda _, result: results.append(result))
    await play(routing, [proxy.post(), prompt(0), STREAMING[0], *chunks])

    assert (results[0].usage.prompt_tokens, bool(results[0].error)) == (96, fails)
    assert log[0].completed is not fails


@pytest.mark.parametrize(("sent", "completed"), [(b"abcd", True), (b"abc", False)])
async def test_a_client_can_hang_up_once_it_has_the_declared_length(routing, log, sent, completed):
    head = proxy.headers({":status": "200", "content-length": "4"}, phase="response_headers")
    body = proxy.body(sent, phase="response_body", end=False)
    await play(routing, [proxy.post(), prompt(0), head, body])

    assert log[0].completed is completed


@pytest.mark.parametrize(
    ("path", "salted"),
    [
        ("/invocations", True),
        ("/v1/chat/%63ompletions", True),
        ("/v1/completions?/tokenize", True),
        ("/tokenize", False),
    ],
)
async def test_no_other_name_for_a_route_escapes_the_tenants_salt(log, path, salted):
    routing = routing_for(router_with(*PODS), log, isolate_tenants=True)
    head = proxy.post(path, {"x-llm-d-inference-fairness-id": "a"})
    [_, body] = await play(routing, [head, proxy.body(b'{"model": "m"}')])

    assert ("cache_salt" in json.loads(proxy.echoed(body).body)) is salted


async def test_an_engines_own_route_gets_its_pods_its_rank_field_and_no_higher_priority(log):
    router = router_with(*PODS)
    router.observe(PodPlaced(PODS[1], rank=0), 0)
    routing = routing_for(router, log, engines=Engines(SGLANG, PODS[1:]), priorities="batch=-1")
    for _ in range(4):
        request = [proxy.post("/generate"), proxy.body(b'{"model": "m", "priority": 9}')]
        head, body = await play(routing, request)

        assert proxy.destination(head) == PODS[1]
        assert json.loads(proxy.echoed(body).body) == {
            "model": "m",
            "priority": 0,
            "routed_dp_rank": 0,
        }


async def test_a_pool_of_sglang_halves_is_refused_with_the_cause(log):
    routing = routing_for(router_with(*PODS), log, engines=Engines(SGLANG, unsupported=True))
    [reply] = await play(routing, [proxy.post(), prompt(0)])

    assert b"SGLang prefill/decode split, which is not supported" in reply.immediate_response.body
