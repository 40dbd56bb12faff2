"""The arithmetic of `picker-loadgen bench priorities`."""

import pytest

from loadgen.bench.priorities.measure import URGENT, Plan, fair_shares, figures, traffic
from loadgen.client import Result
from picker.analysis.traces.traffic import Request, Segment


def test_what_a_tenant_leaves_of_its_share_goes_to_the_others():
    asked = {URGENT: 20, "modest": 10, "heavy": 45, "flood": 120}

    assert fair_shares(asked, 100) == {URGENT: 20, "modest": 10, "heavy": 35, "flood": 35}


def test_the_urgent_tenant_sends_the_same_requests_at_each_load():
    plan = Plan(pods=4, duration_s=300, budget_s=0.02, time_scale=1, seed=0)
    calm, overloaded = (traffic(plan, 10, load) for load in (0.5, 2))

    assert (len(calm), len(overloaded)) == pytest.approx((1500, 6000), rel=0.1)
    first, second = ([r for who, r in sent if who == URGENT] for sent in (calm, overloaded))
    assert first == second


def test_requests_that_were_cut_off_count_against_the_latency_and_shed_ones_apart():
    quick, shed = Result(50, ttft_s=0.5), Result(50, error="HTTP 429")
    results = {
        URGENT: [quick] * 8 + [Result(50)] * 2,
        "flood": [quick, shed, Result(50, error="x")],
    }
    sent = [(who, Request(50, (Segment(0, 60),), 1)) for who in results for _ in results[who]]

    found = figures(sent, [*results[URGENT], *results["flood"]], duration_s=90)

    assert (found[URGENT].ttft_p90_s, found[URGENT].served_tokens_per_s) == (None, 8)
    assert (found["flood"].ttft_p90_s, found["flood"].shed, found["flood"].failed) == (0.5, 1, 1)
