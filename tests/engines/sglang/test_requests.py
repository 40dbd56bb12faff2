"""Requests for SGLang and its recorded answers, in the picker and through our own Envoy."""

import json
from pathlib import Path
from random import Random

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from picker.extproc.events import Refusal
from picker.prompts.apis.prompt import IdPrompt, TextPrompt
from picker.prompts.request import decode_request
from picker.prompts.tokenizers.pod import PodTokenizer
from picker.records.usage import ResponseScanner, StreamError, Usage
from picker.server.requests.edits import BodyEditor, Wanted
from tests.engines.scripted_pod import packed
from tests.support.background import in_background
from tests.support.http import routed
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.scripted_pod import ScriptedPod, script

RECORDED = Path(__file__).parents[2] / "fixtures" / "sglang" / "responses.jsonl"
ANSWERS = {
    (line["path"], line["stream"]): line["body"].encode()
    for line in map(json.loads, RECORDED.read_text().splitlines())
}
FULL = (
    b'data: {"text":"","output_ids":[],"meta_info":{"id":"b2","finish_reason":{"type":"abort",'
    b'"status_code":503,"message":"The request queue is full."},"completion_tokens":0}}\n\n'
    b"data: [DONE]\n\n"
)


def decoded(path="/generate", **body):
    return decode_request("POST", path, None, json.dumps(body).encode())


def scanned(body, size, path="/generate"):
    scanner = ResponseScanner(None, responses_api=path == "/v1/responses")
    for at in range(0, len(body), size):
        scanner.feed(body[at : at + size])
    return scanner


def generated():
    counts = json.loads(ANSWERS["/generate", False])["meta_info"]
    return counts["prompt_tokens"], counts["completion_tokens"], counts["cached_tokens"]


def test_generate_is_read_as_text_or_ids():
    assert decoded(text="Hi").prompt == decoded(text=["Hi", "Ho"]).prompt == TextPrompt("Hi")
    assert decoded(input_ids=[1, 2]).prompt == IdPrompt(packed([1, 2]))
    assert decoded(input_ids=[[1, 2], [3]]).prompt == IdPrompt(packed([1, 2]))
    assert [decoded(input_ids=ids).facts.demand.prompts for ids in ([1, 2, 3], [[1], [2]])] == [
        1,
        2,
    ]
    assert decoded(text="Hi", image_data="x").facts.fallback == "media"
    assert decoded(input_ids=["x"]).facts.fallback == "malformed"


def test_each_field_that_parts_its_cache_parts_our_keys():
    fields = [{}, *({name: "a"} for name in ("cache_salt", "extra_key", "lora_path"))]
    salts = [decoded(text="Hi", **each).facts.salt for each in fields]
    assert salts[:2] == [None, "a"]
    assert len(set(salts)) == len(fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"bootstrap_host": "elsewhere"},
        {"routed_dp_rank": 0},
        {"encoder_urls": ["elsewhere"]},
        {"custom_params": {"supernode_peer": "elsewhere"}},
    ],
)
def test_a_client_cannot_steer_it(fields):
    edited = BodyEditor(b"", Random(0)).edit(json.dumps(fields).encode(), Wanted())
    assert isinstance(edited, Refusal)


async def test_its_own_tokenize_route_is_asked_in_its_own_terms():
    asked = []

    async def answer(request):
        asked.append((request.path, await request.json()))
        return web.json_response({"tokens": [7], "count": 1})

    app = web.Application()
    app.router.add_post("/{path:.*}", answer)
    messages = [{"role": "assistant", "content": "Hi", "reasoning_content": "Hm"}]
    chat = decoded("/v1/chat/completions", messages=messages, stream=True)
    async with TestServer(app) as server, aiohttp.ClientSession() as session:
        pod = PodTokenizer(session, f"127.0.0.1:{server.port}", None, "m", set(), None, "sglang")
        assert await pod.tokenize(chat, 30) == packed([7])

    body = {"model": "m", "messages": messages, "continue_final_message": False}
    assert asked == [("/tokenize", body)]


@pytest.mark.parametrize(("path", "stream"), ANSWERS)
def test_recorded_answers_give_their_counts_however_they_are_cut(path, stream):
    plain = scanned(ANSWERS[path, False], 1 << 20, path).usage
    assert plain.prompt_tokens > plain.cached_tokens >= 16
    assert path != "/generate" or plain == Usage(*generated())
    for size in (1, 7, 100, 1 << 20):
        scanner = scanned(ANSWERS[path, stream], size, path)
        assert scanner.usage == plain
        assert not stream or (scanner.saw_output and scanner.saw_end)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_full_queue_is_an_error_in_generates_stream(size):
    assert scanned(FULL, size).error == StreamError("abort", 503)


def test_our_envoy_reports_generates_counts(tmp_path):
    pod, rng = ScriptedPod(), Random(0)
    with in_background(pod):
        flags = "--endpoints", pod.endpoint, "--kv-events-port", free_ports(1)[0]
        with PickerProcess(tmp_path, *flags) as picker:
            for stream in (False, True):
                # The text is long, so that the counts are not within the head that is reported.
                body = ANSWERS["/generate", stream].replace(b'"text":"', b'"text":"' + b"x" * 2000)
                in_count = body.rindex(b'"cached_tokens":') + 17
                for cuts in ((), [in_count], rng.sample(range(len(body)), 20)):
                    plan = script(cuts=cuts, streamed=stream)
                    _, record = routed(picker, "/generate", body, plan)
                    names = "prompt_tokens", "output_tokens", "cached_tokens"
                    assert tuple(record[name] for name in names) == generated()
                    assert (record["ttft_s"] is not None) == stream
            _, record = routed(picker, "/generate", FULL, script(streamed=True))
            assert (record["error"], record["ttft_s"]) == ("abort", None)
