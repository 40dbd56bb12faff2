"""Through real Envoy, the index heals, and follows caches that are more than one tier of text."""

import json
import socket

import pytest

from tests.support.background import endpoints, in_background
from tests.support.chats import BASE, CHAT, chat, pod, words
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def pods():
    """Each serves a model of its own name, or shares one, so that one picker does for all."""
    made = {
        "gpu": pod(model="tiers"),
        "cpu": pod(model="tiers", cache_tokens=4112, offload_tokens=16_384),
        "cold": pod(model="tiers"),
        "hybrid": pod(model="hybrid", sliding_window=128, window_block_size=32),
        "reset": pod(model="reset"),
        **{f"media {n}": pod(model="media", media_tokens=100) for n in range(3)},
    }
    with in_background(*made.values()):
        yield made


@pytest.fixture(scope="module")
def picker(pods, tokenizer, tmp_path_factory):
    flags = ["--endpoints", endpoints(pods.values()), "--tokenizer", tokenizer]
    with PickerProcess(tmp_path_factory.mktemp("picker"), *flags) as process:
        wait_until(lambda: process.metric("picker_kv_events_connected") == len(pods))
        yield process


def of(picker, target, name):
    return picker.metric(f"picker_{name}", endpoint=target.endpoint)


def post(picker, target, path, body):
    """Goes round the picker, and waits until it has heard the events that this causes."""
    before = of(picker, target, "kv_event_batches_total")
    with send(target.port, path, body) as response:
        assert response.status == 200
        response.read()
    wait_until(lambda: of(picker, target, "kv_event_batches_total") > before)
    heard(picker, target)


def heard(picker, target):
    wait_until(
        lambda: of(picker, target, "kv_event_batches_total") >= target.publisher.next_sequence
    )


def test_a_copy_in_cpu_memory_counts_for_less_than_one_on_the_gpu(picker, pods):
    gpu, cpu = pods["gpu"], pods["cpu"]
    body = chat(words("tiers"), model="tiers")
    post(picker, gpu, CHAT, body)
    post(picker, cpu, CHAT, body)
    post(picker, cpu, CHAT, chat(words("evicts it", 4000), model="tiers"))

    first = routed(picker, CHAT, body)[1]
    assert (first["endpoint"], first["reason"], "tier" in first) == (gpu.endpoint, "cache", False)
    assert first["candidates"][1]["endpoint"] == cpu.endpoint

    assert send(gpu.port, "/reset_prefix_cache", {}).status == 200
    post(picker, gpu, CHAT, chat("The reset is announced with this.", model="tiers"))
    second = routed(picker, CHAT, body)[1]
    assert (second["endpoint"], second["reason"], second["tier"]) == (cpu.endpoint, "cache", "cpu")
    assert second["predicted_cached_tokens"] == second["cached_tokens"] > 1900
    assert second["candidates"][0]["terms"]["fetch_s"] > 0


def test_a_hybrid_model_is_promised_only_what_every_group_holds(picker, pods):
    hybrid, text = pods["hybrid"], words("hybrid")

    def hit(ending):
        record = routed(picker, CHAT, chat(f"{text} {words(ending, 300)}", model="hybrid"))[1]
        heard(picker, hybrid)
        assert record["predicted_cached_tokens"] == record["cached_tokens"]
        assert record["estimate"] == "hybrid"
        return record["cached_tokens"]

    post(picker, hybrid, CHAT, chat(f"{text} {words('a', 300)}", model="hybrid"))
    assert hit("a") > 2250
    blocks = of(picker, hybrid, "index_blocks")
    post(picker, hybrid, "/simulated/evict-window", {"blocks": 1})
    assert of(picker, hybrid, "index_blocks") == blocks - 1
    assert hit("a") == 0
    assert hit("a") > 2250
    assert hit("b") == 0  # It kept no window where the two part, and now it does.
    assert 1900 < hit("c") < 2100
    assert of(picker, hybrid, "pod_trust_ratio") == 1


@pytest.fixture
def media_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.mark.parametrize("kind", ["data", "url", "audio"])
def test_text_before_an_image_earns_credit_and_a_repeat_returns(picker, media_server, kind):
    def ask(item):
        host = f"127.0.0.1:{media_server.getsockname()[1]}"
        url = f"data:image/png;base64,{item * 400}" if kind == "data" else f"http://{host}/{item}"
        part = {"type": "image_url", "image_url": {"url": url}}
        if kind == "audio":
            part = {"type": "input_audio", "input_audio": {"data": item * 400, "format": "wav"}}
        body = chat([part, {"type": "text", "text": words("after", 1000)}], model="media")
        body["messages"].insert(0, {"role": "system", "content": words(kind, 1000)})
        return routed(picker, CHAT, body)[1]

    first, other, repeat = ask("A"), ask("B"), ask("A")

    assert first["endpoint"] == other["endpoint"] == repeat["endpoint"]
    assert 950 < other["predicted_cached_tokens"] == other["cached_tokens"] < 1050
    assert min(repeat["predicted_cached_tokens"], repeat["cached_tokens"]) > 2000
    assert (repeat["estimate"], repeat["token_source"]) == ("media", "local")
    assert picker.metric("picker_pod_trust_ratio", endpoint=repeat["endpoint"]) == 1
    with pytest.raises(BlockingIOError):
        media_server.accept()


def warns_of_low_trust(picker):
    return picker.metric("picker_findings", check="low_trust")


def test_a_reset_purges_a_pod_at_once_and_a_silent_one_raises_a_warning(picker, pods):
    target = pods["reset"]
    bodies = [chat(words(f"reset {n}", 500), model="reset") for n in range(5)]

    def warm():
        for body in bodies:
            post(picker, target, CHAT, body)

    warm()
    assert send(target.port, "/reset_prefix_cache", {}).status == 200
    post(picker, target, CHAT, chat("The reset is announced with this.", model="reset"))
    assert of(picker, target, "index_blocks") < 5

    warm()
    assert json.load(send(target.port, "/simulated/forget", {}))["success"]
    records = [routed(picker, CHAT, body)[1] for body in bodies[:3]]
    assert [each["cached_tokens"] for each in records] == [0, 0, 0]
    assert records[2]["predicted_cached_tokens"] < records[0]["predicted_cached_tokens"] / 2
    wait_until(lambda: warns_of_low_trust(picker))

    routed(picker, CHAT, bodies[3])
    assert routed(picker, CHAT, bodies[4])[1]["predicted_cached_tokens"] == 0
    for _ in range(3):
        last = routed(picker, CHAT, bodies[4])[1]
    assert last["predicted_cached_tokens"] == last["cached_tokens"] > 450
    wait_until(lambda: not warns_of_low_trust(picker))


def test_a_restarted_picker_relearns_a_prefix_that_is_never_announced_again(tokenizer, tmp_path):
    fleet = [pod(replay_batches=2) for _ in range(2)]
    system = {"role": "system", "content": words("system")}

    def turns(name, count):
        said = [{"role": "user", "content": words(f"{name} {n}", 400)} for n in range(count)]
        return {**BASE, "messages": [system, *said]}

    with in_background(*fleet):
        for each in fleet:
            for number in range(5):
                send(each.port, CHAT, turns(f"old {number}", 1)).read()
        flags = ["--endpoints", endpoints(fleet), "--tokenizer", tokenizer]
        with PickerProcess(tmp_path, *flags) as picker:
            for each in fleet:
                wait_until(lambda each=each: of(picker, each, "index_orphan_blocks_total") >= 50)
            assert picker.metric("picker_index_blocks") == 0

            chats = [[routed(picker, CHAT, turns(c, n))[1] for n in (1, 2, 3)] for c in "abc"]

    assert chats[0][0]["predicted_cached_tokens"] == 0 < chats[0][0]["cached_tokens"]
    for first, *later in chats:
        assert {each["endpoint"] for each in later} == {first["endpoint"]}
        assert all(each["predicted_cached_tokens"] == each["cached_tokens"] for each in later)
    assert chats[2][0]["predicted_cached_tokens"] == chats[2][0]["cached_tokens"] > 1900
