"""Decoding KV-event payloads, and predicting real servers' hits from them."""

import json
import tracemalloc
from base64 import b64decode
from pathlib import Path
from random import Random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.facts import (
    BlocksOffloaded,
    BlocksRemoved,
    CacheCleared,
    CacheIsHybrid,
    EventsLost,
    ModelsListed,
    PodAdded,
    TokensStored,
    WindowStored,
)
from picker.core.index.keys import MAX_KEYED_TOKENS
from picker.core.router import Router
from picker.core.scoring.selector import Request
from picker.engines.pod_api import parse_models
from picker.engines.vllm.kv_events import MAX_BLOCK_SIZE, MAX_EVENTS, EventReader
from tests.engines.scripted_pod import as_array, packed, payload, removed, stored

FIXTURES = Path(__file__).parents[2] / "fixtures" / "vllm"
POD = "10.0.0.4:8000"


def read(data):
    return EventReader(POD).read(data)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def predicted_and_reported(folder, models, *, unreadable_steps=()):
    """Predictions come from events alone: the router remembers none of the requests."""
    router, reader = Router(Random(0)), EventReader(POD)
    router.observe(PodAdded(POD), 0)
    router.observe(ModelsListed(POD, parse_models((folder / models).read_bytes())), 0)
    predicted, reported = {}, {}
    for line in lines(folder / "kv_events.jsonl"):
        step, body = line["step"], line.get("body") or {}
        if line["kind"] == "zmq" and step not in unreadable_steps:
            for observation in reader.read(b64decode(line["frames"][2])):
                router.observe(observation, 0)
        elif line["kind"] == "request" and isinstance(body.get("prompt"), list):
            content, salt = packed(body["prompt"]), body.get("cache_salt")
            reservation = router.route(
                Request(router.prompt(content, model=body["model"], salt=salt)), 0
            )
            predicted[step] = reservation.decision.chosen.inputs.cached_tokens
            router.finish(reservation, served=False)
        elif line["kind"] == "response" and step in predicted:
            reported[step] = body["usage"]["prompt_tokens_details"]["cached_tokens"]
    return predicted, reported


def test_recorded_events_predict_every_recorded_hit():
    predicted, reported = predicted_and_reported(FIXTURES, "models.json")
    assert predicted == reported
    assert len(reported) == 21
    assert set(reported.values()) == {0, 32, 64, 96}


def test_outside_capture_with_adapters_is_predicted_too(shared_data):
    predicted, reported = predicted_and_reported(
        shared_data / "vllm", "models_lora.json", unreadable_steps={"full_report_mode"}
    )
    wrong = {step for step in reported if predicted[step] != reported[step]}
    assert wrong == {
        "prompt_logprobs_skips_cache",
        "first_request_after_reset",  # These two are sent before the event that explains them.
        "two_identical_at_once",
    }
    assert len(reported) > 15


def test_every_release_is_read_alike(shared_data):
    releases = lines(shared_data / "vllm" / "kv_events_by_version.jsonl")
    assert len(releases) > 3
    for release in releases:
        first, with_adapter, removal, clear = (read(b64decode(m[2])) for m in release["live"])
        assert first == [TokensStored(POD, [2**64 - 5, 7], None, packed(range(8)), 4)]
        assert removal in ([BlocksRemoved(POD, [7])], [BlocksRemoved(POD, [7], group=0)])
        assert clear == [CacheCleared(POD)]
        named = [] if release["version"] == "0.10.2" else [("ad", "salt", b"\x01" * 32)]
        assert [(each.adapter, each.salt, each.hashes[0]) for each in with_adapter] == named


def test_predictions_for_a_hybrid_model_equal_the_captured_hits(shared_data):
    router, reader = Router(Random(0)), EventReader(POD)
    router.observe(PodAdded(POD), 0)
    for line in lines(shared_data / "vllm" / "kv_events_hybrid_mm.jsonl")[:4]:
        decision = router.preview(Request(router.prompt(packed(line["prompt"]))), 0)
        assert decision.chosen.held_tokens == line["hit_tokens"]
        for observation in reader.read(b64decode(line["payload"])):
            router.observe(observation, 0)


def test_window_groups_are_read_after_the_full_group_and_each_apart():
    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 8}
    observations = read(
        payload(
            stored(1, group_idx=0, **window),
            stored(1, group_idx=2, **window),
            stored(1, group_idx=1, kv_cache_spec_kind="full_attention"),
            *(removed(block, group_idx=group) for group in (0, 2, 1) for block in (1, 2)),
        )
    )
    assert observations == [
        CacheIsHybrid(POD),
        TokensStored(POD, [1], None, packed(range(4)), 4),
        BlocksRemoved(POD, [1, 2]),
        WindowStored(POD, [1], 4, 8),
        WindowStored(POD, [1], 4, 8, group=2),
        BlocksRemoved(POD, [1, 2], "window", group=0),
        BlocksRemoved(POD, [1, 2], "window", group=2),
    ]


def test_image_captures_give_only_the_text_before_the_image(shared_data):
    blocks = {
        line["step"]: [
            len(each.hashes) if isinstance(each, TokensStored) else each
            for each in read(b64decode(line["payload"]))
        ]
        for line in lines(shared_data / "vllm" / "kv_events_hybrid_mm.jsonl")
    }
    assert (blocks["image_A"], blocks["image_B"]) == ([1], [])


def test_groups_that_cannot_be_followed_leave_the_main_one_alone():
    observations = read(
        payload(
            stored(1, group_idx=0, kv_cache_spec_kind="sliding_window"),
            removed(3, group_idx=0),
            stored(1, group_idx=1, kv_cache_spec_kind="full_attention"),
            stored(1, group_idx=2, kv_cache_spec_kind="full_attention"),
            removed(1, group_idx=0),
            removed(2, group_idx=1),
        )
    )
    assert observations == [
        CacheIsHybrid(POD, has_unknown_group=True),
        TokensStored(POD, [1], None, packed(range(4)), 4),
        BlocksRemoved(POD, [2]),
        BlocksRemoved(POD, [3], "window", group=0),
        BlocksRemoved(POD, [1], "window", group=0),
    ]


@pytest.mark.parametrize("medium", ["CPU", "cpu", "Cpu"])
def test_a_medium_is_read_in_any_letter_case(medium):
    events = stored(1, medium=medium, tokens=[], block_size=0), removed(1, medium=medium)

    assert read(payload(*events)) == [
        BlocksOffloaded(POD, [1], "cpu"),
        BlocksRemoved(POD, [1], "cpu"),
    ]


def test_offload_events_name_their_tier_with_or_without_tokens():
    observations = read(
        payload(
            stored(1, medium="CPU", tokens=[], block_size=0),
            stored(3, medium="CPU", tokens=[], block_size=0),
            stored(2, medium="STORAGE"),
            removed(1),
            removed(1, medium="CPU"),
            removed(2, medium="STORAGE"),
        )
    )
    assert observations == [
        BlocksOffloaded(POD, [1, 3], "cpu"),
        TokensStored(POD, [2], None, packed(range(4)), 4, tier="storage"),
        BlocksRemoved(POD, [1]),
        BlocksRemoved(POD, [1], "cpu"),
        BlocksRemoved(POD, [2], "storage"),
    ]


@pytest.mark.parametrize(
    "events",
    [
        lambda: [None] * (MAX_EVENTS + 1),
        lambda: [removed(*[1] * (MAX_EVENTS + 1))],
        lambda: [stored(1, tokens=[0] * (MAX_KEYED_TOKENS + 1))],
        lambda: [stored(1, extra_keys=[["x" * (5 << 20)]])],
        lambda: [stored(1, extra_keys=[[]] * (MAX_EVENTS + 1))],
        lambda: [*[7] * 100, removed(1)],
    ],
)
def test_batch_past_a_limit_counts_as_lost(events):
    assert read(payload(*events())) == [EventsLost(POD)]


@pytest.mark.parametrize(
    "event",
    [
        stored(1, medium="TAPE"),
        stored(1, tokens=[], block_size=0),
        stored(1, tokens=[0] * (MAX_BLOCK_SIZE + 1), block_size=MAX_BLOCK_SIZE + 1),
        removed(1, medium="TAPE"),
        stored(1, tokens=range(40)),
        stored(1, lora_id=3),
        stored(1, extra_keys=[[["image", 0]]]),
        stored(1, extra_keys=[[b"embedding digest"]]),
        {"type": "Unheard", "block_hashes": 1},
    ],
)
def test_event_that_says_nothing_usable_is_passed_over(event):
    assert read(payload(event)) == []


@pytest.mark.parametrize(
    ("adapter", "keys", "salt"),
    [(None, ["s"], "s"), ("a", ["a"], None), ("a", ["a", "s"], "s"), ("a", ["a", "a"], "a")]
    + [(None, ["s" * length], "s" * length) for length in (31, 32, 300, 70_000)],
    ids=lambda value: repr(value)[:12],
)
def test_adapter_is_not_taken_for_the_salt(adapter, keys, salt):
    [observation] = read(payload(stored(1, lora_name=adapter, extra_keys=[keys])))
    assert (observation.adapter, observation.salt) == (adapter, salt)


@pytest.mark.parametrize("nested", [[[[[]]]] * 200_000, [[{"a": [[]] * 500_000}]]])
def test_nested_extra_keys_are_never_built(nested):
    data = payload(stored(1, extra_keys=[nested]))
    tracemalloc.start()
    try:
        observations, (_, peak) = read(data), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert observations == []
    assert peak < len(data)


def test_resets_in_a_row_are_one():
    assert read(payload(*[{"type": "AllBlocksCleared"}] * 3)) == [CacheCleared(POD)]


def test_removals_merge_but_never_across_a_store():
    observations = read(payload(removed(1), removed(2), stored(1), removed(1)))
    assert [each.hashes for each in observations] == [[1, 2], [1], [1]]


@pytest.mark.parametrize(
    "event", [stored(1, tokens=[-1] * 4), stored(1, tokens=[2**32] * 4), removed("x"), 7, [], {}]
)
def test_damaged_event_spares_the_rest_of_its_batch(event):
    assert read(payload(event, removed(5))) == [BlocksRemoved(POD, [5]), EventsLost(POD)]


handles = st.lists(st.integers(0, 2**64 - 1) | st.binary(min_size=32, max_size=32), min_size=1)


@given(handles, st.integers(0, 2**32 - 1000), st.booleans())
def test_store_survives_either_encoding(hashes, first_token, array_form):
    tokens = range(first_token, first_token + 4 * len(hashes))
    event = stored(*hashes, tokens=tokens)
    observations = read(payload(as_array(event) if array_form else event))
    assert observations == [TokensStored(POD, hashes, None, packed(tokens), 4)]


anything = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=4),
)


@given(st.sampled_from([*stored(1), "extra_keys", "group_idx"]), anything)
def test_any_value_in_any_field_keeps_tokens_and_blocks_in_step(field, value):
    for each in read(payload(stored(1, 2) | {field: value})):
        if isinstance(each, TokensStored):
            assert len(each.tokens) == 4 * len(each.hashes) * each.block_size > 0


@given(st.data())
def test_corrupted_payload_never_raises(data):
    whole = bytearray(msgspec.msgpack.encode([1.5, [stored(1, 2), as_array(removed(3))], 0]))
    cut = data.draw(st.integers(0, len(whole) - 1))
    assert read(bytes(whole[:cut])) == [EventsLost(POD)]
    whole[cut] = data.draw(st.integers(0, 255))
    assert all(each.pod == POD for each in read(bytes(whole)))
