"""What a user of `picker serve --listen` and `picker doctor` sees of real, keyed SGLang servers."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import aiohttp
import pytest

from picker.server.health.pod_calls import Origin, PodCalls
from tests.sglang.record_fixtures import FLAGS, KEY
from tests.sglang.servers import MODEL, call, real_sglang
from tests.support.http import routed
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1800)]

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def servers():
    with real_sglang(1, 16, flags=FLAGS) as servers:
        yield servers


@pytest.fixture(scope="module")
def pool(servers, tmp_path_factory):
    """The flags that name the servers and their key."""
    key_file = tmp_path_factory.mktemp("key") / "key"
    key_file.write_text("pod-key")
    endpoints = ",".join(server.endpoint for server in servers)
    return "--endpoints", endpoints, "--pod-api-key-file", str(key_file)


@pytest.fixture(scope="module")
def picker(pool, tmp_path_factory):
    with PickerProcess(tmp_path_factory.mktemp("picker"), *pool) as picker:
        yield picker


def generation(text, tokens=1, **fields):
    return {"text": text, "sampling_params": {"max_new_tokens": tokens}, **fields}


def doctor(*flags):
    command = [sys.executable, "-m", "picker", "doctor", "--json", "--timeout", "120", *flags]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def test_the_doctor_proves_a_hit_and_advises_in_sglangs_flags(pool):
    found = doctor(*pool)

    assert found["findings"] == []
    assert found["hit"]["cached_tokens"] == found["hit"]["predicted_tokens"] > 100
    shapes = {(pod["engine"], pod["block_size"], pod["cache_tokens"]) for pod in found["pods"]}
    assert shapes == {("sglang", 1, 1024), ("sglang", 16, 1024)}
    assert "--stream-response-default-include-usage" in json.dumps(found["advice"])


def test_the_doctor_knows_the_engine_without_its_key(pool):
    fixes = [each["fix"] for each in doctor(*pool[:2])["findings"] if each["check"] == "no_models"]
    assert ["SGLang's --api-key" in fix for fix in fixes] == [True, True]


@pytest.mark.parametrize("stream", [False, True])
def test_generate_is_routed_by_its_text(picker, stream):
    body = generation(f"Streamed: {stream}. " + "harbour signal " * 20, 2, stream=stream)
    _, first = routed(picker, "/generate", body, KEY)
    _, again = routed(picker, "/generate", body, KEY)

    assert again["endpoint"] == first["endpoint"]
    assert again["predicted_cached_tokens"] == again["cached_tokens"] >= 32
    assert again["output_tokens"] == 2


@pytest.mark.parametrize("path", ["/generate", CHAT])
def test_a_client_needs_the_pods_key_and_cannot_steer(picker, path):
    body = generation("Hi", model=MODEL, messages=[{"role": "user", "content": "Hi"}])
    assert call(picker.url + path, body)[0] == 401
    status, answer = call(picker.url + path, body | {"routed_dp_rank": 0}, KEY)
    assert (status, b"may not set routed_dp_rank" in answer) == (400, True)


def test_a_stored_response_is_followed_up_on_its_pod(picker, pool, tmp_path):
    body = {"model": MODEL, "input": "Name a tide.", "max_output_tokens": 2}
    answer, first = routed(picker, "/v1/responses", body, KEY)
    body["previous_response_id"] = json.loads(answer)["id"]

    with PickerProcess(tmp_path, *pool) as restarted:
        for each in (picker, restarted):
            _, record = routed(each, "/v1/responses", body, KEY)
            assert (record["status"], record["endpoint"]) == (200, first["endpoint"])


def test_tenants_do_not_share_a_cache_on_generate(pool, tmp_path):
    flags = ("--isolate-tenants", "--tenant-header", "x-tenant")
    body = {"input_ids": list(range(500, 560)), "sampling_params": {"max_new_tokens": 1}}
    with PickerProcess(tmp_path, *pool, *flags) as picker:

        def send(tenant):
            return routed(picker, "/generate", body, KEY | {"x-tenant": tenant})[1]

        wait_until(lambda: send("first")["status"] == 200)  # The pods' schema is slow at first.
        records = [send(tenant) for tenant in "abab"]

    assert [record["cached_tokens"] > 0 for record in records] == [False, False, True, True]
    assert all(each["predicted_cached_tokens"] == each["cached_tokens"] for each in records)


def test_the_ejection_probe_passes(servers):
    async def probe(key):
        async with aiohttp.ClientSession() as session:
            pod = SimpleNamespace(name=servers[1].endpoint, models=(MODEL,), rank=None)
            return await PodCalls(session, key).probe(pod, Origin("other"))

    assert [asyncio.run(probe(key)) for key in ("pod-key", None)] == ["passed", "declined"]


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_full_pod_is_not_ejected(picker, path, stream):
    body = generation("Tide", 6, stream=stream)
    if path != "/generate":
        body = {"model": MODEL, "prompt": "Tide", "max_tokens": 6, "stream": stream}
    with ThreadPoolExecutor(24) as threads:
        answers = list(threads.map(lambda _: routed(picker, path, body, KEY), range(24)))

    refused = [record for answer, record in answers if b"queue is full" in answer]
    assert 0 < len(refused) < len(answers)
    assert all(record["status"] == 503 or record.get("error") for record in refused)
    assert "eject" not in picker.output()
