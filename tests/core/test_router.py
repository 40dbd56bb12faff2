"""Which pod is picked, and why."""

import gc
import weakref
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.core.facts import MetricsScraped, PodMetrics, PodRemoved
from picker.core.scoring.selector import POLICIES, Request, Spill
from tests.support.routing import router_with, serve, store, tokens


def hold(router, content=None, now_s=0, **request):
    return router.route(Request(content and router.prompt(content), **request), now_s)


def inputs_of(router, pod, now_s):
    reservation = hold(router, now_s=now_s, allowed=[pod])
    router.finish(reservation, served=False)
    return reservation.decision.chosen.inputs


def test_no_eligible_pod_gives_no_flight():
    assert hold(router_with()) is None
    assert hold(router_with("a"), allowed=[]) is None


def test_a_hit_wins_until_its_queue_costs_more_than_the_prefill():
    router = router_with("warm", "cold")
    store(router, "warm", tokens(4000))
    assert serve(router, tokens(4100)).reason == "cache"

    for seed in range(1, 9):
        hold(router, tokens(30_000, seed), streamed=True, allowed=["warm"])
    decision = serve(router, tokens(4100))

    assert (decision.chosen.pod, decision.reason) == ("cold", "load")
    assert decision.best_cached_tokens >= 4000


def test_a_burst_does_not_see_the_same_idle_pod_twice():
    router = router_with("a", "b", "c", "d")

    assert len({hold(router, tokens(2000, seed)).pod.name for seed in range(4)}) == 4


def test_new_prefixes_spread_over_idle_pods_that_differ_a_little_in_speed():
    router = router_with("fast", "slow")
    for pod, seconds in (("fast", 1.0), ("slow", 1.05)):
        router.first_token(
            reservation := hold(router, tokens(9000, pod), 0, streamed=True, allowed=[pod]), seconds
        )
        router.finish(reservation, served=True)

    picks = Counter(serve(router, tokens(2000, seed)).chosen.pod for seed in range(40))

    assert picks["slow"] >= 12


def test_prefill_speed_is_learned_from_first_tokens():
    router = router_with("a")
    for turn in range(30):
        reservation = hold(router, tokens(4000, turn), now_s=10 * turn, streamed=True)
        router.first_token(reservation, 10 * turn + 2)
        router.finish(reservation, served=True)

    assert inputs_of(router, "a", 300).s_per_token == pytest.approx(2 / 4000, rel=0.2)


def test_noise_in_the_timings_of_instant_pods_does_not_outweigh_a_hit():
    router = router_with("warm", "cold")
    for turn, (pod, seconds) in enumerate([("cold", 2e-5)] * 30 + [("warm", 4e-3)], start=1):
        reservation = hold(router, tokens(4000, turn), now_s=turn, streamed=True, allowed=[pod])
        router.first_token(reservation, turn + seconds)
        router.finish(reservation, served=True)
    store(router, "warm", tokens(4000))

    assert hold(router, tokens(4400), now_s=32).pod.name == "warm"


def test_without_first_tokens_speed_is_learned_from_metrics():
    router = router_with("a")
    for turn in range(30):
        totals = PodMetrics(prefill_s_total=2.0 * turn, prefill_tokens_total=4000 * turn)
        router.observe(MetricsScraped("a", totals), turn)

    assert inputs_of(router, "a", 30).s_per_token == pytest.approx(2 / 4000, rel=0.2)


def test_an_unstreamed_request_leaves_the_queue_by_the_clock_but_counts_until_it_ends():
    router = router_with("a")
    hold(router, tokens(8000))

    assert inputs_of(router, "a", 0).queued_tokens > 0
    later = inputs_of(router, "a", 1800)
    assert (later.queued_tokens, later.in_flight) == (0, 1)


def test_load_that_we_did_not_send_counts_while_the_scrape_is_fresh():
    router = router_with("busy", "idle")
    router.observe(MetricsScraped("busy", PodMetrics(running=30, waiting=10)), 0)

    assert inputs_of(router, "busy", 1).in_flight == 40
    assert serve(router, tokens(100)).chosen.pod == "idle"
    assert inputs_of(router, "busy", 60).in_flight == 0


def test_our_own_requests_are_not_counted_again_from_a_late_gauge():
    router = router_with("a")
    for reservation in [hold(router) for _ in range(5)]:
        router.finish(reservation, served=True)
    router.observe(MetricsScraped("a", PodMetrics(running=5, waiting=0)), 0)

    assert inputs_of(router, "a", 0).in_flight == 0


def test_a_spill_names_the_hit_that_it_gave_up():
    router = router_with("warm", "cold", overload_threshold=2)
    store(router, "warm", tokens(8000))

    decisions = [hold(router, tokens(8001)).decision for _ in range(3)]

    assert [each.chosen.pod for each in decisions] == ["warm", "warm", "cold"]
    assert (decisions[2].reason, decisions[2].spill) == ("spill", Spill("warm", 8000))


@given(
    st.sampled_from(sorted(POLICIES)),
    st.integers(1, 4),
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 9)), max_size=60),
)
def test_no_policy_passes_the_threshold_while_a_pod_is_under_it(policy, threshold, script):
    router = router_with("a", "b", "c", policy=POLICIES[policy], overload_threshold=threshold)
    reservations = []
    for prefix, ended, scraped in script:
        router.observe(MetricsScraped("abc"[prefix], PodMetrics(running=scraped)), 0)
        before = {name: pod.in_flight for name, pod in router.pods.items()}
        reservations.append(hold(router, tokens(3000, prefix)))
        assert before[reservations[-1].pod.name] < threshold or min(before.values()) >= threshold
        if ended < len(reservations):
            router.finish(reservations.pop(ended), served=True)


def test_round_robin_takes_turns_whatever_is_cached():
    router = router_with("a", "b", "c", policy=POLICIES["round-robin"])
    decisions = [serve(router, tokens(500)) for _ in range(6)]

    assert "".join(each.chosen.pod for each in decisions) == "abcabc"
    assert {each.reason for each in decisions} == {"baseline"}


def test_random_reaches_every_pod():
    router = router_with("a", "b", "c", policy=POLICIES["random"])

    assert min(Counter(serve(router, tokens(50)).chosen.pod for _ in range(300)).values()) > 70


def test_least_requests_counts_requests_and_not_tokens():
    router = router_with("a", "b", policy=POLICIES["least-requests"])
    hold(router, tokens(90_000), allowed=["a"])
    hold(router, allowed=["b"])
    hold(router, allowed=["b"])

    assert serve(router, tokens(10, 1)).chosen.pod == "a"


def test_prefix_hash_moves_only_the_prefixes_of_a_pod_that_left():
    router = router_with("a", "b", "c", "d", policy=POLICIES["prefix-hash"])

    def homes(tail):
        return [serve(router, tokens(8192, n) + tokens(50, tail)).chosen.pod for n in range(40)]

    before = homes(tail=1)
    router.observe(PodRemoved("d"), 0)

    assert set(before) == set("abcd")
    assert all(old in (new, "d") for old, new in zip(before, homes(tail=2), strict=True))


def test_an_unreadable_request_goes_to_the_least_busy_pod():
    router = router_with("busy", "idle")
    hold(router, tokens(2000), allowed=["busy"])
    decision = hold(router).decision

    assert (decision.chosen.pod, decision.reason) == ("idle", "unreadable")


def test_a_follow_up_returns_to_its_stored_response_even_past_the_threshold():
    router = router_with("a", "b", overload_threshold=1)
    router.response_stored("resp_1", "b")

    assert {hold(router, response_id="resp_1").pod.name for _ in range(3)} == {"b"}
    router.observe(PodRemoved("b"), 0)
    assert hold(router, response_id="resp_1").pod.name == "a"


def test_load_follows_the_pod_that_served():
    router = router_with("a", "b")
    request = Request(router.prompt(tokens(100)), allowed=["a"])
    reservation = router.move(router.route(request, 0), request, "b", 0)

    assert [pod.in_flight for pod in router.pods.values()] == [0, 1]
    router.finish(reservation, served=True)
    router.finish(reservation, served=True)
    assert [pod.in_flight for pod in router.pods.values()] == [0, 0]


def test_a_pod_that_leaves_is_freed_with_no_garbage_collection():
    router = router_with("a", "b")
    for pod in "ab":
        store(router, pod, tokens(64))
        reservation = router.route(Request(router.prompt(tokens(128)), allowed=[pod]), 0)
        router.finish(reservation, served=True)
    serve(router, tokens(256))
    del reservation
    cache = weakref.ref(router.pods["a"].cache)
    gc.disable()
    try:
        router.observe(PodRemoved("a"), 0)
        serve(router, tokens(256))
        assert cache() is None
    finally:
        gc.enable()
