"""Our copies of Dynamo's rules: its default cost, its two-tier policy, and ThunderAgent."""

from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.profiles import PROFILES, Profile
from picker.analysis.sim.balancer import Arrival
from picker.analysis.sim.other_routers import OTHER_ROUTERS
from picker.analysis.sim.setup import Setup
from picker.analysis.sim.simulation import simulate
from picker.analysis.traces.traffic import (
    ClosedLoop,
    PodPlan,
    Request,
    Segment,
    Workload,
    block_keys,
)
from picker.analysis.traces.workloads import generate

BLOCK = 100
# A step takes 10 ms whatever it holds, so that any longer wait is the router's doing.
QUICK = Profile(0.01, 0, 0, 0, cache_tokens=10_000, step_tokens=100_000)


def router_of(policy):
    router = OTHER_ROUTERS[policy](Random(0), BLOCK, 1_000_000)
    router.add_pod(0.0)
    router.add_pod(0.0)
    return router


def arrival(number, *segments):
    request = Request(0.0, tuple(Segment(*each) for each in segments), 10)
    return Arrival(number, request, request.prompt_tokens, block_keys(request, BLOCK))


def test_dynamo_counts_shared_blocks_once_and_requests_not_at_all():
    router = router_of("dynamo")
    router.stored(1, arrival(0, (1, 200)).keys, None, 0.0)
    for number in range(20):
        assert router.route(arrival(number, (1, 200)), 0.0) == 1


def test_two_tier_follows_a_prediction_for_five_seconds():
    router = router_of("dynamo-two-tier")
    first = router.route(arrival(0, (1, 1000)), 0.0)
    assert router.route(arrival(1, (1, 1000)), 4.9) == first
    assert router.route(arrival(2, (1, 1000)), 10.0) != first


@pytest.mark.parametrize(("shared_tokens", "stays"), [(500, False), (600, True)])
def test_two_tier_needs_a_match_of_over_half(shared_tokens, stays):
    router = router_of("dynamo-two-tier")
    first = router.route(arrival(0, (1, 1000)), 0.0)
    second = router.route(arrival(1, (1, shared_tokens), (2, 1000 - shared_tokens)), 0.0)
    assert (second == first) == stays


def test_two_tier_leaves_the_warm_pod_once_loads_differ_by_over_32():
    router = router_of("dynamo-two-tier")
    pods = [router.route(arrival(number, (1, 1000)), 0.0) for number in range(34)]
    assert pods == [pods[0]] * 33 + [1 - pods[0]]


def turn(time_s, session, tokens, output=1):
    return Request(time_s, (Segment(session, tokens),), output, conversation=session)


def thunderagent(*requests, pods=1, wait_s=None):
    workload = Workload("turns", list(requests), (PodPlan(),) * pods, block_size=BLOCK)
    return simulate(workload, Setup("thunderagent", QUICK, admission_wait_s=wait_s)).served


def sent_s(served):
    return [round(each.arrival_s + each.ttft_s) for each in served]


def test_a_session_goes_to_the_emptiest_pod_and_stays_there():
    served = thunderagent(
        *(turn(0, 1, 5000), turn(1, 2, 1000), turn(2, 3, 1000)),
        *(turn(3, 1, 5000), turn(3, 2, 1000), turn(3, 3, 1000)),
        pods=2,
    )
    assert [each.pod for each in served] == [0, 1, 1, 0, 1, 1]


def test_a_sessions_turns_go_one_at_a_time():
    assert sent_s(thunderagent(turn(0, 1, 100, output=300), turn(1, 1, 200))) == [0, 3]


def test_a_new_session_waits_for_the_interval_after_an_idle_one_ends():
    assert sent_s(thunderagent(turn(0, 1, 6000), turn(1, 2, 6000), turn(42, 1, 6000))) == [
        0,
        45,
        42,
    ]


@pytest.mark.parametrize(("wait_s", "expected_s"), [(0, 1), (22, 23), (None, 1801)])
def test_a_held_session_is_sent_at_the_longest_wait(wait_s, expected_s):
    busy = [turn(time_s, 1, 6000) for time_s in (1000, 2000)]
    served = thunderagent(turn(0, 1, 6000), turn(1, 2, 6000), *busy, wait_s=wait_s)
    assert sent_s(served)[1] == expected_s


def test_an_idle_session_loses_its_room_after_half_an_hour():
    served = thunderagent(turn(0, 1, 6000), turn(1000, 2, 6000), turn(5000, 1, 6000))
    assert sent_s(served) == [0, 1805, 5000]


def test_a_full_pod_pauses_its_smallest_idle_session_and_new_ones_queue_behind_it():
    served = thunderagent(
        *(turn(0, 1, 5000), turn(0, 2, 3000), turn(1, 1, 7000)),
        *(turn(6, 2, 3000), turn(7, 3, 100), turn(8, 1, 7000), turn(21, 1, 7000)),
    )
    assert sent_s(served) == [0, 0, 1, 25, 10, 8, 21]


def test_requests_of_no_session_go_by_dynamos_default_cost():
    workload = generate("zipf", rate_rps=5, duration_s=20)
    assert simulate(workload, Setup("thunderagent")) == simulate(workload, Setup("dynamo"))


@given(
    st.lists(
        st.builds(
            turn, st.floats(0, 60), st.integers(0, 5), st.integers(1, 11_000), st.integers(1, 500)
        ),
        min_size=1,
        max_size=20,
    ),
    st.integers(1, 3),
)
def test_every_turn_ends_once_and_is_held_no_longer_than_the_longest_wait(requests, pods):
    requests.sort(key=lambda request: request.arrival_s)
    served = thunderagent(*requests, pods=pods, wait_s=30)
    fitting = [n for n, r in enumerate(requests) if r.prompt_tokens + r.output_tokens <= 10_001]
    assert [each.number for each in served] == fitting
    for each in served:
        session = requests[each.number].conversation
        turns = sum(request.conversation == session for request in requests[: each.number + 1])
        assert each.ttft_s <= 30 * turns + 5 * len(requests)


@pytest.mark.parametrize("policy", ["thunderagent", "thunderagent-tuned"])
def test_admission_keeps_hits_and_finishes_more_turns_when_sessions_outgrow_the_cache(policy):
    chats = generate("agents", rate_rps=2, duration_s=100, pods=1)
    workload = replace(chats, closed_loop=ClosedLoop(clients=16, duration_s=600))
    profile = replace(PROFILES["70b-4xh100"], cache_tokens=100_000)
    held, plain = (simulate(workload, Setup(name, profile)) for name in (policy, "dynamo"))
    assert held.summary.hit_rate > plain.summary.hit_rate + 0.1
    assert len(held.served) > 1.1 * len(plain.served)
