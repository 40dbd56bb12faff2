"""The simulated pod, given the requests that real vLLM got, must answer and publish as it did."""

import asyncio
import json
import re
from base64 import b64decode
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import msgspec
import pytest
import zmq
import zmq.asyncio
from prometheus_client.parser import text_string_to_metric_families

from picker.analysis.calculators.profiles import PROFILES

OWN = Path(__file__).parents[2] / "fixtures" / "vllm"
SMALL_SERVER = {
    "model": "smol",
    "adapters": ("demo-lora",),
    "block_size": 32,
    "max_model_len": 512,
    "cache_tokens": 24 * 32,
}


@pytest.fixture(params=["own", "outside"])
def captures(request):
    return OWN if request.param == "own" else request.getfixturevalue("shared_data") / "vllm"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def replay(pod, first=0, rank=0):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.connect(f"tcp://127.0.0.1:{pod.publisher.ports[1] + rank}")
        await dealer.send_multipart([b"", first.to_bytes(8)])
        replies = [await dealer.recv_multipart()]
        while replies[-1][-1]:
            replies.append(await dealer.recv_multipart())
        return replies


def comparable(payloads):
    """Batches with hashes numbered by first sight, and token ids by count: replies differ."""
    numbers = {None: None}
    batches = []
    for payload in payloads:
        _, events, rank = msgspec.msgpack.decode(payload)
        for event in events:
            if "block_hashes" in event:
                hashes = event["block_hashes"]
                event["block_hashes"] = [numbers.setdefault(h, len(numbers)) for h in hashes]
            if "token_ids" in event:
                event["parent_block_hash"] = numbers[event["parent_block_hash"]]
                event["token_ids"] = len(event["token_ids"])
        batches.append(([list(event.items()) for event in events], rank))
    return batches


async def test_same_requests_give_the_same_hits_and_event_batches(captures, start_pod, http):
    profile = replace(PROFILES["8b-1xh100"], step_tokens=512 if captures == OWN else 128)
    pod = await start_pod(**SMALL_SERVER, profile=profile)
    capture = lines(captures / "kv_events.jsonl")
    quoted = []  # real prompt and reply, and ours: a later prompt must quote ours

    async def exchange(asked, answered):
        if asked["step"] == "first_request_after_reset":
            await http.post(pod.url + "/reset_prefix_cache")
        real = answered["body"]
        prompt = real.get("prompt_token_ids") or asked["body"]["prompt"]
        for theirs, ours in quoted:
            if prompt[: len(theirs) - 1] == theirs[:-1]:
                prompt = ours[:-1] + prompt[len(ours) - 1 :]
        body = asked["body"] | {"prompt": prompt, "return_token_ids": True}
        body["max_tokens"] = real["usage"]["completion_tokens"]
        mine = await (await http.post(pod.url + "/v1/completions", json=body)).json()
        if real_reply := real.get("choices", [{}])[0].get("token_ids"):
            quoted.append((prompt + real_reply, prompt + mine["choices"][0]["token_ids"]))
        return [b["usage"]["prompt_tokens_details"]["cached_tokens"] for b in (mine, real)]

    exchanges = (x for x in capture if x["kind"] != "zmq" and x["step"] != "reset_while_idle")
    for step, group in groupby(exchanges, lambda x: x["step"]):
        group = list(group)
        half = len(group) // 2
        pod.runner.engine.slowdown = 50 if half > 1 else 0.01  # requests sent together must overlap
        pairs = await asyncio.gather(*map(exchange, group[:half], group[half:]))
        assert sorted(mine for mine, _ in pairs) == sorted(real for _, real in pairs), step

    real_batches = [b64decode(x["frames"][2]) for x in capture if x["kind"] == "zmq"]
    mine = comparable(reply[-1] for reply in (await replay(pod))[:-1])
    assert mine == comparable(real_batches)


async def test_replay_is_framed_as_recorded(captures, start_pod, http):
    pod = await start_pod()
    for word in ("one", "two"):
        await http.post(pod.url + "/v1/completions", json={"prompt": word * 9, "max_tokens": 1})
    real = [list(map(b64decode, f)) for f in lines(captures / "kv_replay.jsonl")[0]["received"]]
    mine = await replay(pod, 1)
    assert mine[0][:3] == [b"", f"kv@{pod.endpoint}@simulated".encode(), real[1][2]]
    assert mine[1:] == real[-1:] == await replay(pod, 99)


@pytest.mark.parametrize(
    ("release", "recorded"), [("0.23.0", "0.23.0"), ("0.25.1", "0.24.0"), ("0.32.0", "0.33.0")]
)
async def test_each_wire_format_matches_its_release(
    shared_data, start_pod, http, release, recorded
):
    versions = lines(shared_data / "vllm" / "kv_events_by_version.jsonl")
    [real] = [version for version in versions if version["version"] == recorded]
    pod = await start_pod(release=release, block_size=4, adapters=("ad",), byte_hashes=True)
    body = {"model": "ad", "cache_salt": "salt", "prompt": list(range(8)), "max_tokens": 1}
    await http.post(pod.url + "/v1/completions", json=body)
    replies = await replay(pod)
    assert replies[-1] == list(map(b64decode, real["replay"][-1]))
    [mine] = msgspec.msgpack.decode(replies[0][-1])[1]
    [theirs] = msgspec.msgpack.decode(b64decode(real["live"][1][2]))[1]
    hashes, kind = (1, 10) if release == "0.23.0" else ("block_hashes", "kv_cache_spec_kind")
    assert [len(digest) for digest in mine[hashes]] == [32, 32]
    theirs[hashes], theirs[kind] = mine[hashes], "full_attention"
    assert mine == theirs


def shape(value, path=""):
    """Every path to a value that is not null, with the value's type."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in shape(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in shape(item, f"{path}[]")}
    if path.endswith((".type", ".object", "_reason", ".status", ".role", ".code")) and value:
        return {(path, value)}
    return set() if value is None else {(path, type(value).__name__)}


def messages(text):
    """The shapes in a body or stream, with repeats folded: chunks can be joined."""
    found = re.findall(r"^(?:event: (.*)\n)?data: (.*)$", text, re.M) or [("", text)]
    shapes = [
        (name, {data} if data == "[DONE]" else shape(json.loads(data))) for name, data in found
    ]
    return [one for one, _ in groupby(shapes)]


async def test_responses_have_the_recorded_shapes(captures, start_pod, http):
    recorded = lines(captures / "responses.jsonl")
    pod = await start_pod(model=recorded[0]["request"]["model"], time_scale=1, block_size=32)
    for real in recorded:
        if real["name"] == "too_long":
            real["request"]["max_tokens"] = 131_072
        response = await http.post(pod.url + real["path"], json=real["request"])
        assert response.status == real["status"], real["name"]
        assert response.headers["content-type"] == real["headers"]["content-type"]
        mine, theirs = messages(await response.text()), messages(real["body"])
        if len(mine) == len(theirs) - 1:  # a busy machine joined all the text into one chunk
            theirs = [m for m in theirs if m in mine]
        assert [name for name, _ in mine] == [name for name, _ in theirs], real["name"]
        for (_, ours), (_, real_shape) in zip(mine, theirs, strict=True):
            if real["path"].endswith(("/responses", "/render")):  # these echo many defaults
                assert ours <= real_shape, real["name"]
            else:
                assert ours == real_shape, real["name"]


async def test_metrics_and_listings_use_the_recorded_names(start_pod, http):
    def series(page):
        families = text_string_to_metric_families(page)
        return {s.name: (f.type, set(s.labels)) for f in families for s in f.samples}

    pod = await start_pod()
    mine = series(await (await http.get(pod.url + "/metrics")).text())
    real = series((OWN / "metrics.txt").read_text())
    assert mine.pop("vllm:cache_config_info")[1] <= real["vllm:cache_config_info"][1]
    assert len(mine) > 30
    assert mine.items() <= real.items()
    for path, file in [("/v1/models", "models"), ("/kv_event_sources", "kv_event_sources")]:
        listing = await (await http.get(pod.url + path)).json()
        assert shape(listing) <= shape(json.loads((OWN / f"{file}.json").read_text()))
