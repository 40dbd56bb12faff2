"""The pods' key, tenants' caches and a full pod, on two real vLLM servers."""

import json

import pytest

from tests.support.background import endpoints
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.real_vllm import MODEL, real_vllm
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

CHAT = "/v1/chat/completions"
PODS_KEY = {"authorization": "Bearer pods-key"}


@pytest.fixture(scope="module")
def servers():
    flags = ("--api-key", "pods-key", "--max-num-queued-reqs", "1")
    with real_vllm(2, flags=flags, env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"}) as servers:
        yield servers


@pytest.fixture
def flags(servers, tmp_path):
    (tmp_path / "pod-key").write_text("pods-key")
    return ["--endpoints", endpoints(servers), "--pod-api-key-file", tmp_path / "pod-key"]


def chat(topic, **fields):
    messages = [{"role": "user", "content": f"{topic}: " + "the tide and the north signal " * 25}]
    return {"model": MODEL, "messages": messages, "max_tokens": 1} | fields


def status(port, path, body, headers=None):
    with send(port, path, body, headers) as response:
        response.read()
        return response.status


def port_of(endpoint):
    return int(endpoint.rpartition(":")[2])


def test_the_routes_that_vllm_leaves_open_need_its_key_here(servers, tmp_path):
    with PickerProcess(tmp_path, "--endpoints", endpoints(servers)) as picker:
        for path in ("/invocations", "/tokenize"):
            assert status(port_of(servers[0].endpoint), path, chat("open")) == 200
            assert status(picker.port, path, chat("open")) == 401
            assert status(picker.port, path, chat("open"), PODS_KEY) == 200
        assert status(picker.port, "/health", None) == 200


def test_a_second_tenant_hits_nothing_of_the_firsts(servers, flags, tmp_path):
    (tmp_path / "keys").write_text("key-a tenant=a\nkey-b tenant=b\n")
    flags[1] = servers[0].endpoint
    flags += ["--api-keys-file", tmp_path / "keys", "--isolate-tenants"]
    with PickerProcess(tmp_path, *flags) as picker:
        for path in (CHAT, "/v1/messages"):
            hits = [
                routed(picker, path, chat(path), {"x-api-key": key})[1]["cached_tokens"] or 0
                for key in ("key-a", "key-b", "key-a")
            ]
            assert hits[1] == 0 < hits[2] - hits[0], path


def test_a_full_pods_request_goes_to_the_other(flags, tmp_path):
    with PickerProcess(tmp_path, *flags) as picker:
        home = routed(picker, CHAT, chat("full"), PODS_KEY)[1]["endpoint"]
        long_answer = chat("other", stream=True, max_tokens=700, ignore_eos=True)
        # Sent past the picker, which can only learn of it from the 503.
        with send(port_of(home), CHAT, long_answer, PODS_KEY) as occupant:
            assert occupant.read(5) == b"data:"
            assert status(port_of(home), CHAT, chat("full"), PODS_KEY) == 503
            _, record = routed(picker, CHAT, chat("full"), PODS_KEY)

            assert record["status"] == 200
            assert record["candidates"][0]["endpoint"] == home != record["endpoint"]
            wait_until(lambda: picker.metric("picker_pod_full", endpoint=home))
        wait_until(lambda: not picker.metric("picker_pod_full"))
        assert " is ejected" not in picker.output()


def test_stored_conversations_outlive_the_picker(flags, tmp_path):
    def turn(picker, **fields):
        body = {"model": MODEL, "input": "Hello", "max_output_tokens": 16} | fields
        answer, record = routed(picker, "/v1/responses", body, PODS_KEY)
        assert record["status"] == 200
        return json.loads(answer)["id"], record["endpoint"]

    with PickerProcess(tmp_path, *flags, "--policy", "round-robin") as picker:
        homes = dict(turn(picker) for _ in range(4))
    with PickerProcess(tmp_path, *flags) as picker:
        assert {each: turn(picker, previous_response_id=each)[1] for each in homes} == homes
    assert len(set(homes.values())) == 2
