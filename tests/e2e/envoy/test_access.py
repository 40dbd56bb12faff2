"""Who gets through our Envoy, and what they may ask of a pod, with the picker and without it."""

import contextlib
import gzip
import http.client
import json
import shutil
import signal
import socket
import ssl
import subprocess
import sys

import pytest

from picker.envoy.folder import private_folder
from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, words
from tests.support.chats import pod as simulated_pod
from tests.support.envoy import gateway_config, printed_config, running_envoy
from tests.support.http import routed, send
from tests.support.moody_pod import MoodyPod
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.real_parts.certificates import certificate
from tests.support.waiting import wait_until

PATH = "/v1/completions"
PROMPT = {"model": "m", "prompt": [1, 2, 3]}
OPEN_IN_VLLM = ["/invocations", "/tokenize", "/pooling", "/score", "/rerank", "/classify"]
TRANSFER = b'{"prompt": "a", "kv_transfer_params": {"remote_host": "127.0.0.1"}}'
STEERING = {
    "plain": TRANSFER,
    "escaped": TRANSFER.replace(b"kv_", rb"\u006bv\u005F"),
    "utf-16": TRANSFER.decode().encode("utf-16"),
    "with NaN": TRANSFER.replace(b'"a"', b"NaN"),
    "the last of two": b'{"kv_transfer_params": null, ' + TRANSFER[1:],
    "encoder cache": TRANSFER.replace(b"kv_", b"ec_"),
}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def status(port, path=PATH, body=PROMPT, headers=None, method=None):
    with send(port, path, body, headers, method) as response:
        response.read()
        return response.status


@contextlib.contextmanager
def away(picker):
    picker.signal_picking(signal.SIGSTOP)
    try:
        yield
    finally:
        picker.signal_picking(signal.SIGCONT)
        sent = picker.metric("picker_requests_total")

        def is_back():
            status(picker.port, "/v1/models", None, bearer("key-a"))
            return picker.metric("picker_requests_total") > sent + 20

        wait_until(is_back)


@contextlib.contextmanager
def present(_):
    yield


BOTH_WAYS = pytest.mark.parametrize("picker_is", [present, away])


@pytest.fixture(scope="module")
def keyed_pods(tmp_path_factory):
    """The picker is not told that they have a key."""
    pods = [MoodyPod("pods-key"), MoodyPod("pods-key")]
    with in_background(*pods):
        flags = ["--endpoints", endpoints(pods), "--priorities", "batch=-1"]
        with PickerProcess(tmp_path_factory.mktemp("keyed"), *flags) as picker:
            yield picker, pods


def received(pods):
    return [body for pod in pods for body in pod.bodies if body]


@BOTH_WAYS
def test_the_pods_key_guards_every_route_but_health(keyed_pods, picker_is):
    picker, pods = keyed_pods
    before = len(received(pods))
    with picker_is(picker):
        for headers in ({}, bearer("wrong"), {"upgrade": "websocket"}):
            assert {status(picker.port, path, PROMPT, headers) for path in OPEN_IN_VLLM} == {401}
        assert status(picker.port, "/version", None) == 401
        assert len(received(pods)) == before

        assert status(picker.port, "/health", None) == 200
        right = bearer("pods-key")
        assert {status(picker.port, path, PROMPT, right) for path in OPEN_IN_VLLM} == {200}


def test_a_pod_with_no_key_does_not_vouch_for_one_that_has(tmp_path):
    unkeyed, keyed = pods = MoodyPod(), MoodyPod("pods-key")
    with in_background(*pods), PickerProcess(tmp_path, "--endpoints", endpoints(pods)) as picker:
        unkeyed.mood = "full"
        assert 200 not in {status(picker.port, "/invocations") for _ in range(6)}
    assert keyed.bodies == []


def test_dead_and_hung_pods_do_not_fail_the_check_of_a_key(tmp_path):
    with in_background(pod := MoodyPod()), socket.create_server(("127.0.0.1", 0)) as hung:
        others = [f"127.0.0.1:{port}" for port in (hung.getsockname()[1], *free_ports(1))]
        with PickerProcess(tmp_path, "--endpoints", ",".join([pod.endpoint, *others])) as picker:
            assert {status(picker.port, "/tokenize") for _ in range(3)} == {200}


@BOTH_WAYS
def test_no_body_makes_a_pod_dial_a_host(keyed_pods, picker_is):
    (picker, pods), key = keyed_pods, bearer("pods-key")
    before = len(received(pods))
    with picker_is(picker):
        for name, body in STEERING.items():
            assert status(picker.port, PATH, body, key) == 400, name
        assert status(picker.port, "/invocations", TRANSFER, key) == 400
        for header in ({"upgrade": "websocket"}, {"content-encoding": "br"}):
            assert status(picker.port, PATH, TRANSFER, key | header) in (400, 503)
        tunnel = key | {"upgrade": "websocket", "connection": "upgrade"}
        assert status(picker.port, PATH, TRANSFER, tunnel) == 403
        assert len(received(pods)) == before

        harmless = {"prompt": 'about "kv_transfer_params": {"a": 1}', "kv_transfer_params": None}
        assert status(picker.port, PATH, harmless, key) == 200


def test_under_a_gateway_too_unless_clients_are_trusted(keyed_pods, tmp_path):
    (picker, pods), key = keyed_pods, bearer("pods-key")
    with running_envoy(gateway_config(picker.grpc_port)) as port:
        assert {status(port, PATH, body, key) for body in STEERING.values()} == {400}
    flags = ["--endpoints", endpoints(pods), "--trust-client-headers"]
    with PickerProcess(tmp_path, *flags) as trusting:
        assert status(trusting.port, PATH, TRANSFER, key) == 200
    assert TRANSFER in received(pods)


@BOTH_WAYS
def test_no_client_outranks_the_operators_priorities(keyed_pods, picker_is):
    picker, pods = keyed_pods
    headers = bearer("pods-key") | {"X-Vllm-Priority": "-9"}
    with picker_is(picker), send(picker.port, PATH, {"priority": -9}, headers) as response:
        pod = next(each for each in pods if each.endpoint == response.headers["x-pod"])
        # The engine goes by the header where there is one.
        header = pod.requests[-1].get("x-vllm-priority")
        assert int(header or json.loads(pod.bodies[-1])["priority"]) == 0
        assert status(picker.port, "/score", {"priority": -9}, headers) == (
            503 if picker_is is away else 200
        )

        assert status(picker.port, PATH, {"priority": 10}, headers) == 200
        (lowered,) = [each for each in pods if each.bodies[-1:] == [b'{"priority": 10}']]
        assert "x-vllm-priority" not in lowered.requests[-1]
        lowered.bodies.append(b"")


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    folder, pod = tmp_path_factory.mktemp("tenants"), MoodyPod("pods%key")
    (folder / "pod-key").write_text("pods%key")
    (folder / "keys").write_text("key-a tenant=a objective=batch\nkey-b tenant=b\nkey-none\n")
    flags = ["--api-keys-file", folder / "keys", "--pod-api-key-file", folder / "pod-key"]
    flags += ["--priorities", "batch=-1", "--queue-budget", 10, "--config", folder / "config"]
    (folder / "config").write_text("isolate-tenants: false")
    with in_background(pod), PickerProcess(folder, "--endpoints", pod.endpoint, *flags) as picker:
        yield picker, pod, folder


@BOTH_WAYS
def test_only_a_listed_key_gets_in_and_the_pod_sees_its_own(tenants, picker_is):
    picker, pod, _ = tenants
    with picker_is(picker):
        for headers in ({}, bearer("wrong"), bearer("pods%key"), {"x-picker-client": "tenant=a"}):
            for path, body in ((PATH, PROMPT), ("/invocations", PROMPT), ("/v1/models", None)):
                with send(picker.port, path, body, headers) as response:
                    assert response.status == 401
                    assert json.load(response)["error"]["type"] == "invalid_api_key"
        assert status(picker.port, "/health", None) == 200
        for headers in (bearer("key-a"), {"x-api-key": "key-a"}, {"authorization": "bearer key-a"}):
            assert status(picker.port, "/invocations", PROMPT, headers) == 200
            assert pod.requests[-1].getall("authorization") == ["Bearer pods%key"]
            assert not {"x-api-key", "x-picker-client"} & {*map(str.lower, pod.requests[-1])}


def test_a_client_with_no_key_takes_no_room_from_the_others(tenants):
    picker, *_ = tenants
    with socket.create_connection(("127.0.0.1", picker.port), timeout=60) as stalled:
        stalled.sendall(b"POST /health HTTP/1.1\r\nhost: a\r\ncontent-length: 33554432\r\n\r\n")
        routed(picker, PATH, PROMPT, bearer("key-a"))
        assert picker.metric("picker_buffered_bytes") == 0


def test_a_picker_that_lacks_the_keys_does_not_open_an_envoy_that_was_given_them(tmp_path):
    (tmp_path / "keys").write_text("key-a")
    with in_background(pod := MoodyPod()), private_folder() as shared:
        flags = ["--endpoints", pod.endpoint, "--envoy-dir", shared]
        with running_envoy(printed_config(*flags, "--api-keys-file", tmp_path / "keys")) as port:
            # The key gets past the check, but Envoy knows no pod yet.
            assert (status(port), status(port, headers=bearer("key-a"))) == (401, 503)
            with PickerProcess(tmp_path, *flags, listen=False):
                wait_until(lambda: status(port, headers=bearer("key-a")) == 401)
                assert status(port) == 401


def test_the_key_names_the_tenant_and_the_objective(tenants):
    picker, *_ = tenants
    spoofed = {"x-picker-client": "tenant=b", "x-llm-d-inference-fairness-id": "b"}
    records = [routed(picker, PATH, PROMPT, bearer(k) | spoofed)[1] for k in ("key-a", "key-none")]

    assert [(each["tenant"], each["priority"]) for each in records] == [("a", -1), (None, 0)]
    assert "key-a" not in picker.output() + picker.admin("/status")[1] + json.dumps(records)


def test_keys_follow_their_file_and_a_bad_file_changes_nothing(tenants):
    picker, _, folder = tenants
    before = (folder / "keys").read_text()
    (folder / "keys").write_text("key-c tenant=c\n")
    wait_until(lambda: status(picker.port, headers=bearer("key-c")) == 200)
    assert status(picker.port, headers=bearer("key-a")) == 401

    (folder / "keys").write_text("key-d tennant=d\n")
    wait_until(lambda: "line 1: only tenant=NAME" in picker.output())
    assert status(picker.port, headers=bearer("key-c")) == 200

    (folder / "keys").write_text("# all revoked\n")
    wait_until(lambda: status(picker.port, headers=bearer("key-c")) == 401)
    (folder / "keys").write_text(before)
    wait_until(lambda: status(picker.port, headers=bearer("key-a")) == 200)


@pytest.fixture
def isolated(tenants):
    picker, pod, folder = tenants
    (folder / "config").write_text("isolate-tenants: true")
    wait_until(lambda: status(picker.port, headers=bearer("key-none")) == 403)
    wait_until(lambda: status(picker.port, headers=bearer("key-a")) == 200)
    pod.bodies.clear()
    return picker, pod


def test_an_isolated_request_is_salted_or_refused(isolated):
    (picker, pod), key = isolated, bearer("key-a")
    plain = json.dumps(PROMPT).encode()
    wide = b'{"prompt":"a",%s"z":0}' % b"".join(b'"k%d":0,' % n for n in range(2_000_000))
    assert status(picker.port, PATH, plain, key) == 200
    assert (
        status(picker.port, PATH, gzip.compress(plain), key | {"content-encoding": "gzip"}) == 200
    )
    assert "content-encoding" not in pod.requests[-1]
    assert status(picker.port, PATH, wide, key) == 200
    assert len({json.loads(b"{" + body[-48:])["cache_salt"] for body in pod.bodies}) == 1

    assert status(picker.port, PATH, plain, bearer("key-none")) == 403
    assert status(picker.port, PATH, b"\x1b\x00brotli", key | {"content-encoding": "br"}) == 400
    assert status(picker.port, "/v1/audio/transcriptions", b"--b\r\n", key) == 400
    tunnel = key | {"upgrade": "websocket", "connection": "upgrade"}
    assert status(picker.port, "/v1/realtime", None, tunnel) == 400
    with away(picker):
        with send(picker.port, PATH, plain, key) as response:
            assert (response.status, response.headers["retry-after"]) == (503, "1")
        assert status(picker.port, "/v1/models", None, key) == 200
    assert len(received([pod])) == 3


def test_with_a_tenant_header_nothing_passes_unsalted(tmp_path):
    pod, team, plain = MoodyPod(), {"x-team": "a"}, json.dumps(PROMPT).encode()
    zipped, bomb = gzip.compress(plain), gzip.compress(b'{"prompt":"%s"}' % (b"a" * 3_000_000))
    flags = ["--isolate-tenants", "--tenant-header", "x-team"]
    with in_background(pod), PickerProcess(tmp_path, "--endpoints", pod.endpoint, *flags) as picker:
        assert status(picker.port, PATH, zipped, team | {"content-encoding": "gzip"}) == 200
        assert status(picker.port, PATH, bomb, team | {"content-encoding": "gzip"}) == 400
        assert status(picker.port, PATH, plain) == 403
        with away(picker):
            assert status(picker.port, PATH, plain, team) == 503

    assert ["cache_salt" in json.loads(body) for body in received([pod])] == [True]


def test_a_pod_that_would_ignore_the_salt_does_not_get_the_request(tmp_path):
    def schema(*fields):
        body = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/M"}}}}
        return {
            "paths": {"/v1/messages": {"post": {"requestBody": body}}},
            "components": {"schemas": {"M": {"properties": dict.fromkeys(fields, {})}}},  # noqa: RUF024
        }

    old, new = pods = MoodyPod(), MoodyPod()
    old.schema, new.schema = schema("model"), schema("model", "cache_salt")
    pool, tenant = tmp_path / "pool", {"x-team": "a"}
    flags = ["--endpoints-file", pool, "--isolate-tenants", "--tenant-header", "x-team"]
    with in_background(*pods):
        pool.write_text(endpoints(pods))
        with PickerProcess(tmp_path, *flags) as picker:
            assert {status(picker.port, "/v1/messages", PROMPT, tenant) for _ in range(6)} == {200}
            pool.write_text(old.endpoint)
            wait_until(lambda: picker.metric("picker_pods") == 1)
            assert status(picker.port, "/v1/messages", PROMPT, tenant) == 503
    assert old.bodies == []


def test_tenants_named_by_their_keys_share_no_cache(tmp_path, tokenizer):
    pod, body = simulated_pod(), chat(words("the same for all"))
    (tmp_path / "keys").write_text("key-a tenant=a\nkey-b tenant=b\n")
    flags = ["--api-keys-file", tmp_path / "keys", "--isolate-tenants", "--tokenizer", tokenizer]
    with in_background(pod), PickerProcess(tmp_path, "--endpoints", pod.endpoint, *flags) as picker:
        keys = ("key-a", "key-b", "key-a")
        hits = [routed(picker, CHAT, body, bearer(key))[1]["cached_tokens"] for key in keys]

    assert hits[:2] == [0, 0]
    assert hits[2] > 1900


@pytest.mark.parametrize(
    ("command", "keys", "cause"),
    [
        ("serve --listen 127.0.0.1:1 --isolate-tenants", "", "cannot tell tenants apart"),
        ("envoy-config --isolate-tenants", "", "cannot tell tenants apart"),
        ("serve --shadow --isolate-tenants", "", "--shadow"),
        ("serve --listen 127.0.0.1:1 --isolate-tenants --api-keys-file keys", "k", "tenant=NAME"),
        ("serve --listen 127.0.0.1:1 --api-keys-file keys", "# none", "holds no key"),
        ("serve --api-keys-file keys", "k", "add --listen or --envoy-dir"),
        ("envoy-config --listen-cert-path .", "", "--listen-cert-path: cannot read"),
    ],
)
def test_a_setup_that_cannot_keep_its_promise_does_not_start(tmp_path, command, keys, cause):
    (tmp_path / "keys").write_text(keys)
    arguments = [sys.executable, "-m", "picker", *command.split(), "--endpoints", "127.0.0.1:2"]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_clients_are_served_over_tls_and_the_certificate_rotates(tmp_path):
    authorities = [certificate(tmp_path, name) for name in ("old-ca", "new-ca")]
    live, new = (certificate(tmp_path, f"by-{each.name}", each) for each in authorities)

    def trusting(authority):
        context = ssl.create_default_context(cafile=authority / "tls.crt")
        client = http.client.HTTPSConnection("localhost", picker.port, timeout=60, context=context)
        with contextlib.closing(client), contextlib.suppress(ssl.SSLError):
            client.request("POST", PATH, json.dumps(PROMPT))
            return client.getresponse().status

    pod, flags = MoodyPod(), ["--listen-cert-path", live]
    with in_background(pod), PickerProcess(tmp_path, "--endpoints", pod.endpoint, *flags) as picker:
        assert list(map(trusting, authorities)) == [200, None]
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            status(picker.port)
        shutil.copytree(new, live, dirs_exist_ok=True)
        wait_until(lambda: trusting(authorities[1]) == 200)
