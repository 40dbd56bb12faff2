"""Data-parallel ranks, LoRA adapters and several models in one pool, through real Envoy."""

import contextlib
import http.client
import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from picker.analysis.calculators.profiles import DEFAULT_PROFILE, PROFILES
from tests.support import chats
from tests.support.background import in_background
from tests.support.chats import CHAT, chat, words
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until

RANK = "x-data-parallel-rank"
# In real time, or a queue would cost less than loading an adapter.
pod = partial(chats.pod, profile=replace(PROFILES[DEFAULT_PROFILE], max_sequences=1), time_scale=1)


@pytest.fixture(scope="module")
def pool(tokenizer, tmp_path_factory):
    """Each case has a model of its own, so all of them also test a pool of several models."""
    pods = {
        "shared port": pod(model="shared port", adapters=(), ranks=2),
        **{
            f"port {rank}": pod(model="own port", adapters=(), first_rank=rank) for rank in range(2)
        },
        # The seed and the order both change an adapter's number.
        "x": pod(model="base", adapters=("x", "y"), hash_seed=1),
        "y": pod(model="base", adapters=("y", "x"), hash_seed=5),
        "base": pod(model="base", adapters=("x", "y"), hash_seed=9),
        "old": pod(model="growing", adapters=("late",)),
        "new": pod(model="growing", adapters=(), max_loras=1),
    }
    folder = tmp_path_factory.mktemp("shapes")
    file = folder / "endpoints"

    def list_all_but(*left_out):
        file.write_text("\n".join(p.endpoint for name, p in pods.items() if name not in left_out))

    with in_background(*pods.values()):
        list_all_but("new")
        with PickerProcess(folder, "--endpoints-file", file, "--tokenizer", tokenizer) as picker:
            yield SimpleNamespace(picker=picker, pods=pods, list_all_but=list_all_but)


def served(picker, body, headers=None):
    """The pod's own word on who answered."""
    with send(picker.port, CHAT, body, headers) as response:
        assert response.status == 200, response.read()
        return response.headers["x-simulated-pod"], int(response.headers["x-simulated-rank"])


def warm(picker, target, body, name=None, headers=None):
    """Goes round the picker, so that only the pod's events can tell it."""

    def blocks():
        return picker.metric("picker_index_blocks", endpoint=name or target.endpoint)

    before = blocks()
    with send(target.port, CHAT, body, headers) as response:
        prompt_tokens = json.load(response)["usage"]["prompt_tokens"]
    wait_until(lambda: blocks() >= before + prompt_tokens // target.settings.block_size)


def load_of(picker, name):
    return [
        picker.metric(f"picker_pod_requests_{n}", endpoint=name) for n in ("running", "waiting")
    ]


@contextlib.contextmanager
def fifty_waiting(picker, target, name, headers=None):
    body = json.dumps(chat("endless", model=target.settings.model, max_tokens=4000))
    with contextlib.ExitStack() as stack:
        for _ in range(51):
            connection = http.client.HTTPConnection("127.0.0.1", target.port)
            stack.callback(connection.close)
            connection.request("POST", CHAT, body, headers or {})
        wait_until(lambda: load_of(picker, name) == [1, 50])
        # Load that the picker did not send counts once a second scrape has shown it.
        wait_until(lambda: is_priced_as_busy(picker, target.settings.model, name))
        yield


def is_priced_as_busy(picker, model, name):
    _, record = routed(picker, CHAT, chat("short", model=model))
    return any(c["endpoint"] == name and c["inputs"]["in_flight"] for c in record["candidates"])


@pytest.mark.parametrize("model", ["shared port", "own port"])
def test_cache_and_load_are_kept_for_each_rank(pool, model):
    picker = pool.picker
    if model == "shared port":
        first = second = pool.pods[model]
        name, headers = f"{second.endpoint}#1", {RANK: "1"}
    else:
        first, second = pool.pods["port 0"], pool.pods["port 1"]
        name, headers = second.endpoint, None
    body = chat(words(model, 400), model=model)
    warm(picker, second, body, name, headers)
    wait_until(lambda: load_of(picker, name) == [0, 0])

    _, record = routed(picker, CHAT, body)

    assert (record["endpoint"], record.get("rank")) == (second.endpoint, headers and 1)
    assert record["predicted_cached_tokens"] == record["cached_tokens"] > 350
    # Several, as a pod that is given no rank takes its ranks in turn. A client cannot choose.
    assert {served(picker, body, {RANK: "0"}) for _ in range(3)} == {(second.endpoint, 1)}
    with fifty_waiting(picker, second, name, headers):
        assert load_of(picker, first.endpoint)[1] == 0
        _, record = routed(picker, CHAT, body)
        assert record["best_cached_tokens"] > 350
        assert record["predicted_cached_tokens"] == record["cached_tokens"] == 0
        assert served(picker, body) == (first.endpoint, 0)


def test_each_ranks_responses_count_for_its_own_status(pool):
    picker, target = pool.picker, pool.pods["shared port"]
    name = f"{target.endpoint}#1"
    wait_until(lambda: load_of(picker, name) == [0, 0])
    body = chat(words("status", 400), model="shared port")
    warm(picker, target, body, name, {RANK: "1"})

    def reports():
        served(picker, body)
        rows = json.loads(picker.admin("/status.json")[1])["pods"]
        return [row["reports_cached_tokens"] for row in rows if row["endpoint"] == name]

    wait_until(lambda: reports() == [True])


def test_an_adapter_returns_to_its_own_cache_and_earns_nothing_from_another(pool):
    picker, text = pool.picker, words("identity", 400)
    homes = {name: pool.pods[name] for name in ("x", "y", "base")}
    for model, home in homes.items():
        warm(picker, home, chat(text, model=model))

    for model in [*homes, *reversed(homes)]:
        _, record = routed(picker, CHAT, chat(text, model=model))

        credited = [c["endpoint"] for c in record["candidates"] if c["inputs"]["cached_tokens"]]
        assert credited == [record["endpoint"]] == [homes[model].endpoint]
        assert "adapter_s" not in record["candidates"][0]["terms"]  # Its events showed it loaded.
        assert record["predicted_cached_tokens"] == record["cached_tokens"] > 350


def test_a_model_goes_only_to_its_own_pods_wherever_the_prompt_is_cached(pool):
    picker, text = pool.picker, words("models", 400)
    warm(picker, pool.pods["base"], chat(text, model="base"))

    _, record = routed(picker, CHAT, chat(text, model="own port"))
    _, unknown = routed(picker, CHAT, chat(text, model="unheard of"))

    own = {pool.pods[f"port {rank}"].endpoint for rank in range(2)}
    assert {each["endpoint"] for each in record["candidates"]} == own
    assert (record["status"], record["best_cached_tokens"]) == (200, 0)
    assert unknown["status"] == 404


def test_a_new_pod_gets_an_adapters_traffic_once_it_has_loaded_it(pool):
    picker, old, new = pool.picker, pool.pods["old"], pool.pods["new"]
    body = chat("hello", model="late")

    def candidates(model):
        _, record = routed(picker, CHAT, chat("hello", model=model))
        assert record["status"] == 200
        return {each["endpoint"]: each["terms"].get("adapter_s") for each in record["candidates"]}

    pool.list_all_but()
    wait_until(
        lambda: list(candidates("late")) == [old.endpoint] and len(candidates("growing")) > 1
    )
    assert {served(picker, body)[0] for _ in range(5)} == {old.endpoint}

    adapter = {"lora_name": "late", "lora_path": "late"}
    assert send(new.port, "/v1/load_lora_adapter", adapter).status == 200
    wait_until(lambda: new.endpoint in candidates("late"))  # Though no request has used it there.
    with fifty_waiting(picker, old, old.endpoint):
        assert served(picker, body)[0] == new.endpoint

    pool.list_all_but("old")
    wait_until(lambda: candidates("late") == {new.endpoint: None})
