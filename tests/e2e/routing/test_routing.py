"""Requests through real Envoy reach the simulated pod that holds their prefix."""

import json
import re
import subprocess
import sys

import openai
import pytest
from click.testing import CliRunner

from loadgen.vocabulary import load_vocabulary
from picker.cli.explain import explain
from picker.records.reader import LogReader
from tests.support.background import endpoints, in_background
from tests.support.chats import BASE, CHAT, chat, pod, words
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def fleet():
    """Each pod differs in hash seed, hash type, wire format and block size."""
    pods = [
        pod(hash_seed=1, release="0.23.0"),
        pod(hash_seed=2, release="0.25.1", byte_hashes=True, block_size=32),
        pod(hash_seed=3, block_size=128),
    ]
    with in_background(*pods) as run:
        yield pods, run


@pytest.fixture(scope="module")
def picker(fleet, tokenizer, tmp_path_factory):
    flags = ["--endpoints", endpoints(fleet[0]), "--tokenizer", tokenizer]
    with PickerProcess(tmp_path_factory.mktemp("picker"), *flags) as process:
        yield process


def warm(picker, target, body):
    """Goes round the picker, so that only the pod's events can tell it."""
    before = picker.metric("picker_index_blocks", endpoint=target.endpoint)
    assert send(target.port, CHAT, body).status == 200
    wait_until(lambda: picker.metric("picker_index_blocks", endpoint=target.endpoint) > before)


@pytest.mark.parametrize("holder", range(3))
def test_a_prompt_warmed_on_any_kind_of_pod_goes_back_to_it(picker, fleet, holder):
    target, body = fleet[0][holder], chat(words(f"warm {holder}"))
    warm(picker, target, body)

    served = {send(picker.port, CHAT, body).headers["x-simulated-pod"] for _ in range(20)}
    _, record = routed(picker, CHAT, body)

    assert served == {target.endpoint}
    assert (record["reason"], record["token_source"]) == ("cache", "local")
    assert record["predicted_cached_tokens"] == record["cached_tokens"] > 1900


SHAPES = {
    "string": ("/v1/completions", lambda text: {**BASE, "prompt": text}),
    "list": ("/v1/completions", lambda text: {**BASE, "prompt": [text]}),
    "ids": ("/v1/completions", lambda text: {**BASE, "prompt": load_vocabulary(None).encode(text)}),
    "chat": (CHAT, chat),
    "parts": (CHAT, lambda text: chat([{"type": "text", "text": text}])),
    "responses": (
        "/v1/responses",
        lambda t: {"model": "simulated", "input": t, "max_output_tokens": 2},
    ),
    "messages": ("/v1/messages", chat),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_api_shape_gets_affinity_and_reports_usage(picker, shape, streamed):
    path, build = SHAPES[shape]
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}
    body = build(words(f"{shape} {streamed}")) | streaming

    first, second = (routed(picker, path, body)[1] for _ in range(2))

    assert second["endpoint"] == first["endpoint"]
    assert second["token_source"] == ("client" if shape == "ids" else "local")
    assert second["predicted_cached_tokens"] == second["cached_tokens"] > 1800
    assert (second["output_tokens"], second["streamed"]) == (2, streamed)
    assert (second["ttft_s"] is not None) == streamed


def test_an_agent_chat_with_tools_stays_on_its_pod_with_exact_predictions(picker):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    body = chat(words("agent", 600), tools=tools, chat_template_kwargs={"enable_thinking": False})
    records = []
    for turn in range(6):
        records.append(routed(picker, CHAT, body)[1])
        call = {"name": "look", "arguments": json.dumps({"q": f"é {turn}"})}
        body["messages"] += [
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": f"c{turn}", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": f"c{turn}", "content": words(f"result {turn}", 200)},
        ]

    assert len({each["endpoint"] for each in records}) == 1
    assert {each["token_source"] for each in records} == {"local"}
    assert all(
        each["predicted_cached_tokens"] == each["cached_tokens"] > 500 for each in records[1:]
    )


@pytest.mark.parametrize("identity", [{"cache_salt": "tenant-a"}, {"model": "lora"}])
def test_salt_and_adapter_are_part_of_the_key(picker, fleet, identity):
    text = words(f"identity {identity}")
    warm(picker, fleet[0][0], chat(text))
    warm(picker, fleet[0][1], chat(text, **identity))

    assert routed(picker, CHAT, chat(text))[1]["endpoint"] == fleet[0][0].endpoint
    assert routed(picker, CHAT, chat(text, **identity))[1]["endpoint"] == fleet[0][1].endpoint


def test_follow_ups_return_to_the_pod_that_stored_the_response(picker):
    for number in range(3):
        body = {"model": "simulated", "input": words(f"stored {number}"), "max_output_tokens": 2}
        answer, first = routed(picker, "/v1/responses", body)
        stored = json.loads(answer)["id"]
        follow_up = body | {"input": "go on", "previous_response_id": stored}

        for path, sent in (("/v1/responses", follow_up), (f"/v1/responses/{stored}", None)):
            _, record = routed(picker, path, sent)
            assert (record["status"], record["endpoint"]) == (200, first["endpoint"])


def test_a_restarted_pod_is_no_longer_credited(picker, fleet):
    (target, *_), run = fleet
    body = chat(words("restart"))
    warm(picker, target, body)
    run(target.restart())
    wait_until(lambda: picker.metric("picker_index_blocks", endpoint=target.endpoint) == 0)

    assert routed(picker, CHAT, body)[1]["best_cached_tokens"] == 0


def test_the_openai_client_streams(picker):
    with openai.OpenAI(base_url=f"{picker.url}/v1", api_key="none", max_retries=0) as client:
        request = chat(
            "hello", max_tokens=2000, stream=True, stream_options={"include_usage": True}
        )
        chunks = list(client.chat.completions.create(**request))

    assert len([c for c in chunks if c.choices and c.choices[0].delta.content]) > 1
    assert chunks[-1].usage.completion_tokens == 2000


@pytest.mark.parametrize(("tokens", "most_bytes"), [(8000, 2400), (100_000, 4000)])
def test_a_record_is_small(picker, tokens, most_bytes):
    _, record = routed(picker, CHAT, chat(words("size", tokens)))

    assert len(json.dumps(record, separators=(",", ":"))) <= most_bytes
    assert len(record["candidates"]) >= 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"])
def test_explain_takes_the_id_that_the_client_saw(picker, path, stream):
    text, request_id = words(f"own id {path} {stream}"), f"own-id-{len(path)}-{path[4]}-{stream}"
    prompts = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}
    body = {"model": "simulated", **prompts[path]} if path in prompts else chat(text)
    body |= {"stream": stream, "max_tokens": 2}
    with send(picker.port, path, body, {"x-request-id": request_id}) as response:
        own_id = re.search(r'"id": ?"([^"]+)"', response.read().decode())[1]
    record = picker.decision(request_id)

    answer = json.loads(CliRunner().invoke(explain, [str(picker.log_dir), own_id, "--json"]).output)

    assert answer["decision"]["id"] == record["id"]
    assert "missed" in answer["summary"]
    assert own_id[-16:] not in json.dumps(record)


def test_explain_recomputes_a_logged_decision(picker):
    _, record = routed(picker, CHAT, chat(words("explain")))
    command = [sys.executable, "-m", "picker", "explain", picker.log_dir, record["id"], "--json"]
    answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    assert answer["matches"] is True
    assert sum(answer["recomputed"][0].values()) == pytest.approx(
        record["candidates"][0]["cost_s"], abs=1e-4
    )


def test_metrics_and_snapshots_agree_with_the_log(picker, fleet):
    routed(picker, CHAT, chat(words("metrics")))
    wait_until(lambda: picker.metric("picker_requests_total") == len(picker.decisions()))
    cached = sum(each["cached_tokens"] or 0 for each in picker.decisions())
    first = next(LogReader(picker.log_dir).snapshots())

    assert picker.metric("picker_cached_tokens_total") == cached
    assert picker.metric("picker_faults_total") == 0
    assert {pod.endpoint: pod.block_size for pod in first.pods} == {
        pod.endpoint: pod.settings.block_size for pod in fleet[0]
    }


def test_nothing_private_is_logged_or_exported(picker):
    marker = "zebramarker"
    for body in (chat(marker * 99, cache_salt=marker), f'{{"prompt": "{marker}'.encode()):
        routed(picker, f"{CHAT}?key={marker}", body, {"authorization": f"Bearer {marker}"})

    files = "".join(path.read_text() for path in picker.log_dir.iterdir())
    assert marker not in files + picker.output() + picker.admin("/metrics")[1]


@pytest.mark.parametrize("mode", ["events off", "bound", "pod tokens", "leading tokens"])
def test_affinity_holds_in_other_setups(tmp_path, tokenizer, mode):
    bound = f"127.0.0.1:{free_ports(1)[0]}"
    settings, flags = {
        "events off": ({"events": False}, ["--tokenizer", tokenizer]),
        "bound": ({"events_to": f"tcp://{bound}"}, ["--kv-events-bind", bound]),
        "pod tokens": ({"model": "/models/local"}, []),
        "leading tokens": ({}, ["--tokenizer", tokenizer, "--max-prefix-tokens", 512]),
    }[mode]
    pods = [pod(**settings) for _ in range(3)]
    bodies = [chat(words(f"setup {n}"), model=pods[0].settings.model) for n in range(3)]
    with (
        in_background(*pods),
        PickerProcess(tmp_path, "--endpoints", endpoints(pods), *flags) as picker,
    ):
        records = [routed(picker, CHAT, body)[1] for body in bodies + bodies[::-1]]
        batches = picker.metric("picker_kv_event_batches_total")

    assert len({each["endpoint"] for each in records}) == 3
    assert (batches > 0) == (mode != "events off")
    for record in records[3:]:
        assert record["token_source"] == ("local" if "--tokenizer" in flags else "pod")
        assert record["cached_tokens"] > 1900
        expected = 512 if mode == "leading tokens" else record["cached_tokens"]
        assert record["predicted_cached_tokens"] == expected
