"""What the router believes each pod holds."""

from random import Random

import pytest

from picker.core.facts import (
    BlocksOffloaded,
    BlocksRemoved,
    CacheCleared,
    CacheIsHybrid,
    EventsLost,
    KeysStored,
    MetricsScraped,
    ModelsListed,
    PodAdded,
    PodMetrics,
    PodRemoved,
    ServedModel,
    TokensStored,
    WindowStored,
)
from picker.core.index.keys import KeyedPrompt, TokenPrompt, block_keys, unpack
from picker.core.index.trust import LOW_TRUST
from picker.core.scoring.selector import Request
from tests.support.routing import expected_hit, router_with, serve, store, tokens


def test_keys_come_from_tokens_whatever_the_engine_hashes():
    router, prompt = router_with("a", "b", "c"), tokens(2000)
    store(router, "b", prompt, hashes=[Random(n).randbytes(32) for n in range(125)])

    assert {serve(router, prompt).chosen.pod for _ in range(20)} == {"b"}


@pytest.mark.parametrize(("length", "hit"), [(100, 96), (64, 32), (65, 64), (32, 0), (1, 0)])
def test_the_last_token_is_always_computed(length, hit):
    router = router_with("a")
    store(router, "a", tokens(128), block_size=32)

    assert expected_hit(router, "a", tokens(length)) == hit


def test_overlap_is_compared_in_tokens_across_block_sizes():
    router = router_with("fine", "coarse")
    store(router, "fine", tokens(160), block_size=16)
    store(router, "coarse", tokens(384), block_size=128)

    decision = serve(router, tokens(500))

    assert (decision.chosen.pod, decision.best_cached_tokens) == ("coarse", 384)


def test_a_hole_ends_the_match():
    router = router_with("a")
    hashes = store(router, "a", tokens(160))
    router.observe(BlocksRemoved("a", [hashes[3]]), 0)

    assert expected_hit(router, "a", tokens(200)) == 48


def test_a_block_stays_until_its_last_copy_goes():
    router = router_with("a")
    hashes = store(router, "a", tokens(16))
    store(router, "a", tokens(16))

    router.observe(BlocksRemoved("a", [*hashes, 12345]), 0)
    assert expected_hit(router, "a", tokens(20)) == 16
    router.observe(BlocksRemoved("a", hashes), 0)
    assert expected_hit(router, "a", tokens(20)) == 0


def test_a_reported_miss_corrects_a_copy_that_never_existed():
    router = router_with("a")
    hashes = store(router, "a", tokens(32))
    store(router, "a", tokens(32))  # re-confirmed, as in vLLM's full report mode
    router.observe(BlocksRemoved("a", hashes), 0)

    reservation = router.route(Request(router.prompt(tokens(40))), 0)
    store(router, "a", tokens(32))
    router.finish(reservation, served=True, cached_tokens=0)
    router.observe(BlocksRemoved("a", hashes), 0)

    assert expected_hit(router, "a", tokens(40)) == 0


def test_salt_and_adapter_each_make_another_prefix():
    router = router_with("base", "salted", "lora")
    router.observe(ModelsListed("lora", (ServedModel("m"), ServedModel("x", parent="m"))), 0)
    store(router, "base", tokens(64))
    store(router, "salted", tokens(64), salt="x")
    store(router, "lora", tokens(64), adapter="x")

    def holders(**identity):
        return [pod for pod in router.pods if expected_hit(router, pod, tokens(70), **identity)]

    assert holders(model="m") == holders(model="an-alias") == ["base"]
    assert holders(model="m", salt="x") == ["salted"]
    assert holders(model="x") == ["lora"]
    assert holders(model="x", salt="x") == holders(salt="y") == []


@pytest.mark.parametrize("facts", [[CacheCleared("a")], [PodRemoved("a"), PodAdded("a")]])
def test_restarted_or_replaced_pod_loses_its_blocks(facts):
    router = router_with("a")
    store(router, "a", tokens(64))
    serve(router, tokens(64, seed=1))
    serve(router, tokens(640, seed=2), exact=False)
    for fact in facts:
        router.observe(fact, 0)

    assert len(router.index) == 0


def test_a_request_that_outlives_its_pod_leaves_nothing_for_the_next():
    router = router_with("old")
    reservation = router.route(Request(router.prompt(tokens(64))), 0)
    router.observe(PodRemoved("old"), 0)
    router.observe(PodAdded("new"), 0)
    router.first_token(reservation, 1)
    router.finish(reservation, served=True)

    assert expected_hit(router, "new", tokens(64)) == 0
    assert router.pods["new"].in_flight == 0


def test_a_prompt_in_flight_counts_until_it_is_cancelled():
    router = router_with("a")
    first = router.route(Request(router.prompt(tokens(100))), 0)
    second = router.route(Request(router.prompt(tokens(200))), 0)
    assert second.decision.chosen.inputs.cached_tokens == 96

    router.finish(first, served=False)
    assert expected_hit(router, "a", tokens(300)) == 192
    router.finish(second, served=False)
    assert expected_hit(router, "a", tokens(300)) == 0
    assert len(router.index) == 0


def test_history_stands_in_for_events_and_is_the_size_of_the_cache():
    router = router_with("a")
    router.observe(MetricsScraped("a", PodMetrics(block_size=32, cache_tokens=320)), 0)
    serve(router, tokens(129, seed=1))
    serve(router, tokens(129, seed=2))
    serve(router, tokens(129, seed=1))
    serve(router, tokens(129, seed=3))

    hits = [expected_hit(router, "a", tokens(129, seed=seed)) for seed in (1, 2, 3)]

    assert hits == [128, 64, 128]  # the least recently used prompt lost its tail


def test_text_keeps_its_history_on_a_pod_whose_events_fill_the_cache():
    router = router_with("a")
    router.observe(MetricsScraped("a", PodMetrics(block_size=16, cache_tokens=1024)), 0)
    serve(router, tokens(1000, seed=1), exact=False)
    store(router, "a", tokens(1024))

    assert expected_hit(router, "a", tokens(1000, seed=1), exact=False) == 960
    assert expected_hit(router, "a", tokens(1000, seed=1)) == 0


def test_a_pod_with_prefix_caching_off_is_promised_no_hit():
    router = router_with("a")
    router.observe(MetricsScraped("a", PodMetrics(prefix_caching=False)), 0)
    serve(router, tokens(100))

    assert expected_hit(router, "a", tokens(100)) == 0


def test_an_event_that_trails_the_response_takes_over_from_history():
    router = router_with("a")
    serve(router, tokens(40))
    router.observe(BlocksRemoved("a", store(router, "a", tokens(32))), 0)

    assert expected_hit(router, "a", tokens(40)) == 0


def test_a_prefix_older_than_the_router_is_learned_through_a_prompt_in_flight():
    router, prompt = router_with("a"), tokens(100)
    reservation = router.route(Request(router.prompt(prompt)), 0)
    router.observe(TokensStored("a", [5, 6], 4, prompt[64 * 4 : 96 * 4], 16), 0)
    router.finish(reservation, served=True, cached_tokens=64)
    assert expected_hit(router, "a", prompt) == 96

    router.observe(BlocksRemoved("a", [6, 5, 4]), 0)
    assert expected_hit(router, "a", prompt) == 48


def test_an_orphan_is_counted_and_never_filed_as_a_start():
    router = router_with("a")
    router.observe(TokensStored("a", [5, 6], 4, tokens(32), 16), 0)

    assert router.pods["a"].cache.orphan_blocks == 2
    assert len(router.index) == 0


def test_an_orphan_that_fits_two_places_is_not_guessed():
    router = router_with("a")
    router.route(Request(router.prompt(tokens(16) * 5)), 0)
    router.observe(TokensStored("a", [5], 4, tokens(16), 16), 0)

    assert router.pods["a"].cache.orphan_blocks == 1


def test_blocks_after_lost_events_still_count_but_age_out():
    router = router_with("a")
    router.observe(MetricsScraped("a", PodMetrics(block_size=16, cache_tokens=1024)), 0)
    store(router, "a", tokens(1024, seed=1))
    router.observe(EventsLost("a"), 0)
    assert expected_hit(router, "a", tokens(1025, seed=1)) == 1024

    store(router, "a", tokens(1024, seed=2))
    assert expected_hit(router, "a", tokens(1025, seed=1)) <= 128


def test_history_takes_over_when_events_stop_in_silence():
    router = router_with("a")
    router.observe(MetricsScraped("a", PodMetrics(block_size=16, cache_tokens=1024)), 0)
    store(router, "a", tokens(1024))
    for seed in range(1, 60):
        serve(router, tokens(257, seed=seed))

    assert expected_hit(router, "a", tokens(1025)) == 0
    assert expected_hit(router, "a", tokens(257, seed=57)) == 256


def test_facts_about_strangers_are_ignored():
    router = router_with("a")
    router.observe(KeysStored("stranger", [1, 2], 16), 0)

    assert (list(router.pods), len(router.index)) == (["a"], 0)


def test_an_answer_that_cannot_be_placed_is_searched_for_only_once(monkeypatch):
    router, searches = router_with("a"), []
    monkeypatch.setattr(TokenPrompt, "prefixes_before", lambda *_: searches.append(1) or set())
    router.route(Request(router.prompt(tokens(100))), 0)
    for block in range(50):
        router.observe(TokensStored("a", [block + 1], block, tokens(16, block), 16), 0)

    assert (router.pods["a"].cache.orphan_blocks, len(searches)) == (50, 1)


@pytest.mark.parametrize("block_size", [1, 3, 16, 128])
def test_a_prompts_keys_are_the_same_whole_or_block_by_block(block_size):
    content, step = tokens(140_000), 4 * block_size
    whole = unpack(block_keys(7, content, block_size))
    for block in (0, 1, len(whole) // 2, len(whole) - 1):
        part = content[block * step : (block + 1) * step]
        parent = whole[block - 1] if block else 7
        assert list(unpack(block_keys(parent, part, block_size))) == [whole[block]]


def test_any_one_token_changes_every_later_key():
    content = bytearray(4 * 64)
    seen = set(unpack(block_keys(7, bytes(content), 16)))
    for at in range(16):
        changed = content[: 4 * at] + (1 << 16).to_bytes(4, "little") + content[4 * at + 4 :]
        seen.update(unpack(block_keys(7, bytes(changed), 16)))

    assert len(seen) == 4 * 17


def miss(router, content):
    reservation = router.route(Request(router.prompt(content), allowed=["a"]), 0)
    router.finish(reservation, served=True, cached_tokens=0)


def test_a_hybrid_pod_whose_other_groups_we_cannot_follow_keeps_its_trust():
    router = router_with("a")
    router.observe(CacheIsHybrid("a"), 0)
    router.observe(WindowStored("a", [404], 16, 64), 0)
    store(router, "a", tokens(1000))
    assert expected_hit(router, "a", tokens(1000)) == 992
    for _ in range(5):
        miss(router, tokens(1000))

    assert router.pods["a"].trust == 1


def test_a_prefix_with_no_window_draws_the_request_that_will_make_one():
    router = router_with("cold", "a")
    hashes = store(router, "a", tokens(1600))
    router.observe(WindowStored("a", hashes[-2:], 16, 32), 0)

    chosen = serve(router, tokens(800) + tokens(100, seed=1)).chosen

    assert (chosen.pod, chosen.held_tokens) == ("a", 0)


def test_an_confirmed_reset_restores_trust():
    router = router_with("a")
    for seed in range(2):
        store(router, "a", tokens(1000, seed))
        miss(router, tokens(1000, seed))
    assert router.pods["a"].trust < LOW_TRUST
    router.observe(CacheCleared("a"), 0)

    assert router.pods["a"].trust == 1


def test_storage_beats_a_cold_pod_and_loses_to_cpu_memory_in_a_pool_of_any_size():
    for cold in (1, 40):
        router = router_with(*map(str, range(cold)), "storage", "cpu")
        for tier in ("storage", "cpu"):
            hashes = store(router, tier, tokens(1600))
            router.observe(BlocksOffloaded(tier, hashes, tier), 0)
            router.observe(BlocksRemoved(tier, hashes), 0)
            chosen = router.preview(Request(router.prompt(tokens(1601))), 0).chosen

            assert (chosen.pod, chosen.tier, chosen.held_tokens) == (tier, tier, 1600)


def test_a_repetitive_prompt_is_not_searched_to_its_end_for_an_orphan():
    class Counted(bytes):
        searches = 0

        def find(self, *where):
            Counted.searches += 1
            return super().find(*where)

    pair = tokens(2)
    prompt = router_with("a").prompt(pair * 50_000)
    prompt._content = Counted(prompt._content)

    assert prompt.prefixes_before((pair * 4097)[4:-4], 16) == set()
    assert Counted.searches < 20


def test_served_prompts_are_kept_only_while_short_or_the_latest():
    router = router_with("a")
    for seed in range(4):
        serve(router, tokens(100_000, seed))

    assert len(router.pods["a"].cache.pending._served) == 1


def test_peers_prompts_do_not_push_out_the_one_that_places_a_late_event():
    router, prompt = router_with("a"), tokens(100)
    serve(router, prompt)
    for seed in range(1, 9):
        keys = {16: block_keys(seed, tokens(64, seed), 16)}
        theirs = KeyedPrompt(keys, tokens=64, exact=True, tail_start=None)
        router.finish(router.adopt("a", theirs, False, 0), served=True)
    router.observe(TokensStored("a", [5, 6], 4, prompt[64 * 4 : 96 * 4], 16), 0)

    assert router.pods["a"].cache.orphan_blocks == 0
