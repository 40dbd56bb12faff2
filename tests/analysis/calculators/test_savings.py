from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.assumptions import DEFAULTS, edited
from picker.analysis.calculators.savings import estimate_savings
from picker.analysis.calculators.worth import Hardware, replica_cost
from picker.errors import InputError

fleets = st.fixed_dictionaries(
    {
        "gpu": st.sampled_from(list(DEFAULTS.gpu_hourly_usd)),
        "model_size": st.sampled_from(list(DEFAULTS.model_sizes)),
        "workload": st.sampled_from(list(DEFAULTS.workloads)),
        "rps": st.integers(1, 100_000).map(lambda tenths: tenths / 10),
        "tokens": st.integers(1, 100_000),
    }
)


def estimate(gpu="H100", model_size="70B", workload="agentic", **fleet):
    cost = replica_cost(Hardware(gpu=gpu, model_size=model_size))
    return estimate_savings(cost=cost, model_size=model_size, workload=workload, **fleet)


def test_published_example_frees_88_gpus():
    result = estimate(rps=100, tokens=1024)
    assert (result.replicas_before, result.replicas_after, result.gpus_freed) == (44, 22, 88)
    assert (result.annual_savings_usd, result.co2_tonnes) == (2_698_080, 246.4)
    assert result.ttft_multiplier == 5


def test_load_of_exactly_13_replicas_is_not_rounded_up():
    assert estimate(rps=30).replicas_before == 13
    assert estimate(rps=30.000001).replicas_before == 14


def test_factor_that_leaves_exactly_3_replicas_is_not_rounded_up():
    assert 10 * (1 - 0.7) > 3  # as floats have it
    assumptions = edited(DEFAULTS, {"workloads.agentic.factor": "0.7"})
    assert estimate(replicas=10, assumptions=assumptions).replicas_after == 3


def test_l40s_costs_its_hourly_price_for_8760_hours():
    assert estimate(gpu="L40S", model_size="7B", replicas=2).annual_savings_usd == 14_629.2


@pytest.mark.parametrize(("replicas", "why"), [(1, "last replica"), (3, "fills 2.55 replicas")])
def test_small_fleet_saves_nothing_and_is_told_why(replicas, why):
    result = estimate(workload="batch", replicas=replicas)
    assert result.annual_savings_usd == 0
    assert why in result.why_nothing


def test_long_answers_dilute_the_prefill_speed_up():
    result = estimate(rps=1, tokens=10_000)
    # One second of prefill becomes 0.2 + 0.8 / 5, beside 255 tokens at 50 a second.
    assert result.end_to_end_multiplier == pytest.approx((1 + 5.1) / (0.36 + 5.1))
    gains = [gain.multiplier for gain in result.end_to_end_by_output]
    assert result.ttft_multiplier > result.mean_prefill_multiplier > gains[0] > gains[-1] > 1


@pytest.mark.parametrize("size", [{}, {"rps": 1, "replicas": 1}])
def test_fleet_is_sized_by_rate_or_by_replicas_but_not_both(size):
    with pytest.raises(InputError, match="either"):
        estimate(**size)


@given(fleets)
def test_each_fleet_is_the_smallest_that_carries_its_load(fleet):
    result = estimate(**fleet)
    load = Fraction(str(fleet["rps"])) * fleet["tokens"] / 1024 * Fraction(13, 10)
    left = load * (1 - Fraction(str(DEFAULTS.workloads[fleet["workload"]].factor)))
    rate = DEFAULTS.model_sizes[fleet["model_size"]].replica_rps
    for replicas, work in ((result.replicas_before, load), (result.replicas_after, left)):
        assert (replicas - 1) * rate < work <= replicas * rate


@given(fleets)
def test_the_bill_adds_up(fleet):
    result = estimate(**fleet)
    saved = result.annual_cost_before_usd - result.annual_cost_after_usd
    assert result.annual_savings_usd == pytest.approx(saved)
    assert (result.why_nothing is None) == (result.gpus_freed > 0)
