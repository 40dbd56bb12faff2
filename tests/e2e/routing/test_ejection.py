"""Pods that fail fast or hang, through real Envoy."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def stack(tmp_path_factory, tokenizer):
    pods, folder = [pod(), pod()], tmp_path_factory.mktemp("sick")
    with (
        in_background(*pods) as run,
        PickerProcess(folder, "--endpoints", endpoints(pods), "--tokenizer", tokenizer) as picker,
    ):

        async def switch(endpoint, fault):
            for each in pods:
                if endpoint in (each.endpoint, None):
                    each.switch(requests=fault)

        yield picker, lambda fault, endpoint=None: run(switch(endpoint, fault))


def status(picker, body):
    with send(picker.port, CHAT, body) as response:
        response.read()
        return response.status


def test_a_pod_that_fails_fast_is_ejected_and_probed_back_in(stack):
    (picker, switch), body = stack, chat(words("fails"))
    home = routed(picker, CHAT, body)[1]["endpoint"]
    switch("fail", home)
    wait_until(lambda: status(picker, body) == 200)
    assert [status(picker, body) for _ in range(5)] == [200] * 5
    assert picker.metric("picker_pod_sick", endpoint=home) == picker.metric("picker_pod_sick") == 1

    switch("ok")
    wait_until(lambda: not picker.metric("picker_pod_sick"))
    assert routed(picker, CHAT, body)[1]["pool_size"] == 2


def test_a_pod_that_hangs_is_ejected_and_probed_back_in(stack):
    (picker, switch), body = stack, chat(words("hangs"))
    home = routed(picker, CHAT, body)[1]["endpoint"]
    switch("hang", home)
    with ThreadPoolExecutor() as threads:
        try:
            held = threads.submit(status, picker, body)
            wait_until(lambda: picker.metric("picker_pod_sick", endpoint=home))
            assert routed(picker, CHAT, body)[1]["endpoint"] != home
        finally:
            switch("ok")
        assert held.result() == 200
    wait_until(lambda: not picker.metric("picker_pod_sick"))


def test_a_client_hears_at_once_that_its_pod_died_in_mid_stream(tmp_path):
    slow, body = pod(time_scale=1), chat("hello", stream=True, max_tokens=50_000, ignore_eos=True)
    with (
        in_background(slow) as run,
        PickerProcess(tmp_path, "--endpoints", slow.endpoint) as picker,
        # Kept alive, so the client waits for Envoy to close it.
        closing(http.client.HTTPConnection("127.0.0.1", picker.port, timeout=30)) as connection,
    ):
        connection.request("POST", CHAT, json.dumps(body), {"content-type": "application/json"})
        response = connection.getresponse()
        assert response.read(5) == b"data:"
        run(slow.stop())
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            response.read()


def test_with_every_pod_sick_requests_still_reach_the_pods(stack):
    (picker, switch), body = stack, chat(words("all"))
    switch("fail")
    assert [status(picker, body) for _ in range(10)] == [500] * 10  # theirs, not our 503
    wait_until(lambda: status(picker, body) == 500 and picker.metric("picker_pod_sick") == 2)

    switch("ok")
    assert status(picker, body) == 200
    wait_until(lambda: not picker.metric("picker_pod_sick"))
