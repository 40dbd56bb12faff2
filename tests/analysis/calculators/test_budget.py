import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.analysis.calculators.assumptions import DEFAULTS, Assumptions
from picker.analysis.calculators.budget import (
    check_claims,
    compare_compression,
    estimate_concurrency,
    estimate_pipeline,
    graph_speedup,
    peak_kv_from_cache,
)
from picker.errors import InputError


def test_80_gb_with_16_of_weights_holds_7_users_of_8():
    assert estimate_concurrency(80, 16, 8).users == 7


def test_memory_for_exactly_3_users_holds_3():
    assert estimate_concurrency(18.3, 16, 0.1).users == 3
    assert estimate_concurrency(18.7, 16, 0.1).users == 7


@pytest.mark.parametrize("weights_gb", [78, 140])
def test_weights_that_do_not_fit_are_an_error(weights_gb):
    with pytest.raises(InputError, match="do not fit"):
        estimate_concurrency(80, weights_gb, 8)


@pytest.mark.parametrize(
    ("weights_gb", "users", "verdict"),
    [
        (16, (7, 8, 15), "kv_compression"),
        (70, (1, 5, 2), "weight_quantization"),
        (52, (3, 6, 6), "tie"),
    ],
)
def test_halving_the_weights_against_halving_the_kv(weights_gb, users, verdict):
    result = compare_compression(80, weights_gb, 8, 2)
    assert (result.baseline_users, result.weight_quant_users, result.kv_compression_users) == users
    assert result.verdict == verdict


@pytest.mark.parametrize(
    ("algorithm", "speedup"),
    [("PageRank", 137), ("louvain", 125), ("pagerank-multi-gpu", 80), ("betweenness", 485)],
)
def test_published_graph_speed_ups(algorithm, speedup):
    result = graph_speedup(algorithm, 4)
    assert (result.speedup, result.gpu_seconds) == (speedup, 4 / speedup)


def test_loading_the_graph_can_cost_more_than_the_gpu_saves():
    result = graph_speedup("louvain", 1, transfer_seconds=2)
    assert result.gpu_seconds == 2.008
    assert result.effective_speedup < 1


@pytest.mark.parametrize("query", ["cypher", "Gremlin", "openCypher", "traversal"])
def test_traversals_are_refused(query):
    with pytest.raises(InputError, match="no GPU speed-up"):
        graph_speedup(query, 4)


def test_five_calls_and_two_operations_take_260_to_1100_ms():
    result = estimate_pipeline(5, 2)
    assert (result.low_ms, result.high_ms, result.within_target) == (260, 1100, True)


def test_pipeline_is_within_target_up_to_the_target_itself():
    assert estimate_pipeline(10, 0).within_target
    assert not estimate_pipeline(10, 1).within_target
    assert estimate_pipeline(11, 0, parallel=1.1).within_target


def test_no_more_steps_run_side_by_side_than_there_are():
    assert estimate_pipeline(5, 0, parallel=5).high_ms == estimate_pipeline(1, 0).high_ms
    with pytest.raises(InputError, match="above the number of steps, 7"):
        estimate_pipeline(5, 2, parallel=7.5)


def test_claims_hold_until_an_assumption_breaks_them():
    assert all(claim.holds for claim in check_claims(DEFAULTS))
    broken = [each for each in check_claims(Assumptions(overhead_gb=70)) if not each.holds]
    assert len(broken) == 4


@given(st.integers(1, 10_000), st.integers(1, 700), st.integers(1, 1000))
def test_users_fill_the_memory_and_one_more_would_not_fit(spare, weights, peak):
    users = estimate_concurrency((20 + weights + spare) / 10, weights / 10, peak / 10).users
    assert users * peak <= spare < (users + 1) * peak


@given(st.integers(1, 77), st.integers(1, 50), st.integers(10, 100))
def test_shrinking_anything_never_costs_a_user(weights_gb, peak_gb, tenths):
    result = compare_compression(80, weights_gb, peak_gb, tenths / 10)
    assert min(result.weight_quant_users, result.kv_compression_users) >= result.baseline_users


@given(st.integers(1000, 100_000), st.integers(1, 500))
def test_cache_of_exactly_n_requests_holds_n_users(tokens, users):
    peak_gb = peak_kv_from_cache(80, 16, tokens, tokens * users, DEFAULTS)
    assert estimate_concurrency(80, 16, peak_gb).users == users
