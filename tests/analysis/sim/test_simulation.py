from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.profiles import PROFILES
from picker.analysis.sim.charts import Axis, Panel, Point, bar_chart, line_chart
from picker.analysis.sim.results import Target
from picker.analysis.sim.search import GoodputSearch, fewest_pods, highest_rate, strain
from picker.analysis.sim.setup import POLICY_NAMES, Setup
from picker.analysis.sim.simulation import simulate
from picker.analysis.sim.sweeps import trimmed
from picker.analysis.traces.traffic import PodPlan, Request, Segment, Workload, ceilings
from picker.analysis.traces.workloads import generate

PROFILE = PROFILES["70b-4xh100"]


def test_lone_request_takes_what_the_pod_model_says():
    workload = Workload("one", [Request(5.0, (Segment(1, 4000),), 101)], (PodPlan(),))
    summary = simulate(workload, Setup(profile=replace(PROFILE, overhead_s=0.1))).summary
    prefill_s, decode_s = 4000 * (85e-6 + 1.4e-9 * 2000), 100 * (85e-6 + 30e-9 * 4050.5)
    assert summary.prefill_work_s == pytest.approx(prefill_s)
    assert summary.decode_work_s == pytest.approx(decode_s)
    assert summary.ttft_p50_s == pytest.approx(0.1 + 0.016 + prefill_s)
    assert summary.tpot_p50_s == pytest.approx(0.016 + decode_s / 100)
    assert summary.e2e_p50_s == pytest.approx(0.1 + 101 * 0.016 + prefill_s + decode_s)


requests = st.builds(
    Request,
    st.floats(0, 5),
    st.lists(st.builds(Segment, st.integers(0, 2), st.integers(1, 60)), min_size=1, max_size=3).map(
        tuple
    ),
    st.integers(1, 40),
    streamed=st.booleans(),
)


@given(
    st.lists(requests, min_size=1, max_size=25), st.sampled_from(POLICY_NAMES), st.integers(1, 3)
)
def test_every_request_ends_once_and_no_policy_beats_the_ceiling(requests, policy, pods):
    requests.sort(key=lambda request: request.arrival_s)
    workload = Workload("any", requests, (PodPlan(),) * pods, block_size=8)
    setup = Setup(policy, replace(PROFILE, cache_tokens=160, max_sequences=3, step_tokens=50))
    run = simulate(workload, setup)
    assert run == simulate(workload, setup)
    assert len({each.number for each in run.served}) + run.too_large == len(requests)
    assert all(0 < each.ttft_s <= each.duration_s for each in run.served)
    seen = ceilings(requests, block_size=8, pooled_tokens=0).infinite
    cached = sum(each.cached_tokens for each in run.served)
    assert cached <= seen * sum(request.prompt_tokens for request in requests) + 8 * len(requests)


@pytest.mark.parametrize(
    "policy", sorted(set(POLICY_NAMES) - {"round-robin", "random", "least-requests"})
)
def test_each_cache_aware_rule_sends_a_repeated_prompt_back(policy):
    prompts = [(Segment(n % 5, 6000), Segment(100 + n, 200)) for n in range(40)]
    requests = [Request(10.0 * n, prompt, 20) for n, prompt in enumerate(prompts)]
    served = simulate(Workload("repeats", requests, (PodPlan(),) * 4), Setup(policy)).served
    assert [each.cached_tokens for each in served] == [0] * 5 + [6000] * 35


def pods_of_a_pile(policy, count, **settings):
    """Where requests on one warm prefix go while none of them ends."""
    times_s = [0] + [100 + n / 1000 for n in range(count)]
    requests = [
        Request(t, (Segment(0, 4000), Segment(1 + n, 10)), 50) for n, t in enumerate(times_s)
    ]
    run = simulate(Workload("pile", requests, (PodPlan(),) * 2), Setup(policy, **settings))
    return [each.pod != run.served[0].pod for each in run.served[1:]]


def test_proxies_leave_the_warm_pod_once_loads_differ_by_over_64():
    assert pods_of_a_pile("vllm-router", 70) == [False] * 65 + [True] * 5
    assert pods_of_a_pile("sglang", 70) == [False] * 65 + [True, False, True, False, True]


@pytest.mark.parametrize("hashed_tokens", [None, 1024])
def test_prefix_hash_spills_at_its_limit(hashed_tokens):
    moved = pods_of_a_pile("prefix-hash", 8, overload_threshold=5, hashed_tokens=hashed_tokens)
    assert moved == [False] * 5 + [True] * 3


def test_reading_too_few_tokens_loses_the_chats_behind_a_system_prompt():
    workload = generate("agents", rate_rps=6, duration_s=100)
    whole, head = (simulate(workload, Setup(max_prefix_tokens=n)).summary for n in (None, 2000))
    assert head.hit_rate < whole.hit_rate - 0.1


@given(st.floats(0.1, 100), st.floats(0.3, 6), st.floats(0.05, 20))
def test_search_ends_just_under_the_limit_from_any_start(limit_rps, power, start_share):
    found = highest_rate(lambda rate_rps: (rate_rps / limit_rps) ** power, limit_rps * start_share)
    assert found.bounded
    assert limit_rps / 1.02 < found.rate_rps <= limit_rps * (1 + 1e-9)


def test_search_tells_when_no_rate_holds_or_none_breaks():
    assert highest_rate(lambda _: 1.2, 5) == (0, True)
    assert not highest_rate(lambda _: 0.9, 5).bounded


def test_goodput_holds_the_target_and_a_tenth_more_does_not():
    def at_rate(rate_rps):
        return generate("unshared", rate_rps=rate_rps, duration_s=100, pods=2)

    rate_rps = GoodputSearch(at_rate, Setup(), Target(2)).goodput(3).rate_rps
    assert strain(at_rate(rate_rps), Setup(), Target(2)) <= 1
    assert strain(at_rate(1.1 * rate_rps), Setup(), Target(2)) > 1


def test_tuning_makes_prefix_hash_read_past_the_system_prompt():
    trace = generate("agents", rate_rps=4, duration_s=100, pods=4)
    tuning, _ = GoodputSearch(trace.at_rate, Setup("prefix-hash"), Target(2)).tune_hash(6)
    assert tuning.hashed_tokens > 4000


def test_routing_needs_fewer_pods_than_round_robin():
    workload, target = generate("burst", rate_rps=4, duration_s=100), Target(3)
    ours, theirs = (fewest_pods(workload, Setup(name), target) for name in ("cost", "round-robin"))
    assert ours < theirs
    assert strain(workload.on_pods(ours), Setup(), target) <= 1
    assert strain(workload.on_pods(ours - 1), Setup(), target) > 1
    assert fewest_pods(workload, Setup(), Target(0.01)) is None


def test_trimming_cuts_only_what_is_shared():
    prompts = [(Segment(1, 1200),), (Segment(1, 1000), Segment(2, 300)), (Segment(3, 500),)]
    workload = Workload("w", [Request(0, prompt, 1) for prompt in prompts], (PodPlan(),))
    assert [each.prompt_tokens for each in trimmed(workload, 0.5).requests] == [700, 800, 500]


@given(st.text(max_size=8), st.lists(st.floats(1e-6, 1e9), max_size=5), st.booleans())
def test_chart_is_well_formed_and_names_stay_text(name, values, log):
    name += "<script>"
    panel = Panel(Axis(name, log=log), {name: [Point(value, value) for value in values]})
    lines = line_chart(name, name, Axis(name, log=log), [panel])
    bars = bar_chart(name, name, Axis(name), {f"{name}{value}": value for value in values})
    for svg in (lines, bars):
        assert not any(
            element.tag.endswith("script") for element in ElementTree.fromstring(svg).iter()
        )
    assert lines.count("<circle") == 1 + len(values)
