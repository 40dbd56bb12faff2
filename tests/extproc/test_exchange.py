"""The order and content of replies, without gRPC."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.extproc import budget as _budget
from picker.extproc import messages_pb2 as wire
from picker.extproc.events import (
    ProtocolError,
    Refusal,
    RequestRead,
    RequestTooLarge,
    ResponseData,
    ResponseEnded,
    ResponseStarted,
    Route,
)
from picker.extproc.exchange import Exchange
from tests.support.protocol import extproc as proxy

POD = "10.0.0.4:8000"
DESTINATION = "x-gateway-destination-endpoint"


def drive(*messages, limit=1 << 20, route=None):
    """Returns the replies, and the events that were not replies."""
    exchange, replies, events = Exchange(limit), [], []
    for message in messages:
        for event in exchange.receive(message):
            (replies if isinstance(event, bytes) else events).append(event)
            if isinstance(event, RequestRead):
                replies += exchange.forward(route or Route(POD))
    return [proxy.parse(each) for each in replies], events


def test_the_header_reply_is_withheld_until_the_body_is_whole():
    assert drive(proxy.post(), proxy.body(b"ab", end=False)) == ([], [])


@given(st.lists(st.sampled_from([0, 1, 61_999, 62_000, 62_001, 124_000]), min_size=1, max_size=4))
def test_a_body_comes_back_whole_in_bounded_chunks(sizes):
    chunks = [bytes([index]) * size for index, size in enumerate(sizes)]
    messages = [proxy.body(each, end=False) for each in chunks[:-1]] + [proxy.body(chunks[-1])]

    (head, *rest), _ = drive(proxy.post(), *messages)

    assert proxy.set_headers(head)[DESTINATION] == proxy.destination(head) == POD
    assert proxy.set_headers(head)["content-length"] == str(sum(sizes))
    assert head.request_headers.response.clear_route_cache
    echoes = [proxy.echoed(each) for each in rest]
    assert b"".join(each.body for each in echoes) == b"".join(chunks)
    assert max(len(each.body) for each in echoes) <= 62_000
    assert [each.end_of_stream for each in echoes] == [False] * (len(echoes) - 1) + [True]


def test_trailers_end_a_request_body():
    replies, _ = drive(
        proxy.post(), proxy.body(b"ab", end=False), proxy.trailers("request_trailers")
    )

    assert list(map(proxy.phase_of, replies)) == [
        "request_headers",
        "request_body",
        "request_trailers",
    ]
    assert not proxy.echoed(replies[1]).end_of_stream


@pytest.mark.parametrize(
    "message",
    [
        proxy.headers({":method": "GET", ":path": "/v1/models"}, end=True),
        proxy.headers({":method": "GET", ":path": "/v1/realtime", "upgrade": "websocket"}),
        proxy.post(mode=wire.NONE),
        proxy.post(mode=wire.STREAMED),
    ],
    ids=["bodyless", "websocket", "no bodies", "streamed bodies"],
)
def test_nothing_waits_for_a_body_that_will_not_come_first(message):
    [reply], _ = drive(message)

    assert proxy.set_headers(reply)[DESTINATION] == POD


def test_buffered_mode_answers_each_message_and_routes_on_the_body():
    (head, body, _, answer), _ = drive(
        proxy.post(extra={DESTINATION: "10.9.9.9:1"}, mode=wire.BUFFERED),
        proxy.body(b"ab"),
        proxy.response(),
        proxy.body(b"cd", phase="response_body"),
    )

    assert list(head.request_headers.response.header_mutation.remove_headers) == [DESTINATION]
    assert proxy.set_headers(body) == {DESTINATION: POD}
    assert not body.request_body.response.HasField("body_mutation")
    assert not answer.response_body.response.HasField("body_mutation")


def test_routing_headers_from_a_client_are_removed_or_overwritten():
    sent = {"X-Prefiller-Host-Port": "a", "x-data-parallel-rank": "1", DESTINATION: "b", "x-a": "c"}
    [reply], _ = drive(proxy.post(extra=sent, end=True))
    changes = reply.request_headers.response.header_mutation

    assert set(changes.remove_headers) == {"x-prefiller-host-port", "x-data-parallel-rank"}
    assert {each.append_action for each in changes.set_headers} == {wire.SetHeader.OVERWRITE}


@pytest.mark.parametrize("mode", [wire.FULL_DUPLEX_STREAMED, wire.BUFFERED])
def test_a_route_sets_its_headers_and_replaces_the_body(mode):
    sent = {"x-data-parallel-rank": "7", "content-length": "2", "content-encoding": "gzip"}
    route = Route(POD, headers={"x-data-parallel-rank": "1"}, body=b"longer")

    replies, _ = drive(proxy.post(extra=sent, mode=mode), proxy.body(b"ab"), route=route)

    for reply in replies:
        changes = getattr(reply, proxy.phase_of(reply)).response
        sent |= proxy.set_headers(reply)
        sent = {k: v for k, v in sent.items() if k not in changes.header_mutation.remove_headers}
    assert (sent["x-data-parallel-rank"], sent["content-length"]) == ("1", "6")
    assert "content-encoding" not in sent
    assert (changes.body_mutation.body or proxy.echoed(reply).body) == b"longer"


@pytest.mark.parametrize("mode", [wire.FULL_DUPLEX_STREAMED, wire.BUFFERED])
def test_an_edited_response_loses_its_length_and_keeps_its_end(mode):
    route = Route(POD, renamed=("asked", "served"))

    (_, head, *rest), events = drive(
        proxy.post(mode=mode, end=True),
        proxy.response(),
        proxy.body(b'{"model":"served"}{"model":"ser', phase="response_body", end=False),
        proxy.trailers("response_trailers"),
        route=route,
    )

    changes = [each.response_body.response.body_mutation for each in rest]
    sent = b"".join(each.body or each.streamed_response.body for each in changes)
    assert sent == b'{"model":"asked"}{"model":"ser'
    assert list(head.response_headers.response.header_mutation.remove_headers) == ["content-length"]
    assert ResponseData(b'{"model":"served"}{"model":"ser') in events


def test_a_refusal_carries_its_headers():
    [reply] = Exchange(1).answer(Refusal(429, "full", "Later.", {"retry-after": "1"}))

    headers = proxy.parse(reply).immediate_response.headers.set_headers
    assert (b"retry-after", b"1") in [(each.header.key, each.header.raw_value) for each in headers]


def test_a_request_id_is_made_only_when_there_is_none():
    [made], [request] = drive(proxy.post(end=True))
    [kept], _ = drive(proxy.post(extra={"x-request-id": b"\xff"}, end=True))

    assert proxy.set_headers(made)["x-request-id"] == request.headers["x-request-id"]
    assert "x-request-id" not in proxy.set_headers(kept)


@pytest.mark.parametrize(
    ("hint", "subset"),
    [(None, None), ([], ()), ("", ()), (["a:1", "b"], ("a:1", "b")), ("a:1, b", ("a:1", "b"))],
)
def test_a_subset_is_read_from_headers_or_body(hint, subset):
    _, [on_headers] = drive(proxy.post(subset=hint), proxy.body(b""))
    _, [on_body] = drive(proxy.post(), proxy.body(b"", subset=hint))

    assert on_headers.subset == on_body.subset == subset


@pytest.mark.parametrize(
    ("messages", "kind"),
    [
        ([proxy.post(), proxy.body(b"12345", end=False), proxy.body(b"67890")], RequestRead),
        ([proxy.post(), proxy.body(b"12345678901", end=False)], RequestTooLarge),
        ([proxy.post(extra={"content-length": "11"})], RequestTooLarge),
    ],
)
def test_the_body_limit_is_noticed_as_early_as_it_can_be(messages, kind):
    _, [event] = drive(*messages, limit=10)

    assert isinstance(event, kind)


def test_a_response_is_reported_and_echoed_up_to_its_trailers():
    replies, events = drive(
        proxy.post(end=True),
        proxy.response(201, served="10.0.0.5:8000"),
        proxy.body(b"cd", phase="response_body", end=False),
        proxy.trailers("response_trailers"),
    )
    started, *rest = events[1:]

    assert isinstance(started, ResponseStarted)
    assert (started.status, started.served_by) == (201, "10.0.0.5:8000")
    assert rest == [ResponseData(b"cd"), ResponseEnded()]
    assert proxy.echoed(replies[2]).body == b"cd"
    assert proxy.phase_of(replies[3]) == "response_trailers"


def test_a_body_before_its_headers_is_a_protocol_error():
    with pytest.raises(ProtocolError, match="request_body came out of order"):
        drive(proxy.body(b""))


_ANY_MESSAGE = st.binary(max_size=12) | st.sampled_from(
    [
        *(proxy.post(mode=mode, end=end) for mode in range(6) for end in (False, True)),
        *(proxy.body(b"x", end=end) for end in (False, True)),
        proxy.trailers("request_trailers"),
        proxy.response("no number"),
        proxy.body(b"", phase="response_body"),
    ]
)


@given(st.lists(_ANY_MESSAGE, max_size=6))
def test_any_messages_give_at_most_one_pick_or_a_protocol_error(messages):
    with contextlib.suppress(ProtocolError):
        _, events = drive(*messages)
        assert sum(isinstance(event, RequestRead) for event in events) <= 1


def test_the_generated_messages_match_the_proto(tmp_path):
    root, stem = Path(__file__).parents[2], "picker/extproc/messages"
    command = ["-m", "grpc_tools.protoc", "-Iproto", f"--python_out={tmp_path}"]
    subprocess.run([sys.executable, *command, f"proto/{stem}.proto"], cwd=root, check=True)

    assert (tmp_path / f"{stem}_pb2.py").read_text() == (root / f"{stem}_pb2.py").read_text()


@pytest.mark.parametrize(("promise_s", "admitted"), [(60, False), (0, True)])
def test_an_upload_that_stalls_keeps_its_room_only_for_a_while(monkeypatch, promise_s, admitted):
    monkeypatch.setattr(_budget, "PROMISE_S", promise_s)
    budget, size = _budget.BodyBudget(4 << 20), 2 << 20
    stalled, other = (Exchange(size, budget=budget) for _ in range(2))
    head = proxy.post(extra={"content-length": str(size)}, mode=wire.BUFFERED)
    stalled.receive(head)

    assert isinstance(other.receive(head)[0], bytes) is admitted
    assert isinstance(stalled.receive(proxy.body(bytes(size)))[0], RequestRead)
    assert budget.held_bytes == size
    stalled.release()
    other.release()
    assert budget.held_bytes == 0
