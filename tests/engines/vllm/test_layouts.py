"""On every cache layout, predictions equal the hits that vLLM's real scheduler gave."""

import json
from contextlib import closing
from random import Random

import pytest

from picker.core.facts import PodRemoved
from picker.core.index.snapshot import CacheRestorer, export_cache, pack_prompt, unpack_prompt
from picker.engines.vllm.kv_events import EventReader
from picker.engines.vllm.metrics import MetricsPage
from tests.support.layout_recordings import recording, steps_of
from tests.support.layout_trial import Pool
from tests.support.real_parts.real_scheduler import LAYOUTS

POD = "pod"
HYBRIDS_WITH_EAGLE = {"window-full+eagle": 16, "mamba+eagle": 528}  # With their block sizes.
INEXACT = ("dense+ngram", *HYBRIDS_WITH_EAGLE)
SPECULATES = b'vllm:spec_decode_num_drafts_total{engine="0"} 0.0\n'


def mispredicted(pool, steps):
    """The steps whose prediction was wrong: their number, the prediction and the hit."""
    wrong = []
    for number, step in enumerate(steps):
        reservation = pool.router.route(pool.request(step.prompt), number)
        pool.hear(POD, step.payloads)
        reported = None if step.name == "prompt_logprobs" else step.cached_tokens
        pool.router.finish(reservation, served=True, cached_tokens=reported)
        if reported not in (None, predicted := reservation.decision.chosen.held_tokens):
            wrong.append((number, predicted, reported))
        assert not pool.router.pods[POD].distrusts_events
    return wrong


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each not in INEXACT])
def test_every_recorded_hit_is_predicted(layout):
    metrics, steps = recording(layout)

    assert mispredicted(Pool({POD: metrics}), steps) == []
    assert sum(step.cached_tokens > 0 for step in steps) > 10
    assert any(e["type"] == "BlockRemoved" for step in steps for b in step.batches for e in b)


def test_speculation_that_drops_no_block_is_learned_from_one_hit():
    metrics, steps = recording("dense+ngram")

    [(_, predicted, reported)] = mispredicted(Pool({POD: metrics}), steps)

    assert predicted == reported - 16


@pytest.mark.parametrize(("layout", "size"), HYBRIDS_WITH_EAGLE.items())
def test_a_hybrid_with_eagle_is_exact_unless_the_prompt_ends_with_its_match(layout, size):
    metrics, steps = recording(layout)

    wrong = mispredicted(Pool({POD: metrics}), steps)

    assert len(wrong) <= 3
    assert all(len(steps[number].prompt) == hit + size for number, _, hit in wrong)


def test_outside_recordings_are_predicted_too(shared_data):
    wrong = {}
    for path in (shared_data / "vllm" / "layouts").glob("*.jsonl"):
        about, *lines = path.read_text().splitlines()
        metrics = json.loads(about)["cache_config_info"].encode() + b"\n"
        pool = Pool({POD: metrics + SPECULATES * (path.stem == "eagle")})
        wrong[path.stem] = mispredicted(pool, steps_of(lines))

    assert len(wrong) == 10
    assert wrong == {layout: [] for layout in wrong}


@pytest.mark.parametrize("layout", ["dense+ngram", "gemma4", "mamba-unit", "window-only"])
def test_a_replica_that_takes_the_index_predicts_as_well(layout):
    metrics, steps = recording(layout)
    old, new = Pool({POD: metrics}), Pool({POD: metrics})
    mispredicted(old, steps[:24])

    with closing(CacheRestorer(new.router.pods[POD].cache)) as restorer:
        for piece in export_cache(old.router.pods[POD].cache):
            restorer.add(piece)

    assert mispredicted(new, steps[24:]) == []


@pytest.mark.parametrize("layout", ["mamba-unit", "window-only"])
def test_events_are_placed_by_the_keys_of_a_peers_prompt(layout):
    metrics, steps = recording(layout)
    peer, pool = Pool({POD: metrics}), Pool({POD: metrics})
    for step in steps:
        request = pool.request(step.prompt)
        assert pool.router.preview(request, 0).chosen.held_tokens == step.cached_tokens
        theirs = unpack_prompt(pack_prompt(peer.router.route(request, 0).pending))
        reservation = pool.router.adopt(POD, theirs, False, 0)
        pool.hear(POD, step.payloads)
        pool.router.finish(reservation, served=True)


@pytest.mark.parametrize("layout", ["gemma3", "gemma4", "mamba", "mamba-unit", "window-only"])
def test_true_events_stay_trusted_when_requests_queue_behind_each_other(layout):
    metrics, steps = recording(layout)
    pool = Pool({POD: metrics})
    for wave in (steps[at : at + 8] for at in range(0, len(steps), 8)):
        sent = [pool.router.route(pool.request(step.prompt), 0) for step in wave]
        pool.hear(POD, [payload for step in wave for payload in step.payloads])
        for reservation, step in zip(sent, wave, strict=True):
            pool.router.finish(reservation, served=True, cached_tokens=step.cached_tokens)

        assert not pool.router.pods[POD].distrusts_events


@pytest.mark.parametrize("seed", range(12))
def test_a_mix_of_all_layouts_events_breaks_nothing_and_leaks_nothing(seed):
    rng = Random(seed)
    layouts = [recording(each) for each in ("mamba-unit", "window-only", rng.choice(LAYOUTS))]
    pool = Pool({POD: rng.choice(layouts)[0]})
    router, open_requests = pool.router, []
    for _ in range(40):
        step = rng.choice(rng.choice(layouts)[1])
        open_requests.append(router.route(pool.request(step.prompt), 0))
        assert 0 <= open_requests[-1].decision.chosen.held_tokens < len(step.prompt)
        if rng.random() < 0.2:
            pool.readers[POD] = EventReader(POD)
            pool.scrape(0)
        pool.hear(POD, step.payloads)
        while open_requests and rng.random() < 0.6:
            router.finish(open_requests.pop(0), served=True, cached_tokens=step.cached_tokens)

    router.observe(PodRemoved(POD), 0)
    for reservation in open_requests:
        router.finish(reservation, served=True, cached_tokens=0)
    while router.index.tree.has_deferred_work:
        router.index.tree.do_deferred_work()
    assert (router.index.tree.size_bytes, router.index.distrusted_pods) == (0, 0)


@pytest.mark.parametrize("layout", ["dense+eagle", "gemma4", "mamba-unit", "window-only"])
def test_a_large_pool_finds_the_one_pod_with_a_hit(layout):
    metrics, steps = recording(layout)
    pool = Pool(dict.fromkeys([*map(str, range(20)), POD], metrics))
    for step in steps:
        assert (
            pool.router.preview(pool.request(step.prompt), 0).best_cached_tokens
            == step.cached_tokens
        )
        reservation = pool.router.place(pool.request(step.prompt), POD, 0)
        pool.hear(POD, step.payloads)
        pool.router.finish(reservation, served=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_capacity_is_the_engines_own_figure_to_within_a_block(layout):
    metrics, _ = recording(layout)
    stated = int(metrics.partition(b'kv_cache_size_tokens="')[2].partition(b'"')[0])

    assert stated - 16 <= MetricsPage(metrics).total.cache_tokens <= stated
