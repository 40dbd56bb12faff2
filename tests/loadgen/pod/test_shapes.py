"""Ranks, adapters, further caches, media and split prefill in the simulated pod."""

import asyncio
import json
from base64 import b64decode

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from loadgen.pod.engine.media import PLACEHOLDER_TOKEN
from tests.loadgen.pod.test_against_vllm import comparable, lines, replay
from tests.loadgen.pod.test_pod import LONG, cached, post
from tests.support.waiting import until

TOKENS = list(range(1000, 1100))


async def payloads(pod, rank=0):
    return [reply[-1] for reply in (await replay(pod, rank=rank))[:-1]]


async def events(pod):
    return [event for data in await payloads(pod) for event in msgspec.msgpack.decode(data)[1]]


async def samples(http, pod, name):
    page = await (await http.get(pod.url + "/metrics")).text()
    return [s for f in text_string_to_metric_families(page) for s in f.samples if s.name == name]


async def complete(http, pod, headers=None, **body):
    body = {"prompt": TOKENS, "max_tokens": 1, **body}
    async with http.post(pod.url + "/v1/completions", json=body, headers=headers) as response:
        await response.read()
        return response


async def test_each_rank_has_its_own_cache_metrics_and_event_ports(start_pod, http):
    pod = await start_pod(ranks=2)
    hits = []
    for rank in "110":
        response = await complete(http, pod, {"X-data-parallel-rank": rank})
        assert response.headers["x-simulated-rank"] == rank
        hits.append((await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert hits == [0, 96, 0]
    totals = await samples(http, pod, "vllm:prompt_tokens_total")
    assert {s.labels["engine"]: s.value for s in totals} == {"0": 100, "1": 200}
    sources = await (await http.get(pod.url + "/kv_event_sources")).json()
    assert sources["1"]["endpoint"] == f"tcp://*:{pod.publisher.ports[0] + 1}"
    assert sources["1"]["replay_endpoint"] == f"tcp://*:{pod.publisher.ports[1] + 1}"
    assert [msgspec.msgpack.decode(data)[2] for data in await payloads(pod, 1)] == [1]
    assert (await complete(http, pod, {"X-data-parallel-rank": "2"})).status == 400


async def test_without_the_header_the_least_busy_rank_serves(start_pod, http):
    pod = await start_pod(ranks=2, time_scale=1)
    body = {"prompt": "a", "max_tokens": 50_000, "stream": True}
    pinned = {"X-data-parallel-rank": "0"}
    async with http.post(pod.url + "/v1/completions", json=body, headers=pinned):
        ranks = [(await complete(http, pod)).headers["x-simulated-rank"] for _ in range(3)]
    assert ranks == ["1"] * 3


async def test_adapter_is_served_only_while_loaded_and_its_id_differs_by_pod(start_pod, http):
    first, second = await start_pod(adapters=("x",)), await start_pod(max_loras=1, hash_seed=1)
    assert (await complete(http, second, model="x")).status == 404
    change = {"lora_name": "x", "lora_path": "/x"}
    for status in (200, 400):
        loaded = await http.post(second.url + "/v1/load_lora_adapter", json=change)
        assert loaded.status == status
    listing = await (await http.get(second.url + "/v1/models")).json()
    assert [(m["id"], m["parent"]) for m in listing["data"]][1:] == [("x", "simulated")]
    for number, pod in enumerate((first, second), 1):
        await complete(http, pod, model="x")
        [event] = await events(pod)
        assert (event["lora_id"], event["lora_name"]) == (number, "x")
        assert event["extra_keys"] == [["x"]] * 6
    await http.post(second.url + "/v1/unload_lora_adapter", json=change)
    assert (await complete(http, second, model="x")).status == 404


async def test_adapter_waits_for_a_slot_and_then_pays_for_loading(start_pod, http):
    pod = await start_pod(adapters=("x", "y"), max_loras=1, adapter_load_s=5, time_scale=50)
    body = {"model": "x", "prompt": "a", "max_tokens": 100_000, "stream": True}
    async with http.post(pod.url + "/v1/completions", json=body):
        waiting = asyncio.create_task(complete(http, pod, model="y"))
        await until(lambda: pod.runner.engine.waiting == 1)
        assert (await complete(http, pod)).status == 200  # the base model needs no slot
        [info] = await samples(http, pod, "vllm:lora_requests_info")
        assert list(info.labels.values()) == ["1", "x", "y"]
        assert pod.runner.engine.adapter_loads == 0
    assert (await waiting).status == 200
    assert pod.runner.engine.adapter_loads == 1
    [prefill] = await samples(http, pod, "vllm:request_prefill_time_seconds_sum")
    assert prefill.value > 5 / 50
    old, new = await samples(http, pod, "vllm:lora_requests_info")
    assert (old.value < new.value, new.labels["running_lora_adapters"]) == (True, "")


async def test_evicted_prefix_comes_back_from_cpu_memory_cheaper_than_prefill(start_pod, http):
    pod = await start_pod(cache_tokens=4112, offload_tokens=8192, time_scale=1000)

    async def prefill_s(token):
        [before] = await samples(http, pod, "vllm:request_prefill_time_seconds_sum")
        hit = await cached(http, pod, prompt=[token] * 4097, max_tokens=1)
        [after] = await samples(http, pod, "vllm:request_prefill_time_seconds_sum")
        return hit, after.value - before.value

    (_, cold_s), _, (hit, reload_s), _ = [await prefill_s(token) for token in (1, 2, 1, 3)]
    assert (hit, reload_s < cold_s / 4) == (4096, True)
    [gpu, *others] = await events(pod)
    assert [event["block_hashes"] for event in others[:256]] == [[h] for h in gpu["block_hashes"]]
    shapes = {(e["medium"], e["block_size"], len(e["token_ids"])) for e in others[:256]}
    assert shapes == {("CPU", 0, 0)}
    [gone] = [e for e in others if (e["type"], e["medium"]) == ("BlockRemoved", "CPU")]
    assert len(gone["block_hashes"]) == 256
    assert await cached(http, pod, prompt=[2] * 4097, max_tokens=1) == 0


async def test_hybrid_model_hits_and_publishes_as_recorded(shared_data, start_pod, http):
    capture = lines(shared_data / "vllm" / "kv_events_hybrid_mm.jsonl")[:4]
    pod = await start_pod(sliding_window=32)
    for step in capture:
        assert await cached(http, pod, prompt=step["prompt"], max_tokens=1) == step["hit_tokens"]
    recorded = [b64decode(step["payload"]) for step in capture if step["step"] != "hybrid_same"]
    assert [batch for batch, _ in comparable(await payloads(pod))] == [
        batch for batch, _ in comparable(recorded)
    ]


async def test_hit_needs_the_window_group_which_may_have_larger_blocks(start_pod, http):
    pod = await start_pod(sliding_window=64, window_block_size=32)
    assert [await cached(http, pod, prompt=TOKENS, max_tokens=1) for _ in range(2)] == [0, 96]
    await post(http, pod, "/simulated/evict-window", blocks=1)
    full, window, removed = await events(pod)
    assert (window["block_size"], window["block_hashes"]) == (32, full["block_hashes"][3::2])
    assert (removed["group_idx"], removed["block_hashes"]) == (1, window["block_hashes"][:1])
    assert await cached(http, pod, prompt=TOKENS, max_tokens=1) == 0


def with_image(url):
    parts = ["b" * 20, {"type": "image_url", "image_url": {"url": url}}]
    messages = [{"role": "system", "content": "aaaa"}, {"role": "user", "content": parts}]
    return {"messages": messages, "max_tokens": 1}


async def test_image_changes_the_blocks_from_its_own_on_and_is_not_fetched(start_pod, http):
    fetches = []
    async with await asyncio.start_server(lambda *_: fetches.append(1), "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        pod = await start_pod(media_tokens=24)
        replies = [
            await post(http, pod, "/v1/chat/completions", **with_image(url + n)) for n in "ABA"
        ]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 16, 64]
    first, second = await events(pod)
    [[name, _]] = first["extra_keys"][1]
    assert first["extra_keys"] == [None, [[name, 4]], [[name, -12]], None]  # as vLLM's for 20 to 44
    assert first["token_ids"][20:44] == [PLACEHOLDER_TOKEN] * 24
    assert (second["token_ids"], fetches) == (first["token_ids"][16:], [])
    refused = await post(http, await start_pod(), "/v1/chat/completions", **with_image(url))
    assert "not a multimodal model" in refused["error"]["message"]


async def test_split_request_is_computed_on_one_pod_and_cached_on_both(start_pod, http):
    prefill, decode = await start_pod(), await start_pod()
    await complete(http, prefill, prompt=TOKENS[:50])
    split = {"x-prefiller-host-port": f"{prefill.endpoint},{decode.endpoint}"}
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    response = await complete(http, decode, split, max_tokens=5, **usage)
    last = json.loads((await response.text()).split("data: ")[-2])
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 48  # the prefill pod's
    assert response.headers["x-simulated-prefiller"] == prefill.endpoint
    assert (prefill.runner.metrics.output_tokens, decode.runner.metrics.output_tokens) == (2, 5)
    assert (decode.runner.metrics.hit_tokens, decode.runner.metrics.received_tokens) == (0, 99)
    assert [event["token_ids"] for event in await events(decode)] == [TOKENS[:96]]
    assert [await cached(http, pod, prompt=TOKENS) for pod in (prefill, decode)] == [96, 96]


async def test_transfer_parameters_alone_split_a_request(start_pod, http):
    prefill, decode = await start_pod(), await start_pod()
    asked = {"prompt": LONG, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    first = await post(http, prefill, "/v1/completions", **asked)
    hit = await cached(http, decode, kv_transfer_params=first["kv_transfer_params"])
    assert hit == first["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize("name", ["localhost:{port}", "127.0.0.1:{port}/x"])
async def test_prefill_pod_must_be_a_loopback_address_or_listed(start_pod, http, name):
    prefill = await start_pod()
    split = {"x-prefiller-host-port": name.format(port=prefill.port)}
    decode = await start_pod()
    assert (await complete(http, decode, split)).status == 403
    assert prefill.runner.metrics.finished == 0


async def test_failure_of_the_prefill_pod_is_the_requests(start_pod, http):
    prefill = await start_pod()
    name = f"localhost:{prefill.port}"
    decode = await start_pod(prefillers=(name,))
    split = {"x-prefiller-host-port": name}
    assert (await complete(http, decode, split)).status == 200
    prefill.switch(requests="fail")
    assert (await complete(http, decode, split)).status == 500
    await prefill.stop()
    assert (await complete(http, decode, split)).status == 502
