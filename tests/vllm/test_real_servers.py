"""`picker serve --listen` in front of two real vLLM servers, told nothing but their addresses."""

import time
from contextlib import contextmanager
from statistics import mean
from typing import NamedTuple

import openai
import pytest

from tests.support.picker_process import PickerProcess
from tests.support.real_vllm import BLOCK_SIZE, MODEL, real_vllm
from tests.vllm import workloads

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]

SEED = 1


class Answer(NamedTuple):
    text: str
    ttft_s: float
    prompt_tokens: int
    cached_tokens: int


def two_servers(*, events):
    store = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    return real_vllm(2, blocks=workloads.CACHE_BLOCKS, events=events, env=store)


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=300)


@contextmanager
def picker_before(servers, folder, *flags):
    for server in servers:
        server.reset_cache()
        with client_of(server.url) as direct:  # Makes the server announce the reset.
            body = {"model": MODEL, "prompt": "Hi", "max_tokens": 1}
            direct.post("/completions", body=body, cast_to=object)
    endpoints = ",".join(server.endpoint for server in servers)
    with (
        PickerProcess(folder, "--endpoints", endpoints, *flags) as picker,
        client_of(picker.url) as client,
    ):
        yield picker, client


def stream_chat(client, messages, max_tokens):
    sent_at, ttft_s, text = time.monotonic(), None, ""
    for chunk in client.chat.completions.create(
        model=MODEL,
        messages=messages,
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        for choice in chunk.choices:
            text += choice.delta.content or ""
            if ttft_s is None and (text or choice.finish_reason):
                ttft_s = time.monotonic() - sent_at
    usage = chunk.usage
    return Answer(text, ttft_s, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)


def hit_rate(answers):
    return sum(each.cached_tokens for each in answers) / sum(each.prompt_tokens for each in answers)


def play_shared_prefixes(servers, folder, label, *flags):
    """The hit rate and mean time to first token after warm-up, as the client sees them."""
    requests = workloads.shared_prefix_requests(servers[0], SEED)
    with picker_before(servers, folder, *flags) as (_, client):
        answers = [stream_chat(client, messages, max_tokens=1) for messages in requests]
    measured = answers[workloads.WARM_UP_REQUESTS :]
    rate, ttft_s = hit_rate(measured), mean(each.ttft_s for each in measured)
    print(f"\nshared prefixes, {label}: hit rate {rate:.1%}, mean first token {ttft_s:.3f} s")
    return rate, ttft_s


@pytest.fixture(scope="module")
def servers():
    with two_servers(events=True) as servers:
        yield servers


@pytest.fixture(scope="module")
def cost_with_events(servers, tmp_path_factory):
    return play_shared_prefixes(servers, tmp_path_factory.mktemp("cost"), "cost")


def test_openai_client_streams_what_the_server_would_have_said(servers, tmp_path):
    messages = [{"role": "user", "content": "Count from 1 to 5, auf Deutsch. 🌊"}]
    with picker_before(servers, tmp_path) as (picker, client):
        answer = stream_chat(client, messages, max_tokens=12)
        [record] = picker.decisions(at_least=1)
    with client_of(f"http://{record['endpoint']}") as direct:
        assert answer.text == stream_chat(direct, messages, max_tokens=12).text != ""
    assert (record["status"], record["streamed"]) == (200, True)
    assert record["prompt_tokens"] == answer.prompt_tokens


def test_follow_up_returns_to_the_server_that_stored_the_response(servers, tmp_path):
    # Round robin would send every follow-up to the other server, which answers 404.
    with picker_before(servers, tmp_path, "--policy", "round-robin") as (picker, client):
        settings = {"model": MODEL, "max_output_tokens": 3, "store": True}
        first = client.responses.create(input="Name a fish.", **settings)
        *_, last_event = client.responses.create(
            input="Another.", previous_response_id=first.id, stream=True, **settings
        )
        assert client.responses.retrieve(last_event.response.id).id == last_event.response.id
        records = picker.decisions(at_least=3)
    assert len({record["endpoint"] for record in records}) == 1


def test_predicted_hits_equal_reported_ones_while_caches_evict(servers, tmp_path):
    chats, answers = [], []
    with picker_before(servers, tmp_path) as (picker, client):
        for chat, messages in workloads.chat_turns(SEED):
            chats.append(chat)
            answers.append(stream_chat(client, messages, max_tokens=3))
            messages.append({"role": "assistant", "content": answers[-1].text})
        records = picker.decisions(at_least=len(answers))

    held_blocks, evicted = {}, 0
    for chat, answer, record in zip(chats, answers, records, strict=True):
        place = chat, record["endpoint"]
        evicted += answer.cached_tokens < held_blocks.get(place, 0) * BLOCK_SIZE
        held_blocks[place] = answer.prompt_tokens // BLOCK_SIZE
    hits = sum(answer.cached_tokens > 0 for answer in answers)
    wrong = [
        (record["id"], record["predicted_cached_tokens"], answer.cached_tokens)
        for answer, record in zip(answers, records, strict=True)
        if record["predicted_cached_tokens"] != answer.cached_tokens
    ]
    print(
        f"\nmulti-turn chat: predicted equals reported on {len(answers) - len(wrong)} of "
        f"{len(answers)}; {hits} hit, {evicted} met an eviction; hit rate {hit_rate(answers):.1%}"
    )
    assert {record["token_source"] for record in records} == {"local"}
    assert [each["cached_tokens"] for each in records] == [each.cached_tokens for each in answers]
    assert len(answers) >= 100
    assert hits >= len(answers) // 2
    assert evicted >= 3
    assert len(wrong) <= 0.01 * len(answers), wrong


def test_first_token_comes_far_sooner_than_under_round_robin(servers, cost_with_events, tmp_path):
    _, cost_s = cost_with_events
    _, baseline_s = play_shared_prefixes(
        servers, tmp_path, "round robin", "--policy", "round-robin"
    )
    print(f"mean time to first token is {1 - cost_s / baseline_s:.1%} below round robin's")
    assert cost_s <= 0.4 * baseline_s


def test_servers_without_events_keep_the_hit_rate(cost_with_events, tmp_path):
    rate_with_events, _ = cost_with_events
    with two_servers(events=False) as servers:
        rate, _ = play_shared_prefixes(servers, tmp_path, "cost, KV events off")
    print(f"that is {rate / rate_with_events:.1%} of the hit rate with events")
    assert rate >= 0.9 * rate_with_events
