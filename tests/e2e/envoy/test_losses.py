"""Requests that another pod could serve, and answers that must arrive as the pod gave them."""

import json
import resource
import signal
import socket
from pathlib import Path

import pytest

from tests.support.background import endpoints, in_background
from tests.support.envoy import gateway_config, running_envoy
from tests.support.http import routed, send
from tests.support.moody_pod import FIRST, LAST, MoodyPod
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

PATH = "/v1/completions"
PROMPT = {"model": "m", "prompt": list(range(4000))}
STREAM = PROMPT | {"stream": True}


@pytest.fixture
def pool(tmp_path):
    pods = [MoodyPod() for _ in range(4)]
    with in_background(*pods), PickerProcess(tmp_path, "--endpoints", endpoints(pods)) as picker:
        yield picker, {pod.endpoint: pod for pod in pods}


@pytest.fixture(params=["our Envoy", "a gateway"])
def port(request, pool):
    if request.param == "our Envoy":
        yield pool[0].port
    else:
        with running_envoy(gateway_config(pool[0].grpc_port)) as port:
            yield port


def ask(port, body, headers=None, path=PATH):
    with send(port, path, body, headers) as response:
        return response.status, response.read()


def home_of(picker, pods):
    return pods[routed(picker, PATH, STREAM)[1]["endpoint"]]


def was_never_ejected(picker):
    return " is ejected" not in picker.output() and not picker.metric("picker_pod_sick")


def test_errors_inside_streams_are_logged_and_eject_the_pod(pool, port):
    picker, pods = pool
    home = home_of(picker, pods)
    for pod in pods.values():
        pod.mood = "stream-error" if pod is home else "ok"
    answers = [ask(port, STREAM)[1] for _ in range(40)]
    failed = [each for each in picker.decisions(41) if each.get("error")]

    assert 1 <= len(failed) == 40 - answers.count(FIRST + LAST) <= 20
    assert {(r["error"], r["completed"], r["ttft_s"]) for r in failed} == {
        ("InternalServerError", False, None)
    }
    assert picker.metric("picker_responses_total", code="stream_error") == len(failed)
    assert picker.metric("picker_pod_sick", endpoint=home.endpoint) == 1
    assert "private" not in json.dumps(failed) + picker.output()
    home.mood = "ok"
    wait_until(lambda: not picker.metric("picker_pod_sick"))


def test_full_pods_cost_no_request_and_are_not_ejected(pool):
    picker, pods = pool
    home = home_of(picker, pods)
    *full, free = [home, *(pod for pod in pods.values() if pod is not home)]
    for pod in full:
        pod.mood = "full"
    records = [routed(picker, PATH, STREAM)[1] for _ in range(20)]

    assert {(each["status"], each["endpoint"]) for each in records} == {(200, free.endpoint)}
    assert len(home.requests) < 5
    free.mood = "full"
    assert ask(picker.port, STREAM)[0] == 503
    for pod in pods.values():
        pod.mood = "ok"
    wait_until(lambda: not picker.metric("picker_pod_full"))
    assert was_never_ejected(picker)


def test_under_a_gateway_a_full_pod_is_passed_over(pool):
    picker, pods = pool
    home = home_of(picker, pods)
    home.mood = "full"
    with running_envoy(gateway_config(picker.grpc_port)) as port:
        assert ask(port, STREAM)[0] == 503
        wait_until(lambda: picker.metric("picker_pod_full", endpoint=home.endpoint))
        assert {ask(port, STREAM)[0] for _ in range(10)} == {200}
    assert was_never_ejected(picker)


def test_no_client_gets_a_healthy_pod_ejected_or_passed_over(pool, port):
    picker, pods = pool
    home = home_of(picker, pods)
    for body in (PROMPT | {"user": "poison"}, STREAM | {"user": "poison"}, {"n": "too many"}):
        answers = [ask(port, body) for _ in range(15)]
        assert all(code == 500 or b"InternalServerError" in text for code, text in answers)

    assert home_of(picker, pods) is home
    assert was_never_ejected(picker)


def test_envoy_running_out_of_descriptors_ejects_no_pod(pool):
    picker, _ = pool
    children = Path(f"/proc/{picker.process.pid}/task/{picker.process.pid}/children").read_text()
    envoy = next(int(c) for c in children.split() if "envoy" in Path(f"/proc/{c}/comm").read_text())
    routed(picker, PATH, PROMPT)
    head = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 30\r\n\r\n"
    clients = [socket.create_connection(("127.0.0.1", picker.port), 60) for _ in range(12)]
    for client in clients:
        client.sendall(b"GET /nothing HTTP/1.1\r\nhost: a\r\n\r\n")
        assert b"404" in client.recv(4096)  # So Envoy has accepted it.
    limits = resource.prlimit(envoy, resource.RLIMIT_NOFILE)
    resource.prlimit(envoy, resource.RLIMIT_NOFILE, (3, limits[1]))
    statuses = []
    for client in clients:
        client.sendall(head + b'{"stream": true, "a": "held" }')
        statuses.append(client.recv(4096)[9:12])
    resource.prlimit(envoy, resource.RLIMIT_NOFILE, limits)
    for client in clients:
        client.close()

    assert statuses.count(b"503") > 6
    wait_until(lambda: ask(picker.port, PROMPT)[0] == 200)
    assert was_never_ejected(picker)


def test_a_stuck_picker_holds_up_no_answer_and_logs_none_as_cut(pool):
    picker, pods = pool
    held = STREAM | {"user": "held"}
    streams = [send(picker.port, PATH, held, {"x-request-id": "running"}) for _ in range(10)]
    assert {each.read(len(FIRST)) for each in streams} == {FIRST}
    picker.signal_picking(signal.SIGSTOP)
    try:
        padded = STREAM | {"user": "x" * 500_000}
        assert {ask(picker.port, padded) for _ in range(6)} == {(200, FIRST + LAST)}
        for pod in pods.values():
            pod.release.set()
        assert {each.read() for each in streams} == {LAST}
    finally:
        picker.signal_picking(signal.SIGCONT)
    wait_until(lambda: not picker.metric("picker_requests_in_flight"))

    assert [(r["request_id"], r["completed"]) for r in picker.decisions(10)] == [
        ("running", True)
    ] * 10
    assert was_never_ejected(picker)


def test_stored_conversations_outlive_the_picker(tmp_path):
    pods = [MoodyPod("key") for _ in range(4)]
    key, path = {"authorization": "Bearer key"}, "/v1/responses"
    with in_background(*pods):
        for number, pod in enumerate(pods):
            pod.stored |= {f"resp_old_{number}_{turn}" for turn in range(3)}
        stored = sorted(each for pod in pods for each in pod.stored)
        with PickerProcess(tmp_path, "--endpoints", endpoints(pods)) as picker:

            def follow(response_id):
                body = {"input": "and then?", "previous_response_id": response_id}
                return ask(picker.port, body, key, path)[0]

            assert [follow(each) for each in stored[::2]] == [200] * 6
            assert {each["reason"] for each in picker.decisions(6)} == {"stored_response"}
            assert ask(picker.port, None, key, f"{path}/{stored[1]}")[0] == 200
            assert follow("resp_of_no_pod") == 404
            picker.signal_picking(signal.SIGSTOP)
            try:
                assert [follow(each) for each in stored] == [200] * 12
            finally:
                picker.signal_picking(signal.SIGCONT)


def test_no_number_of_headers_gets_an_empty_500(pool):
    picker, _ = pool

    def with_headers(count):
        code, body = ask(picker.port, PROMPT, {f"x-{n}": "a" for n in range(count)})
        return code if code != 431 else json.loads(body)["error"]["type"]

    assert {with_headers(count) for count in range(88, 102)} == {200}
    # The test's pod refuses so many itself.
    assert {with_headers(count) for count in range(985, 1002)} == {400, "headers_too_large"}
