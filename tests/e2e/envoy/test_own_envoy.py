"""What the picker learns from, and does to, responses that never leave our own Envoy."""

import asyncio
import contextlib
import gzip
import json
import re
import socket
import uuid
from random import Random

import pytest

from picker.sockets import raise_open_file_limit
from tests.support.background import in_background
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.protocol.renamed_answers import ANSWERS, ASKED, SERVED
from tests.support.scripted_pod import ScriptedPod, script
from tests.support.waiting import wait_until

PATH = "/v1/completions"
USAGE = {
    "prompt_tokens": 70,
    "completion_tokens": 3,
    "prompt_tokens_details": {"cached_tokens": 64},
}
RESPONSES_USAGE = {
    "input_tokens": 70,
    "output_tokens": 3,
    "input_tokens_details": {"cached_tokens": 64},
}
TEXT = {"choices": [{"text": 'é "usage":{"prompt_tokens":1} [DONE]\n' * 40}]}
TOOLS = {"id": "resp_1", "tools": [{"properties": {"usage": {"type": "string"}}}]}


def encode(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def events(*values):
    return b"".join(b"data: " + encode(each) + b"\n\n" for each in values)


def between_events(body):
    return [found.end() for found in re.finditer(b"\n\n(?=.)", body)]


PLAIN = encode(TEXT | {"usage": USAGE})
STREAM = events(TEXT, TEXT, {"usage": USAGE}) + b"data: [DONE]\n\n"
CREATED = events({"type": "response.created", "response": TOOLS})
RESPONSES_STREAM = CREATED + events(
    {"type": "response.output_text.delta"} | TEXT,
    {"type": "response.completed", "response": TOOLS | {"usage": RESPONSES_USAGE}},
)
MESSAGES_STREAM = events(
    {"message": {"usage": {"input_tokens": 6, "cache_read_input_tokens": 64, "output_tokens": 0}}},
    TEXT,
    {"type": "message_delta", "usage": {"output_tokens": 3}},
    {"type": "message_stop"},
)
STREAMS = [(PATH, STREAM), ("/v1/responses", RESPONSES_STREAM), ("/v1/messages", MESSAGES_STREAM)]


@pytest.fixture(scope="module")
def served_pod():
    raise_open_file_limit()
    pod = ScriptedPod()
    with in_background(pod):
        yield pod


@pytest.fixture
def pod(served_pod):
    served_pod.release.clear()
    yield served_pod
    served_pod.release.set()


@pytest.fixture(scope="module")
def picker(served_pod, tmp_path_factory):
    flags = ["--endpoints", served_pod.endpoint, "--kv-events-port", free_ports(1)[0]]
    flags += ["--trust-client-headers", "--max-body-mb", 40, "--max-buffered-mb", 60]
    with PickerProcess(tmp_path_factory.mktemp("picker"), *flags) as process:
        yield process


def begin(picker, path, body, headers):
    request_id = str(uuid.uuid4())
    return request_id, send(picker.port, path, body, headers | {"x-request-id": request_id})


def counts(record):
    return record["prompt_tokens"], record["output_tokens"], record["cached_tokens"]


@pytest.mark.parametrize(
    ("path", "body"),
    [*STREAMS, (PATH, PLAIN), ("/v1/responses", encode(TOOLS | {"usage": RESPONSES_USAGE}))],
    ids=["completions", "responses", "messages", "plain", "plain responses"],
)
def test_usage_and_the_first_token_are_learned_however_a_response_is_cut(picker, path, body):
    rng, streamed, request_ids = Random(0), body.startswith(b"data"), []
    # The last 150 bytes hold the usage and the end.
    layouts = [(), range(len(body) - 150, len(body)), range(60), between_events(body)]
    for cuts in [*layouts, *(rng.sample(range(len(body)), 8) for _ in range(10))]:
        request_id, response = begin(picker, path, body, script(cuts=cuts, streamed=streamed))
        assert response.read() == body
        request_ids.append(request_id)

    for record in map(picker.decision, request_ids):
        assert (counts(record), record["completed"]) == ((70, 3, 64), True)
        assert (record["ttft_s"] is not None) == streamed


@pytest.mark.parametrize(("path", "body"), STREAMS, ids=["completions", "responses", "messages"])
def test_a_client_that_hangs_up_on_the_last_event_has_its_usage_recorded(picker, pod, path, body):
    for cuts in [(), between_events(body)]:
        plan = script(cuts=cuts, hold_at=len(body), streamed=True)
        request_id, response = begin(picker, path, body, plan)
        with response:
            assert response.read(len(body)) == body
        record = picker.decision(request_id)

        assert (counts(record), record["completed"]) == ((70, 3, 64), True)


def test_the_events_before_a_prefill_are_no_first_token(picker, pod):
    plan = script(hold_at=len(CREATED), streamed=True)
    request_id, response = begin(picker, "/v1/responses", RESPONSES_STREAM, plan)
    with response:
        assert response.read(len(CREATED)) == CREATED
        assert picker.metric("picker_requests_in_flight") == 1
    record = picker.decision(request_id)

    assert (record["ttft_s"], record["completed"]) == (None, False)


@pytest.mark.parametrize("padding", [0, 40_000])
def test_a_plain_response_of_known_length_gives_its_usage(picker, padding):
    body = encode({"padding": "x" * padding, "usage": USAGE})
    answer, record = routed(picker, PATH, body)

    assert (answer, counts(record), record["completed"]) == (body, (70, 3, 64), True)


def test_a_usage_past_the_bound_is_unknown_and_passes(picker):
    body = encode(TEXT | {"usage": USAGE | {"more": "x" * 5000}})
    answer, record = routed(picker, PATH, body, script(cuts=range(0, len(body), 1000)))

    assert (answer, record["output_tokens"], record["completed"]) == (body, None, True)


@pytest.mark.parametrize("behaviour", [{}, script(cuts=range(30), streamed=True)])
def test_a_rewritten_model_gets_the_clients_name_back(picker, pod, behaviour):
    body = encode({"model": "asked", "prompt": [1, 2], "usage": USAGE})
    headers = {"x-llm-d-model-name-rewrite": "a-longer-canary", **behaviour}
    answer, record = routed(picker, PATH, body, headers)

    assert answer == body
    assert int(pod.requests[-1]["content-length"]) == len(body) + 10
    assert (record["model"], record["output_tokens"]) == ("a-longer-canary", 3)


def test_a_tool_calls_own_model_key_is_left_alone_however_the_answer_is_cut(
    picker, pod, monkeypatch
):
    rng = Random(0)
    for answer, wanted in ANSWERS:
        monkeypatch.setattr(pod, "answer", answer)
        for cuts in [
            (),
            range(max(0, len(answer) - 90), len(answer)),
            rng.sample(range(len(answer)), 15),
        ]:
            plan = script(cuts=cuts, streamed=b"data:" in answer)
            headers = plan | {"x-llm-d-model-name-rewrite": SERVED}
            assert send(picker.port, "/v1/messages", {"model": ASKED}, headers).read() == wanted


@pytest.mark.parametrize(
    ("path", "error", "kind"),
    [
        (PATH, {"error": {"message": "x" * 1500, "type": "BadRequestError"}}, "BadRequestError"),
        (PATH, {"object": "error", "message": "a"}, "unknown"),
        ("/v1/messages", {"type": "error", "error": {"type": "internal_error"}}, "internal_error"),
        ("/v1/responses", {"response": TOOLS, "type": "response.failed"}, "response.failed"),
        (PATH, {"choices": [{"text": 'data: {"error": {}}', "error": {}}]}, None),
    ],
    ids=["vllm", "older vllm", "messages", "responses", "only text"],
)
def test_an_error_in_a_stream_is_logged_however_it_is_cut(picker, path, error, kind):
    for body in (events(error), events(TEXT, TEXT, error) + b"data: [DONE]\n\n"):
        start = body.index(events(error))
        for cuts in [(), range(start, min(start + 100, len(body))), between_events(body)]:
            answer, record = routed(picker, path, body, script(cuts=cuts, streamed=True))

            assert (answer, record.get("error"), record["completed"]) == (body, kind, not kind)


@pytest.mark.parametrize(
    ("body", "plan", "output_tokens"),
    [
        (gzip.compress(PLAIN), {}, 3),
        (gzip.compress(STREAM), {"streamed": True, "cuts": range(0, 100, 7)}, 3),
        (b"", {}, None),
        (gzip.compress(PLAIN), {"status": 400}, None),
        (gzip.compress(PLAIN)[:20] + b"broken" * 9, {}, None),
        (gzip.compress(bytes(20 << 20) + PLAIN), {}, None),
    ],
    ids=["plain", "stream", "empty", "400", "broken", "past the bound"],
)
def test_a_gzip_response_passes_unchanged(picker, body, plan, output_tokens):
    request_id, response = begin(picker, PATH, body, script(content_encoding="gzip", **plan))

    assert (response.read(), response.headers["content-encoding"]) == (body, "gzip")
    record = picker.decision(request_id)
    assert (record["status"], record["completed"]) == (plan.get("status", 200), True)
    assert record["output_tokens"] == output_tokens


def test_a_gzip_request_that_expands_a_thousandfold_is_routed_by_load(picker, pod):
    body = gzip.compress(b'{"model":"m","prompt":"' + b"a" * (100 << 20) + b'"}', 6)
    answer, record = routed(picker, PATH, body, {"content-encoding": "gzip"})

    assert (answer, pod.requests[-1]["content-encoding"]) == (body, "gzip")
    assert (record["status"], record["reason"]) == (200, "unreadable")


@pytest.mark.parametrize("size", [130_000, 5_000_000, 40_000_000])
def test_a_large_upload_cut_inside_characters_passes(picker, size):
    body = encode({"model": "m", "prompt": "a", "user": "日" * (size // 3)})
    pieces = (body[start : start + 65_537] for start in range(0, len(body), 65_537))

    assert send(picker.port, PATH, pieces).read() == body


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_over_the_limit_is_told_the_limit(picker, declared):
    """Like most libraries, this client reads only once it has sent all or failed to."""
    size = 60 << 20
    with socket.create_connection(("127.0.0.1", picker.port), timeout=60) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\n")
        head = (
            b"content-length: %d\r\n\r\n"
            if declared
            else b"transfer-encoding: chunked\r\n\r\n%x\r\n"
        )
        with contextlib.suppress(ConnectionError):
            client.sendall(head % size + bytes(size))
        answer = client.recv(4096)

    assert answer.startswith(b"HTTP/1.1 413")
    assert b"over the limit of 40 MiB" in answer


def test_buffered_bytes_are_capped_and_ordinary_requests_go_on(picker):
    with socket.create_connection(("127.0.0.1", picker.port), timeout=60) as stalled:
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\n")
        stalled.sendall(b"content-length: %d\r\n\r\n" % (40 << 20))
        wait_until(lambda: picker.metric("picker_buffered_bytes") == 40 << 20)
        with send(picker.port, PATH, b"", {"content-length": 10 << 20}) as refused:
            assert (refused.status, refused.headers["retry-after"]) == (503, "1")
            assert json.load(refused)["error"]["type"] == "buffers_full"
        assert send(picker.port, PATH, bytes(1 << 20)).status == 200

    wait_until(lambda: picker.metric("picker_buffered_bytes") == 0)
    assert send(picker.port, PATH, bytes(10 << 20)).status == 200


async def test_2500_held_streams_all_finish(picker, pod):
    request = (
        b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 27\r\nx-script: %s\r\n\r\n"
        b"data: first\n\ndata: [DONE]\n\n" % script(hold_at=13, streamed=True)["x-script"].encode()
    )

    async def hold():
        reader, writer = await asyncio.open_connection("127.0.0.1", picker.port)
        writer.write(request)
        await reader.readuntil(b"data: first")
        return reader, writer

    streams = []
    for _ in range(25):
        streams += await asyncio.gather(*(hold() for _ in range(100)))
    assert picker.metric("picker_requests_in_flight") == 2500
    pod.release.set()
    for reader, writer in streams:
        await reader.readuntil(b"data: [DONE]\n\n\r\n0\r\n\r\n")
        writer.close()

    wait_until(lambda: picker.metric("picker_requests_in_flight") == 0)
