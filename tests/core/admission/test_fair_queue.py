"""The order in which held requests are served and shed, and when a pod has room for one."""

from collections import Counter
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from picker.core.admission.fair_queue import REQUEST_TOKENS, FairQueue, Waiter
from picker.core.facts import MetricsScraped, PodMetrics, PodPlaced
from picker.core.scoring.selector import Request
from tests.support.routing import router_with, store, tokens


def hold(queue, tenant, *, priority=0, destination="any", size=1000, times=1):
    for _ in range(times):
        waiter = Waiter(destination, priority, tenant, destination, size)
        queue.add(waiter)
    return waiter


def pop(queue, can_go):
    if waiter := next(queue.in_order(can_go), None):
        queue.take(waiter)
    return waiter


def shed_one(queue):
    queue.remove(waiter := queue.least_entitled())
    return waiter


def serve(queue, times, destinations=("any",)):
    return [
        pop(queue, lambda destination: destination in destinations).tenant for _ in range(times)
    ]


def test_a_higher_priority_goes_first_however_late_it_came():
    queue = FairQueue()
    for tenant, priority in [("batch", -1), ("usual", 0), ("urgent", 5)]:
        hold(queue, tenant, priority=priority)

    assert serve(queue, 3) == ["urgent", "usual", "batch"]
    assert pop(queue, lambda _: True) is None


def test_a_newcomer_takes_turns_with_a_flood_and_gets_no_credit_for_its_absence():
    queue = FairQueue()
    hold(queue, "flood", times=100)
    serve(queue, 50)
    hold(queue, "new", times=50)

    assert serve(queue, 6) == ["flood", "new"] * 3


def test_shares_are_in_tokens_and_not_in_requests():
    queue = FairQueue()
    hold(queue, "long", size=10_000 - REQUEST_TOKENS, times=20)
    hold(queue, "short", size=1000 - REQUEST_TOKENS, times=200)

    assert Counter(serve(queue, 110)) == {"long": 10, "short": 100}


def test_an_endless_run_of_new_tenants_does_not_starve_an_old_one():
    queue, names, served = FairQueue(), count(), []
    hold(queue, "old", times=20)
    for _ in range(100):
        hold(queue, str(next(names)), size=10)
        served += serve(queue, 1)

    assert served.count("old") >= 5


def test_a_blocked_destination_holds_up_no_other_and_banks_no_credit():
    queue = FairQueue()
    hold(queue, "stuck", priority=9, destination="down")
    hold(queue, "flood", destination="slow", times=50)
    hold(queue, "other", times=60)
    assert set(serve(queue, 50)) == {"other"}

    hold(queue, "late", destination="slow", times=50)

    assert 4 <= serve(queue, 10, ["slow"]).count("late") <= 6


def test_a_blocked_destination_is_asked_about_once_however_many_tenants_wait():
    queue, asked = FairQueue(), []
    for tenant in range(500):
        hold(queue, str(tenant))

    assert pop(queue, asked.append) is None
    assert len(asked) == 1


def test_the_lowest_priority_is_shed_first_and_within_it_the_largest_tenant():
    queue = FairQueue()
    hold(queue, "batch", priority=-1)
    newest = hold(queue, "flood", times=3)
    hold(queue, "modest")
    hold(queue, "urgent", priority=1, times=9)

    shed = [shed_one(queue) for _ in range(3)]

    assert [waiter.tenant for waiter in shed] == ["batch", "flood", "flood"]
    assert shed[1] is newest


LANES = st.sampled_from("xy")
STEPS = st.one_of(
    st.tuples(
        st.just("add"), st.integers(-1, 1), st.sampled_from("abc"), LANES, st.integers(0, 9000)
    ),
    st.tuples(st.just("pop"), st.sets(LANES)),
    st.tuples(st.just("remove"), st.integers(0, 99)),
    st.tuples(st.just("shed")),
)


@given(st.lists(STEPS, min_size=20, max_size=100))
def test_any_history_keeps_the_order_and_leaves_nothing_behind(steps):
    queue, held, ever = FairQueue(), [], []
    for step, *given_ in steps:
        if step == "add":
            priority, tenant, destination, size = given_
            held.append(hold(queue, tenant, priority=priority, destination=destination, size=size))
            ever.append(held[-1])
        elif step == "pop":
            ready = [waiter for waiter in held if waiter.destination in given_[0]]
            served = pop(queue, given_[0].__contains__)
            assert (served is None) == (not ready)
            if served:
                assert served.priority == max(waiter.priority for waiter in ready)
                line = [
                    w
                    for w in ready
                    if (w.owner, w.destination) == (served.owner, served.destination)
                ]
                assert served is line[0]
                held.remove(served)
        elif step == "remove" and ever:
            queue.remove(gone := ever[given_[0] % len(ever)])
            held = [waiter for waiter in held if waiter is not gone]
        elif step == "shed" and held:
            shed = shed_one(queue)
            assert shed.priority == min(waiter.priority for waiter in held)
            held.remove(shed)
        assert (len(queue), queue.oldest) == (len(held), held[0] if held else None)
    for waiter in held:
        queue.remove(waiter)
    assert not any(each for each in vars(queue).values() if isinstance(each, dict))


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9000)), min_size=30, max_size=90))
def test_waiting_tenants_are_never_more_than_one_request_apart(requests):
    queue, served = FairQueue(), Counter()
    for tenant, size in requests:
        hold(queue, tenant, size=size)
    left = Counter(tenant for tenant, _ in requests)
    while waiter := pop(queue, lambda _: True):
        served[waiter.tenant] += waiter.tokens + REQUEST_TOKENS
        left[waiter.tenant] -= 1
        behind = min((served[tenant] for tenant in +left), default=served[waiter.tenant])
        assert served[waiter.tenant] - behind <= 9000 + REQUEST_TOKENS


def occupy(router, pod, count=10_000, seed=0):
    """Until a pod has shown its speed, 10,000 tokens are taken to need about a second."""
    return router.place(Request(router.prompt(tokens(count, seed)), True), pod, 0)


def test_there_is_room_while_any_allowed_pod_is_within_the_budget():
    router = router_with("a", "b")
    occupy(router, "a")

    assert router.has_room(["a", "b"], 0.1, 0) is True
    assert router.has_room(["a"], 0.1, 0) is False
    assert router.has_room(["a"], 2, 0) is True
    assert router.has_room([], 2, 0) is None


def test_a_prefill_that_is_overdue_counts_as_a_wait():
    router = router_with("a")
    reservation = occupy(router, "a")

    assert router.has_room(["a"], 0.1, 1.1)
    assert not router.has_room(["a"], 0.1, 5)
    router.first_token(reservation, 5)
    assert router.has_room(["a"], 0.1, 5)


def test_a_pod_at_the_overload_threshold_has_no_room():
    router = router_with("a", overload_threshold=1)
    reservation = occupy(router, "a")
    router.first_token(reservation, 1)

    assert not router.has_room(["a"], 60, 1)
    router.finish(reservation, served=True)
    assert router.has_room(["a"], 60, 1)


def test_a_pod_with_its_memory_full_has_room_once_a_request_ends_or_the_scrape_is_stale():
    router = router_with("a")
    reservation = occupy(router, "a")
    router.first_token(reservation, 1)
    metrics = PodMetrics(kv_usage=0.95, cache_tokens=100_000, block_size=16)
    router.observe(MetricsScraped("a", metrics), 1)

    assert not router.has_room(["a"], 60, 1)
    assert router.has_room(["a"], 60, 30)
    router.finish(reservation, served=True)
    assert router.has_room(["a"], 60, 1)


@pytest.mark.parametrize(
    ("split", "busy", "room"),
    [
        ("auto", "decode", False),
        ("never", "decode", False),
        ("auto", "prefill", True),
        ("always", "prefill", False),
    ],
)
def test_room_is_needed_on_each_kind_of_pod_that_a_request_must_use(split, busy, room):
    router = router_with("prefill", "decode", split=split)
    for role in router.pods:
        router.observe(PodPlaced(role, role), 0)
    occupy(router, busy)

    assert router.has_room(router.pods, 0.1, 0) is room


@pytest.mark.parametrize(("held", "expected"), [(4000, "free"), (9000, "busy")])
def test_a_pod_past_the_budget_is_picked_only_for_a_large_hit(held, expected):
    router = router_with("busy", "free")
    store(router, "busy", tokens(held, "asked"))
    occupy(router, "busy", 2000)
    request = Request(router.prompt(tokens(10_000, "asked")), True)

    assert router.preview(request, 0).chosen.pod == "busy"
    assert router.preview(replace(request, budget_s=0.05), 0).chosen.pod == expected
