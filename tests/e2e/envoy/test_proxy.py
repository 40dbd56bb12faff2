"""What real Envoy and the picker together do to traffic: as little as they can."""

import contextlib
import gzip
import hashlib
import http.client
import json
import os
import signal
import socket
import subprocess
from pathlib import Path
from random import Random

import aiohttp
import pytest

from tests.support.background import MirrorPod, endpoints, in_background
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.waiting import wait_until

PATH = "/v1/completions"
PROMPT = {"model": "m", "prompt": list(range(4000))}


@pytest.fixture(scope="module")
def pods():
    """Two in the pool, and one outside it."""
    servers = [MirrorPod() for _ in range(3)]
    with in_background(*servers):
        yield servers


@pytest.fixture(scope="module")
def picker(pods, tmp_path_factory):
    flags = ["--endpoints", endpoints(pods[:2]), "--kv-events-port", free_ports(1)[0]]
    with PickerProcess(tmp_path_factory.mktemp("picker"), *flags) as process:
        yield process


@pytest.fixture
def own_picker(tmp_path):
    """A picker and a pod for a test that harms them."""
    pod = MirrorPod()

    def make(*flags):
        pool = [] if "--endpoints-file" in flags else ["--endpoints", pod.endpoint]
        return PickerProcess(tmp_path, *pool, "--kv-events-port", free_ports(1)[0], *flags)

    with in_background(pod):
        yield make, pod


def open_stream(picker):
    response = send(picker.port, PATH, PROMPT, {"x-behave": "stream"})
    assert response.read(13) == b"data: first\n\n"
    return response


def envoy_pid(picker):
    pid = picker.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return next(
        (int(c) for c in children if Path(f"/proc/{c}/comm").read_text() == "envoy\n"), None
    )


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize("size", [1, 62_000, 130_000, 5_000_000, 44_000_000])
def test_bodies_pass_both_ways_byte_for_byte(picker, size):
    body = Random(size).randbytes(size)
    response = send(picker.port, PATH, body)

    assert response.headers["x-sha256"] == hashlib.sha256(body).hexdigest()
    assert response.read() == body


def test_a_chunked_upload_cut_inside_a_character_keeps_its_spelling(picker):
    body = '{ "prompt" : "é\\u00e9 日本" ,"model":"m"}\n'.encode()

    assert send(picker.port, PATH, (bytes([byte]) for byte in body)).read() == body


@pytest.mark.parametrize(
    "head", [b"HTTP/1.0\r\n", b"HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: TLS/1.2\r\n"]
)
def test_older_clients_are_served_and_the_length_is_kept(picker, pods, head):
    with socket.create_connection(("127.0.0.1", picker.port), timeout=30) as client:
        client.sendall(b"POST /v1/completions " + head + b"x-old: 1\r\ncontent-length: 2\r\n\r\n{}")
        assert client.recv(12).endswith(b" 200")

    assert {s.get("content-length") for pod in pods for s in pod.requests if "x-old" in s} == {"2"}


def test_gzip_passes_unchanged_and_its_usage_is_read(picker):
    body = json.dumps({"usage": {"prompt_tokens": 7, "completion_tokens": 3}}).encode()
    answer, record = routed(picker, PATH, body, {"x-behave": "gzip"})

    assert gzip.decompress(answer) == body
    assert record["output_tokens"] == 3


@pytest.mark.parametrize(
    ("path", "body", "kind"),
    [
        ("/v1/embeddings", b'{"model":"m","input":"a"}', "application/json"),
        ("/v1/rerank", b'{"query":"a","documents":["b"]}', "application/json"),
        (
            "/v1/audio/transcriptions",
            b"--b\r\n\r\n\xff\r\n--b--",
            "multipart/form-data; boundary=b",
        ),
        ("/v1/models", None, "application/json"),
        (PATH, b"", "application/json"),
        (PATH, b'{"prompt": "cut', "application/json"),
        (PATH, b"[" * 100_000, "application/json"),
    ],
    ids=["embeddings", "rerank", "audio", "models", "empty", "broken", "nested"],
)
def test_what_cannot_be_read_is_routed_by_load_unchanged(picker, path, body, kind):
    answer, record = routed(picker, path, body, {"content-type": kind})

    assert answer == (body or b"")
    assert (record["status"], record["reason"], record["prefix"]) == (200, "unreadable", None)


async def test_a_websocket_passes(picker):
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{picker.url}/v1/realtime") as ws,
    ):
        for text in ("one", "two" * 50_000):
            await ws.send_str(text)
            assert await ws.receive_str(timeout=30) == text


def test_a_client_cannot_steer_or_speak_for_the_gateway(picker, pods):
    spoofed = {
        "X-Gateway-Destination-Endpoint": pods[2].endpoint,
        "x-envoy-original-dst-host": pods[2].endpoint,
        "x-prefiller-host-port": pods[2].endpoint,
        "x-data-parallel-rank": "1",
        "x-llm-d-inference-objective": "urgent",
        "x-llm-d-inference-fairness-id": "someone-else",
    }
    _, record = routed(picker, PATH, PROMPT, spoofed)
    seen = next(pod for pod in pods if pod.endpoint == record["endpoint"]).requests[-1]

    assert pods[2].requests == []
    assert record["tenant"] is None
    assert not any(name.startswith("x-picker") for name in send(picker.port, PATH, PROMPT).headers)
    assert set(seen.values()).isdisjoint(spoofed.values())


@pytest.mark.parametrize(
    "path",
    [
        "/metrics",
        "/reset_prefix_cache",
        "/v1/load_lora_adapter",
        "/v1/responses/../../metrics",
        "/v1/models/..%2F..%2Fmetrics",
        "/v1/models/%2e%2e/load_lora_adapter",
    ],
)
def test_only_inference_routes_are_forwarded(picker, path):
    response = send(picker.port, path, b"{}")

    assert (response.status, response.headers["x-pod"]) == (404, None)


def test_every_ending_releases_its_request(picker):
    before = len(picker.decisions())
    statuses = [
        routed(picker, PATH, PROMPT, {"x-behave": way})[1]["status"] for way in ("fail", "reset")
    ]
    streams = [open_stream(picker) for _ in range(30)]
    assert picker.metric("picker_requests_in_flight") == 30
    for stream in streams:
        stream.close()

    assert statuses == [500, 503]
    picker.decisions(at_least=before + 32)
    assert picker.metric("picker_requests_in_flight") == 0
    assert "Traceback" not in picker.output()


def test_a_body_over_the_limit_is_413_declared_or_not(own_picker):
    make, pod = own_picker
    with make("--max-body-mb", 1, "--tenant-header", "X-Team") as picker:
        for head in (b"content-length: 1048577\r\n\r\n", b"transfer-encoding: chunked\r\n\r\n"):
            with socket.create_connection(("127.0.0.1", picker.port), timeout=30) as client:
                client.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\n" + head)
                if b"chunked" in head:
                    client.sendall(b"100001\r\n" + bytes(0x100001))
                assert client.recv(12) == b"HTTP/1.1 413"
        assert pod.requests == []
        _, record = routed(picker, PATH, bytes(1 << 20), {"x-team": "blue"})

    assert (record["status"], record["tenant"]) == (200, "blue")


def test_an_empty_pool_is_503_until_the_file_names_a_pod(own_picker, tmp_path):
    make, pod = own_picker
    pool = tmp_path / "pool.txt"
    pool.write_text("# none yet\n")
    with make("--endpoints-file", pool) as picker:
        answer, record = routed(picker, PATH, PROMPT)
        assert (record["status"], record["reason"]) == (503, "rejected")
        assert "pool is empty" in json.loads(answer)["error"]["message"]

        pool.write_text(pod.endpoint)
        wait_until(lambda: send(picker.port, PATH, PROMPT).status == 200)
        pool.write_text("# none again\n")
        wait_until(lambda: pod.endpoint not in picker.admin("/metrics")[1])


def test_sigterm_lets_open_streams_finish_and_then_stops_envoy(own_picker, transport):
    make, pod = own_picker
    with make(transport) as picker:
        stream = open_stream(picker)
        picker.process.terminate()
        wait_until(lambda: picker.admin("/readyz") == (503, "draining\n"))
        assert send(picker.port, PATH, PROMPT).status == 200
        pod.release.set()

        assert stream.read() == b"data: [DONE]\n\n"
        assert picker.process.wait(60) == 0
        assert refuses(picker.port)
        assert [each["completed"] for each in picker.decisions()] == [True, True]


def test_the_second_half_of_a_drain_is_for_open_streams_alone(own_picker):
    make, pod = own_picker
    with make("--drain-timeout", "10s") as picker:
        stream = open_stream(picker)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", picker.port)) as kept:
            kept.connect()
            picker.process.terminate()
            wait_until(lambda: refuses(picker.port))
            kept.request("POST", PATH, b"{}")
            last = kept.getresponse()
            assert (last.read(), last.headers["connection"]) == (b"{}", "close")
        pod.release.set()

        assert stream.read() == b"data: [DONE]\n\n"


def test_a_stream_that_only_a_close_can_end_is_closed(own_picker):
    make, pod = own_picker
    pod.release.set()
    with make() as picker, socket.create_connection(("127.0.0.1", picker.port), 30) as client:
        client.sendall(b"GET /v1/models HTTP/1.0\r\nx-behave: stream\r\n\r\n")

        assert client.makefile("rb").read().endswith(b"data: [DONE]\n\n")


def test_the_drain_waits_for_a_slow_reader(own_picker):
    with own_picker[0]() as picker:
        body = bytes(12_000_000)
        response = send(picker.port, PATH, body)
        picker.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            picker.process.wait(3)

        assert response.read() == body
        assert picker.process.wait(60) == 0


def test_a_stream_that_outlasts_the_drain_is_cut_and_logged(own_picker):
    with own_picker[0]("--drain-timeout", "500ms") as picker, open_stream(picker):
        picker.process.terminate()

        assert picker.process.wait(60) == 1
        assert [each["completed"] for each in picker.decisions()] == [False]


def test_envoy_is_restarted_when_it_dies_and_dies_with_the_picker(own_picker):
    with own_picker[0]("--secure-serving=false") as picker:
        os.kill(envoy_pid(picker), signal.SIGKILL)
        wait_until(lambda: picker.metric("picker_envoy_restarts_total") == 1 and picker.ready())
        assert send(picker.port, PATH, PROMPT).status == 200

        picker.process.kill()
        wait_until(lambda: refuses(picker.port))
