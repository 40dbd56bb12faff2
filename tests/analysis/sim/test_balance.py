"""The default rule on simulated pods, in the situations where other routers pile up or flap."""

from collections import Counter
from dataclasses import replace
from itertools import count, pairwise
from random import Random
from statistics import fmean

import msgspec
import pytest

from picker.analysis.sim.balancer import LiveRouter
from picker.analysis.sim.results import Target
from picker.analysis.sim.setup import Setup
from picker.analysis.sim.simulation import simulate
from picker.analysis.traces.traffic import PodPlan, Request, Segment, Workload
from picker.analysis.traces.workloads import generate
from picker.core.scoring.selector import POLICIES
from picker.core.scoring.selector import Request as RouteRequest
from tests.support.routing import router_with, tokens

EIGHT_PODS = (PodPlan(),) * 8
new_id = count(1).__next__


def arrivals(rate_at, until_s):
    random, now_s = Random(0), 0.0
    while (now_s := now_s + random.expovariate(rate_at(now_s))) < until_s:
        yield now_s


def test_hot_prefix_spreads_and_new_pods_get_a_fair_share_within_ten_seconds():
    shared = Segment(new_id(), 2500)
    requests = [
        Request(now_s, (shared, Segment(new_id(), 7000)), 200)
        for now_s in arrivals(lambda now_s: min(7, 1 + now_s / 10), 160)
    ]
    workload = Workload("hot", requests, EIGHT_PODS + (PodPlan(joins_s=100),) * 2)
    ours, least = (simulate(workload, Setup(name)) for name in ("cost", "least-requests"))

    assert {each.pod for each in ours.served if each.cached_tokens} == set(range(10))
    after = Counter(each.pod for each in ours.served if 110 < each.arrival_s < 140)
    assert all(after[pod] / after.total() == pytest.approx(0.1, abs=0.03) for pod in (8, 9))
    p95_s = [
        sorted(each.ttft_s for each in run.served)[-len(requests) // 20] for run in (ours, least)
    ]
    assert p95_s[0] <= p95_s[1]


@pytest.mark.parametrize("streamed", [True, False])
def test_cold_burst_uses_few_pods_and_unrelated_prompts_spread_evenly(streamed):
    document = Segment(new_id(), 20_000)
    burst = [(n * 0.0006, (document, Segment(new_id(), 100))) for n in range(16)]
    singles = [(30 + 10 * n, (Segment(new_id(), 20_000),)) for n in range(64)]
    requests = [Request(*each, 50, streamed=streamed) for each in burst + singles]
    served = simulate(Workload("burst", requests, EIGHT_PODS), Setup(event_lag_s=0.5)).served

    assert len({each.pod for each in served[:16]}) <= 2
    shares = Counter(each.pod for each in served[16:])
    assert len(shares) == 8
    assert max(shares.values()) - min(shares.values()) <= 2


def test_placement_that_the_pod_refused_is_not_taken_for_cache():
    balancer = Watched()
    prompt = (Segment(new_id(), 20_000),)
    requests = [Request(0, prompt, 500_000), Request(1, prompt, 10)]
    run = simulate(Workload("refused", requests, EIGHT_PODS), Setup(), balancer=balancer)
    assert run.too_large == 1
    assert balancer.decisions[1].best_cached_tokens == 0


class Watched(LiveRouter):
    """Keeps each decision. A gateway's subset holds requests with `pinned_output` to pod 0."""

    def __init__(self, pinned_output=None):
        super().__init__(
            POLICIES["cost"],
            Random(0),
            block_size=250,
            overload_threshold=256,
            max_prefix_tokens=None,
        )
        self.decisions = {}
        self._pinned_output = pinned_output
        route = self._router.route
        self._router.route = lambda request, now_s: route(
            msgspec.structs.replace(request, allowed=self._allowed), now_s
        )

    def route(self, arrival, now_s):
        self._allowed = ["0"] if arrival.request.output_tokens == self._pinned_output else None
        pod = super().route(arrival, now_s)
        self.decisions[arrival.number] = self._reservations[arrival.number].decision
        return pod


def chats_beside(pinned, rate_rps):
    """The hit rate, the share of turns that left a pod other than 0, and where first turns went."""
    chats = generate("agents", rate_rps=rate_rps, duration_s=130)
    balancer = Watched(pinned_output=99)
    run = simulate(
        replace(chats, requests=sorted(chats.requests + pinned)), Setup(), balancer=balancer
    )
    turns = [each for each in run.served if each.arrival_s > 65 and each.output_tokens != 99]
    left_home, first_turn_pods = [], []
    for turn in turns:
        candidates = balancer.decisions[turn.number].candidates
        home = max(candidates, key=lambda each: each.inputs.cached_tokens)
        if home.inputs.cached_tokens <= 4000:
            first_turn_pods.append(turn.pod)
        elif home.pod != "0":
            left_home.append(int(home.pod) != turn.pod)
    hit_rate = sum(each.cached_tokens for each in turns) / sum(each.prompt_tokens for each in turns)
    return hit_rate, fmean(left_home), first_turn_pods


def test_one_busy_pod_moves_only_its_own_chats_and_hits_decline_smoothly():
    pinned = [Request(60 + 2.5 * n, (Segment(new_id(), 20_000),), 99) for n in range(28)]
    hit_rates = []
    for rate_rps in (9, 12.5, 16, 20):  # 50% to 110% of what the other seven pods hold
        hit_rate, moved_share, first_turn_pods = chats_beside(pinned, rate_rps)
        assert moved_share < 0.1  # a few move on any busy fleet, to even out its load
        assert first_turn_pods.count(0) < 0.05 * len(first_turn_pods)
        hit_rates.append(hit_rate)
    assert all(later > earlier - 0.03 for earlier, later in pairwise(hit_rates))
    assert hit_rates[-1] > 0.85


@pytest.mark.parametrize("streamed", [True, False])
def test_slow_pods_get_less_work(streamed):
    workload = generate("mixed-speed", rate_rps=9, duration_s=120)
    run = simulate(workload if streamed else workload.unstreamed(), Setup())
    prefilled = Counter()
    for each in run.served:
        prefilled[workload.pods[each.pod].slowdown] += each.prompt_tokens - each.cached_tokens
    assert prefilled[2.0] < 0.5 * prefilled[1.0]


def test_pod_that_was_slow_once_is_tried_again():
    router = router_with("a", "b")
    pods = []
    for n in range(150):
        reservation = router.route(
            RouteRequest(router.prompt(tokens(8000, n)), streamed=True), 100 * n
        )
        router.first_token(reservation, 100 * n + (20 if n == 5 else 0.8))
        router.finish(reservation, served=True)
        pods.append(reservation.pod.name)
    assert pods[5] not in pods[6:12]
    assert pods[-50:].count(pods[5]) > 15


def test_unstreamed_requests_route_as_well_as_streamed_ones():
    workload = generate("zipf", rate_rps=14, duration_s=120)
    streamed, unstreamed = (simulate(w, Setup()).summary for w in (workload, workload.unstreamed()))
    assert unstreamed.hit_rate > streamed.hit_rate - 0.01
    assert unstreamed.ttft_p90_s < 1.05 * streamed.ttft_p90_s
    assert unstreamed.tpot_p90_s < 1.05 * streamed.tpot_p90_s


def test_published_gain_on_long_prefixes_is_reproduced():
    workload = generate("aws", rate_rps=4, duration_s=1200)
    ours, random = (simulate(workload, Setup(name)).summary for name in ("cost", "random"))
    assert random.ttft_p90_s <= workload.ttft_slo_s
    assert 1 - random.hit_rate == pytest.approx(0.75, abs=0.03)
    assert 1 - ours.hit_rate < 0.2
    assert ours.ttft_p50_s < (1 - 0.77) * random.ttft_p50_s
    assert ours.ttft_p90_s < (1 - 0.37) * random.ttft_p90_s


def test_unstreamed_hits_that_share_a_step_with_a_miss_do_not_make_its_pod_look_slow():
    balancer = Watched()
    workload = generate("hot-prefix", rate_rps=50, duration_s=60).unstreamed()
    simulate(workload, Setup(), balancer=balancer)
    candidates = [each for decision in balancer.decisions.values() for each in decision.candidates]
    assert max(each.inputs.s_per_token for each in candidates) < 1.3e-4  # truly about 0.9e-4


@pytest.mark.parametrize(("split", "holds"), [("auto", True), ("always", False), ("never", False)])
def test_choosing_the_split_holds_a_rate_that_neither_fixed_choice_does(split, holds):
    workload = generate("mixed-length", rate_rps=19, duration_s=90)
    target = Target(workload.ttft_slo_s)

    run = simulate(workload, Setup(prefill_pods=4, split=split), give_up_on=target)

    assert (not run.abandoned and target.strain(run.summary) <= 1) == holds
