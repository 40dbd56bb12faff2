"""SGLang's events: recorded ones against the hits that it reported, and the kinds not recorded."""

import base64
import json
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest

from picker.core.facts import EventsLost
from picker.core.scoring.selector import Request
from picker.engines.sglang.kv_events import EventReader
from tests.engines.scripted_pod import packed, payload, removed, stored
from tests.support.protocol.fuzz import mutated
from tests.support.routing import expected_hit, router_with

RECORDED = Path(__file__).parents[2] / "fixtures" / "sglang"


def steps(page_size):
    for line in (RECORDED / f"kv_events_{page_size}.jsonl").read_text().splitlines():
        step = json.loads(line)
        yield step, [list(map(base64.b64decode, frames)) for frames in step["batches"]]


def read(*events):
    return EventReader("a", lambda: "base").read(payload(*events))


def apply(router, *events):
    for observation in read(*events):
        router.observe(observation, 0)


@pytest.mark.parametrize("page_size", [1, 16])
def test_recorded_events_predict_every_reported_hit(page_size):
    router, reader, hits = router_with("a"), EventReader("a", str), {}
    for step, batches in steps(page_size):
        if "input_ids" in step:
            hit = expected_hit(router, "a", packed(step["input_ids"]), salt=step.get("cache_salt"))
            assert hit == step["cached_tokens"], step["step"]
            hits[step["step"]] = hit
        for frames in batches:
            for observation in reader.read(reader.unframe(frames)[1]):
                router.observe(observation, 0)

    assert hits["branch"] == 37 // page_size * page_size
    assert hits["unsalted"] == 0 < hits["salted_again"]
    assert hits["evicted"] < hits["warm"]


def test_an_adapters_blocks_go_by_the_name_that_requests_give():
    assert read(stored(-1, lora_name="poet"))[0].adapter == "base:poet"


@pytest.mark.parametrize(
    ("medium", "tier"), [("CPU_PINNED", "cpu"), ("disk", "storage"), ("EXTERNAL", "storage")]
)
def test_offloaded_blocks_outlast_those_on_the_gpu(medium, tier):
    router = router_with("a")
    apply(router, stored(-1, -2), stored(-1, -2, medium=medium), removed(-1, -2))
    request = Request(router.prompt(packed(range(9))))

    chosen = router.preview(request, 0).chosen
    assert (chosen.inputs.cached_tokens, chosen.inputs.fetched_tokens, chosen.tier) == (0, 8, tier)
    apply(router, removed(-1, -2, medium=medium))
    assert router.preview(request, 0).chosen.inputs.fetched_tokens == 0


def test_other_owners_media_and_types_are_skipped():
    unknown = stored(1, ownership="kvcr"), removed(1, ownership="kvcr"), stored(1, medium="TAPE")
    assert read(*unknown, {"type": "New"}) == []


def pairs(hashes, ids, parent=None):
    return stored(*hashes, parent=parent, tokens=pairwise(ids), block_size=1)


def test_eagle_prompts_that_part_share_a_token_until_both_have_left():
    router = router_with("a")
    apply(router, pairs([-1, -2, -3], [5, 6, 7, 8]))
    fork = router.route(Request(router.prompt(packed([5, 6, 9, 9]))), 0)
    apply(router, pairs([-4, -5], [6, 9, 9], parent=-1))
    router.finish(fork, served=False, cached_tokens=1)
    assert expected_hit(router, "a", packed([5, 6, 7, 8, 1])) == 3

    apply(router, removed(-2, -3))
    assert expected_hit(router, "a", packed([5, 6, 9, 9, 1])) == 3
    apply(router, removed(-4, -5, -1))
    assert len(router.index) == 0


@pytest.mark.parametrize(
    "bad",
    [
        stored(1, tokens=[1]),
        stored(1, tokens=[-1] * 4),
        stored(1, tokens=[[1, 2], 3, 4, 5]),
        stored(1, tokens=[1, [2, 3], 4, 5]),
        removed(1 << 63),
        7,
    ],
)
def test_an_unreadable_event_spoils_no_other(bad):
    assert read(bad, stored(2)) == [*read(stored(2)), EventsLost("a")]


def test_no_damage_to_a_batch_raises():
    rng, reader, router = Random(0), EventReader("a", str), router_with("a")
    payloads = [frames[2] for _, batches in steps(16) for frames in batches]
    lost = 0
    for _ in range(500):
        for observation in reader.read(mutated(rng, rng.choice(payloads))):
            router.observe(observation, 0)
            lost += isinstance(observation, EventsLost)
    assert 0 < lost < 500
