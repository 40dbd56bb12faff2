import asyncio
import io
import json

import msgspec
import openai
import pytest
import zmq
import zmq.asyncio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

from loadgen.pod import PodSettings
from loadgen.pod.api.chat import write_tokenizer
from loadgen.pod.api.requests import tokenize
from loadgen.vocabulary import TURN_END, load_vocabulary
from picker.engines.vllm.metrics import MetricsPage
from tests.support.waiting import until

LONG = "Größe 42, in ten words or more. " * 10
CHAT = [{"role": "user", "content": LONG}]


async def post(http, pod, path, **body):
    return await (await http.post(pod.url + path, json=body)).json()


async def cached(http, pod, **body):
    reply = await post(http, pod, "/v1/completions", **{"prompt": LONG, **body})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_official_client_streams_chat_and_follows_up_a_stored_response(start_pod):
    pod = await start_pod()
    async with openai.AsyncOpenAI(base_url=f"{pod.url}/v1", api_key="none") as client:
        stream = await client.chat.completions.create(
            model="simulated", messages=CHAT, max_tokens=40, stream=True
        )
        text = "".join([chunk.choices[0].delta.content async for chunk in stream])
        assert len(text.split()) == 40
        first = await client.responses.create(model="simulated", input=LONG, max_output_tokens=40)
        assert (await client.responses.retrieve(first.id)).output_text == text
        second = await client.responses.create(
            model="simulated", input="Go on.", previous_response_id=first.id
        )
        assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens
        with pytest.raises(openai.NotFoundError):
            await client.responses.create(model="simulated", input="?", previous_response_id="x")
        embedded = await client.embeddings.create(model="simulated", input=["a", "b"])
        assert embedded.data[0].embedding != embedded.data[1].embedding


async def test_headers_come_before_prefill_and_gauges_after_it(start_pod, http):
    pod = await start_pod(time_scale=1e-4)
    response = await http.post(f"{pod.url}/v1/completions", json={"prompt": LONG, "stream": True})
    assert (response.status, pod.runner.engine.running) == (200, 1)
    page = await (await http.get(f"{pod.url}/metrics")).text()
    assert 'vllm:num_requests_running{engine="0",model_name="simulated"} 0.0' in page
    response.close()


async def test_preempted_requests_are_answered_in_full_and_counted(start_pod, http):
    pod = await start_pod(cache_tokens=1024, time_scale=1000)
    prompts = [[n] * 100 for n in (1, 2, 3)]
    reply = await post(http, pod, "/v1/completions", prompt=prompts, max_tokens=600)
    assert [len(choice["text"].split()) for choice in reply["choices"]] == [600] * 3
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    page = await (await http.get(f"{pod.url}/metrics")).read()
    assert MetricsPage(page).total.preemptions_total >= 2


@pytest.mark.parametrize("stream", [True, False])
async def test_client_that_hangs_up_frees_its_blocks(start_pod, http, stream):
    pod = await start_pod(time_scale=1)

    async def ask():
        body = {"prompt": LONG, "max_tokens": 50_000, "stream": stream}
        async with http.post(f"{pod.url}/v1/completions", json=body) as response:
            await response.read()

    asking = asyncio.create_task(ask())
    await until(lambda: pod.runner.metrics.running == 1)
    assert await post(http, pod, "/reset_prefix_cache") == {"success": False}
    asking.cancel()
    await until(lambda: pod.runner.metrics.running == pod.runner.metrics.kv_usage == 0)
    assert not pod.runner.live


async def test_restart_keeps_the_ports_and_loses_the_cache_and_the_count(start_pod, http):
    pod = await start_pod()
    assert await cached(http, pod) == 0 < await cached(http, pod)
    before = (pod.endpoint, pod.publisher.ports)
    await pod.restart()
    assert (pod.endpoint, pod.publisher.ports, pod.publisher.next_sequence) == (*before, 0)
    assert await cached(http, pod) == 0


async def test_pod_dials_out_under_its_own_name_and_can_lose_a_batch(start_pod, http):
    with zmq.asyncio.Context() as context, context.socket(zmq.SUB) as listener:
        listener.subscribe(b"")
        port = listener.bind_to_random_port("tcp://127.0.0.1")
        receiving = listener.recv_multipart()
        pod = await start_pod(events_to=f"tcp://127.0.0.1:{port}")
        await until(lambda: pod.publisher.subscribed)
        pod.publisher.batches_to_lose = 1
        await cached(http, pod, prompt=[1] * 17, max_tokens=1)
        await cached(http, pod, prompt=[2] * 17, max_tokens=1)
        topic, number, payload = await receiving
    assert (topic.decode(), int.from_bytes(number)) == (f"kv@{pod.endpoint}@simulated", 1)
    assert msgspec.msgpack.decode(payload)[1][0]["token_ids"] == [2] * 16


async def test_flags_decide_what_is_reported_and_who_may_ask(start_pod, http):
    pod = await start_pod(events=False, token_details=False, force_usage=True, api_key="k")
    body = {"prompt": LONG, "stream": True}
    assert (await http.post(f"{pod.url}/v1/completions", json=body)).status == 401
    key = {"authorization": "Bearer k"}
    stream = await (await http.post(f"{pod.url}/v1/completions", json=body, headers=key)).text()
    assert '"prompt_tokens_details":null' in stream
    assert await (await http.get(f"{pod.url}/kv_event_sources")).json() == {}


async def test_request_beyond_the_cache_is_refused_and_a_list_gets_a_choice_each(start_pod, http):
    pod = await start_pod(cache_tokens=64)
    assert (await post(http, pod, "/v1/completions", prompt=LONG))["error"]["code"] == 400
    reply = await post(http, pod, "/v1/completions", prompt=["a", "bc"])
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (2, 3)


@pytest.mark.parametrize(
    ("field", "size", "status"),
    [("user", 64 << 20, 200), ("user", (64 << 20) + 1, 413), ("prompt", 40 << 20, 400)],
)
async def test_body_is_read_up_to_64_mib(start_pod, http, field, size, status):
    pod = await start_pod()
    body = f'{{"prompt":"a","{field}":"'.encode().ljust(size - 2, b"x") + b'"}'
    response = await http.post(f"{pod.url}/v1/completions", data=io.BytesIO(body))
    assert response.status == status


async def test_written_tokenizer_and_template_give_the_pods_tokens(start_pod, http, tmp_path):
    function = {"name": "größe", "description": "<a>", "parameters": {"type": "object"}}
    call = {"name": "größe", "arguments": {"n": 1}}
    messages = [
        *CHAT,
        {"role": "assistant", "content": None, "tool_calls": [{"function": call}]},
        {"role": "tool", "content": " bab"},
    ]
    tools = [{"type": "function", "function": function}]
    config = json.loads((write_tokenizer(tmp_path) / "tokenizer_config.json").read_text())
    jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    jinja.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    text = jinja.from_string(config["chat_template"]).render(
        messages=messages, tools=tools, enable_thinking=True, add_generation_prompt=True
    )
    call["arguments"] = '{"n":1}'
    chat = {"messages": messages, "tools": tools, "chat_template_kwargs": {"enable_thinking": True}}
    pod = await start_pod()
    expected = Tokenizer.from_file(tmp_path / "tokenizer.json").compile().encode(text).ids
    assert (await post(http, pod, "/tokenize", **chat))["tokens"] == expected
    assert (await post(http, pod, "/v1/chat/completions/render", **chat))["token_ids"] == expected


@given(st.text(), st.integers(1, 300))
def test_drawn_words_are_one_token_each_and_extend_each_other(seed, count):
    vocabulary = load_vocabulary()
    words = vocabulary.draw(seed, count)
    assert vocabulary.encode(vocabulary.text(words)) == vocabulary.token_ids(words)
    assert vocabulary.draw(seed, count + 5)[:count].tolist() == words.tolist()


@given(st.lists(st.sampled_from([TURN_END, " bab", " ", "\n", "é"]) | st.text(max_size=3)))
def test_reusing_the_first_turns_tokens_changes_no_token(parts):
    text = "".join(parts)
    for _ in range(2):
        ids = tokenize(text, PodSettings(), special_tokens=False)
        assert list(ids) == load_vocabulary().encode(text)


FIELDS = st.sampled_from(
    [
        *("prompt", "input", "messages", "role", "content", "type", "text", "tools", "function"),
        *("stream", "max_tokens", "system", "previous_response_id", "stream_options", "model"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from(["", "user", "text"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.dictionaries(FIELDS, VALUES, max_size=2))
async def test_odd_body_is_served_or_refused_but_never_a_fault(start_pod, http, fields):
    pod = await start_pod(events=False, time_scale=1000)
    body = {"prompt": "a", "input": "a", "messages": CHAT, **fields}
    for path in ("completions", "chat/completions", "responses", "messages", "embeddings"):
        response = await http.post(f"{pod.url}/v1/{path}", json=body)
        assert response.status in (200, 400, 404)
        assert await response.read()
    await pod.stop()
