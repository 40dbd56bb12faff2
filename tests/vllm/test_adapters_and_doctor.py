"""LoRA adapters and `picker doctor`, on two real vLLM servers."""

import json
import time

import pytest

from tests.doctor.test_command import about, checks, diagnose
from tests.support.background import endpoints
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.real_vllm import BLOCK_SIZE, MODEL, real_vllm
from tests.support.waiting import wait_until
from tests.vllm.adapters import write_adapter

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Each has adapters x and y, loaded in an order that gives them other numeric ids."""
    flags = ("--enable-lora", "--max-loras", "3", "--max-lora-rank", "8", "--dtype", "bfloat16")
    folder = tmp_path_factory.mktemp("adapters")
    paths = {name: write_adapter(folder / name, seed) for seed, name in enumerate("xy")}
    with real_vllm(2, flags=flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as servers:
        for server, order in zip(servers, ("xy", "yx"), strict=True):
            for name in order:
                load(server, name, paths[name])
        yield servers


def post(server, path, body):
    with send(int(server.endpoint.rpartition(":")[2]), path, body) as response:
        answer = response.read()
        assert response.status == 200, answer


def load(server, name, path):
    post(server, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})


def chat(model, topic):
    messages = [{"role": "user", "content": f"{topic}: " + "the tide and the north signal " * 25}]
    return {"model": model, "messages": messages, "max_tokens": 1}


def test_each_adapter_returns_to_its_own_cache_and_earns_nothing_from_another(servers, tmp_path):
    homes = {"x": servers[0], "y": servers[1], MODEL: servers[0]}
    with PickerProcess(tmp_path, "--endpoints", endpoints(servers)) as picker:

        def warm(model, topic):
            """Round the picker, so that only the server's events can tell it."""
            server = homes[model]
            before = picker.metric("picker_index_blocks", endpoint=server.endpoint)
            post(server, CHAT, chat(model, topic))
            wait_until(
                lambda: picker.metric("picker_index_blocks", endpoint=server.endpoint) > before
            )

        def ask(model, topic):
            wait_until_idle(picker)
            return routed(picker, CHAT, chat(model, topic))[1]

        # First, while no server holds even the chat template's opening under another name.
        warm("x", "Only x")
        for model in ("y", MODEL):
            record = ask(model, "Only x")
            assert record["best_cached_tokens"] == record["cached_tokens"] == 0

        for model in homes:
            warm(model, "All three")
        for model in [*homes, *reversed(homes)]:
            record = ask(model, "All three")
            whole = (record["prompt_tokens"] - 1) // BLOCK_SIZE * BLOCK_SIZE
            assert record["endpoint"] == homes[model].endpoint, record
            assert record["predicted_cached_tokens"] == record["cached_tokens"] == whole


def wait_until_idle(picker):
    """A scrape from during the last request would show it as load, and a starved server as hung."""
    since_s = time.monotonic()
    wait_until(
        lambda: (
            picker.metric("picker_pod_metrics_age_seconds") < time.monotonic() - since_s
            and picker.metric("picker_pod_requests_running") == 0
            and picker.metric("picker_pod_sick") == 0
        )
    )


def test_an_adapter_on_one_server_goes_only_there(servers, tmp_path):
    load(servers[1], "z", write_adapter(tmp_path / "z", 2))
    # Round robin would send half to a server that answers 404.
    flags = ("--endpoints", endpoints(servers), "--policy", "round-robin")
    with PickerProcess(tmp_path, *flags) as picker:
        records = [routed(picker, CHAT, chat("z", "Only z"))[1] for _ in range(3)]

    assert {(each["endpoint"], each["status"]) for each in records} == {(servers[1].endpoint, 200)}


def test_the_doctor_passes_servers_started_as_documented(servers):
    report = diagnose("--endpoints", endpoints(servers), "--timeout", 300)

    print(f"\ndoctor: {json.dumps(report['hit'])}")
    assert report["findings"] == []
    for server in servers:
        [facts] = about(server, report["pods"])
        assert (facts["events"], facts["tokens"]["state"]) == ("arriving", "equal")
        assert (facts["block_size"], facts["missing_metrics"]) == (BLOCK_SIZE, [])
        assert checks(about(server, report["advice"])) == ["no_stream_usage"]
    assert report["hit"]["cached_tokens"] == report["hit"]["predicted_tokens"] > 0


def test_the_doctor_names_the_flags_that_a_bare_server_lacks():
    flags = ("--no-enable-prompt-tokens-details", "--disable-log-stats")
    with real_vllm(events=False, flags=flags) as [server]:
        report = diagnose("--endpoints", server.endpoint, "--timeout", 300)

    assert checks(report["findings"]) == ["missing_metrics", "no_events", "no_cached_tokens"]
