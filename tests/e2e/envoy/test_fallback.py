"""What our own Envoy does when a pod or the picker fails."""

import collections
import contextlib
import http.client
import json
import os
import signal
import socket
import time

import pytest

from picker.envoy.folder import private_folder
from picker.extproc.names import ATTEMPTS
from tests.support.background import MirrorPod, endpoints, in_background
from tests.support.envoy import connection_manager, gateway_config, printed_config, running_envoy
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.waiting import wait_until

PATH = "/v1/completions"
PROMPT = {"model": "m", "prompt": list(range(4000))}
FIRST, LAST = b"data: first\n\n", b"data: [DONE]\n\n"
SPOOFED = [
    *("x-gateway-destination-endpoint", "x-envoy-original-dst-host", "x-prefiller-host-port"),
    *("x-data-parallel-rank", "x-llm-d-inference-objective", "x-gateway-inference-objective"),
    *("x-llm-d-inference-fairness-id", "x-llm-d-model-name-rewrite", "x-envoy-retry-on"),
]


@pytest.fixture
def pods():
    servers = [MirrorPod() for _ in range(4)]
    with in_background(*servers) as run:
        for server in servers:
            server.die = lambda server=server: run(server.stop())
        yield servers


@pytest.fixture
def shared():
    with private_folder() as folder:
        yield folder


def new_picker(folder, *flags, listen=False):
    return PickerProcess(folder, "--kv-events-port", free_ports(1)[0], *flags, listen=listen)


def open_stream(port):
    response = send(port, PATH, b"{}", {"x-behave": "stream"})
    assert response.read(len(FIRST)) == FIRST
    return response


def finishes(stream):
    with stream, contextlib.suppress(http.client.IncompleteRead, ConnectionError):
        return stream.read() == LAST
    return False


def served_by(port):
    with send(port, PATH, PROMPT) as response:
        assert (response.status, json.load(response)) == (200, PROMPT)
        return response.headers["x-pod"]


def wait_for_picks(picker, port):
    wait_until(lambda: send(port, PATH, PROMPT).read() and picker.metric("picker_requests_total"))


def assert_spoofing_fails(port, pool, outsider):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.putrequest("POST", PATH)
        for name in SPOOFED:
            for spelling in (name, name.title(), name.upper()):
                client.putheader(spelling, outsider.endpoint)
        client.putheader("content-length", "2")
        client.endheaders(b"{}")
        response = client.getresponse()
        assert (response.status, response.read()) == (200, b"{}")
    assert outsider.requests == []
    assert not any(name in seen for pod in pool for seen in pod.requests for name in SPOOFED)


def test_a_refused_connection_is_retried_and_the_pod_that_served_is_charged(pods, tmp_path):
    pool = {pod.endpoint: pod for pod in pods}
    with new_picker(tmp_path, "--endpoints", endpoints(pods), listen=True) as picker:
        _, reset = routed(picker, PATH, PROMPT, {"x-behave": "reset"})
        _, failed = routed(picker, PATH, PROMPT, {"x-behave": "fail"})
        assert sum(len(pod.requests) for pod in pods) == 2  # Neither was sent again.
        assert (reset["status"], reset["refusal"]) == (503, "pod_reset")
        assert (failed["status"], failed.get("refusal")) == (500, None)

        # A scrape can notice a death before the next pick does, and then nothing is retried.
        while len(pool) > 1 and not picker.metric("picker_retries_total"):
            pool.pop(routed(picker, PATH, PROMPT)[1]["endpoint"]).die()
            headers = {"x-behave": "stream", "x-request-id": f"left {len(pool)}"}
            with send(picker.port, PATH, PROMPT, headers) as stream:
                taker = stream.headers["x-pod"]
                assert picker.metric("picker_requests_in_flight", endpoint=taker) == 1
                assert picker.metric("picker_requests_in_flight") == 1
            assert picker.decision(headers["x-request-id"])["endpoint"] == taker
        assert picker.metric("picker_retries_total") == 1

        for pod in pool.values():
            pod.die()
        answer, record = routed(picker, PATH, PROMPT)
        assert json.loads(answer)["error"]["type"] == record["refusal"] == "pod_unreachable"
        wait_until(lambda: picker.metric("picker_requests_in_flight") == 0)


def test_an_envoy_that_is_too_old_is_refused(tmp_path, monkeypatch):
    older = tmp_path / "envoy"
    older.write_text('#!/bin/sh\necho "envoy  version: 0a1/1.36.4/Clean/RELEASE"\n')
    older.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    with pytest.raises(AssertionError, match=r"is Envoy 1\.36, and the oldest that works is 1\.37"):
        new_picker(tmp_path, "--endpoints", "127.0.0.1:1", listen=True).__enter__()


def test_while_the_picker_is_stuck_or_dead_requests_go_to_its_last_list(pods, shared, tmp_path):
    first, second, prefiller, outsider = pods
    pool = tmp_path / "pool.txt"
    pool.write_text(first.endpoint)
    flags = ["--endpoints-file", pool, "--envoy-dir", shared]
    with running_envoy(printed_config(*flags)) as port:
        with send(port, PATH, PROMPT) as early:
            assert (early.status, json.load(early)["error"]["type"]) == (503, "no_endpoints")
        with new_picker(tmp_path, *flags) as picker:
            wait_for_picks(picker, port)
            assert_spoofing_fails(port, pods, outsider)
            streams = [open_stream(port) for _ in range(20)]
            dead = f"127.0.0.1:{free_ports(1)[0]}"
            lines = [first.endpoint, second.endpoint, dead, f"{prefiller.endpoint} role=prefill"]
            pool.write_text("\n".join(lines))
            wait_until(lambda: second.endpoint in picker.admin("/metrics")[1])

            for harm in (signal.SIGSTOP, signal.SIGKILL):
                picker.process.send_signal(harm)
                assert {served_by(port) for _ in range(20)} <= {first.endpoint, second.endpoint}
                assert_spoofing_fails(port, pods, outsider)
            later = [open_stream(port) for _ in range(40)]
            shares = collections.Counter(each.headers["x-pod"] for each in later)
            assert min(shares[first.endpoint], shares[second.endpoint]) >= 10

        for pod in pods:
            pod.release.set()
        assert all(map(finishes, streams + later))
        with new_picker(tmp_path, *flags) as restarted:
            wait_for_picks(restarted, port)


@pytest.mark.parametrize("shadow", ["true", "false"])
def test_with_no_picker_the_printed_pods_serve_and_no_header_steers(pods, shadow):
    flags = ["--endpoints", endpoints(pods[:3]), "--grpc-port", free_ports(1)[0]]
    with running_envoy(printed_config(f"--shadow={shadow}", *flags)) as port:
        assert_spoofing_fails(port, pods, pods[3])


def test_envoys_memory_is_capped_though_uploads_declare_no_length(pods):
    flags = ["--endpoints", pods[0].endpoint, "--grpc-port", free_ports(1)[0]]
    head = (
        b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\nffffff\r\n"
    )
    with running_envoy(printed_config("--envoy-memory-mb", 64, *flags)) as port:
        with contextlib.ExitStack() as uploads:
            for _ in range(100):
                if (answer := send(port, "/v1/models")).status != 200:
                    break
                client = uploads.enter_context(socket.create_connection(("127.0.0.1", port), 60))
                with contextlib.suppress(ConnectionError):
                    client.sendall(head + bytes(1 << 20))
                time.sleep(0.02)  # Envoy checks its heap ten times a second.
            assert (answer.status, json.load(answer)["error"]["type"]) == (503, "buffers_full")
        wait_until(lambda: send(port, "/v1/models").status == 200)


@pytest.mark.parametrize("harm", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "crash"])
def test_what_a_stop_and_a_crash_lose_in_each_body_mode(pods, shared, tmp_path, harm):
    flags = ["--endpoints", pods[0].endpoint, "--envoy-dir", shared]
    with contextlib.ExitStack() as stack:
        picker = stack.enter_context(new_picker(tmp_path, *flags))
        configs = {"our own": printed_config(*flags)}
        for upload, mode in [("FULL_DUPLEX_STREAMED",) * 2, ("BUFFERED", "STREAMED")]:
            configs[mode] = config = gateway_config(picker.grpc_port)
            gateway = connection_manager(config)["http_filters"][0]["typed_config"]
            gateway["failure_mode_allow"] = True
            gateway["processing_mode"] |= {"request_body_mode": upload, "response_body_mode": mode}
        ports = {name: stack.enter_context(running_envoy(each)) for name, each in configs.items()}
        streams = {name: [open_stream(port) for _ in range(100)] for name, port in ports.items()}
        assert picker.metric("picker_requests_in_flight") == 300

        picker.process.send_signal(harm)
        wait_until(lambda: not picker.ready())
        assert served_by(ports["our own"]) == pods[0].endpoint
        pods[0].release.set()
        finished = {name: sum(map(finishes, each)) for name, each in streams.items()}

    duplex = 100 if harm == signal.SIGTERM else 0
    assert finished == {"our own": 100, "STREAMED": 100, "FULL_DUPLEX_STREAMED": duplex}


def test_steady_traffic_through_an_envoy_apart_does_not_prolong_a_drain(pods, shared, tmp_path):
    flags = ["--endpoints", pods[0].endpoint, "--envoy-dir", shared]
    with running_envoy(printed_config(*flags)) as port, new_picker(tmp_path, *flags) as picker:
        wait_for_picks(picker, port)
        picker.process.terminate()
        wait_until(lambda: served_by(port) and picker.process.poll() is not None)

        assert picker.process.returncode == 0


def test_envoy_forgets_an_address_in_minutes_but_never_under_an_open_stream(pods, shared, tmp_path):
    flags = ["--endpoints", pods[0].endpoint, "--envoy-dir", shared]
    config, (admin_port,) = printed_config(*flags), free_ports(1)
    config["admin"] = {
        "address": {"socket_address": {"address": "127.0.0.1", "port_value": admin_port}}
    }
    for cluster in config["static_resources"]["clusters"]:
        if cluster.get("type") == "ORIGINAL_DST":
            assert int(cluster["cleanup_interval"].removesuffix("s")) <= 60
            cluster["cleanup_interval"] = "0.1s"

    def dialled_addresses():
        with send(admin_port, "/clusters") as page:
            lines = [line.split("::") for line in page.read().decode().splitlines()]
        return {parts[1] for parts in lines if parts[0] in ATTEMPTS and parts[2] == "cx_active"}

    with running_envoy(config) as port, new_picker(tmp_path, *flags) as picker:
        wait_for_picks(picker, port)
        stream = open_stream(port)
        time.sleep(0.5)
        assert dialled_addresses() == {pods[0].endpoint}
        pods[0].release.set()
        assert finishes(stream)
        pods[0].die()
        wait_until(lambda: not dialled_addresses())
