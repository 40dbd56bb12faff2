"""Savings, forecasts and fleet sizes, against what the other policy or fleet really gives."""

from dataclasses import replace

import pytest

from loadgen.bench.report import VirtualLog, virtual_log
from picker.analysis.calculators.assumptions import DEFAULTS, edited
from picker.analysis.calculators.worth import Hardware
from picker.analysis.report.options import MemoryBudget
from picker.analysis.sim.results import Target
from picker.analysis.sim.setup import Setup
from tests.analysis.report.logs import (
    PROFILE,
    causes,
    changed,
    check,
    hit_rate,
    later,
    logged,
    report_on,
    traffic,
)

BUSY = {"pods": 6, "rps": 9, "requests": 600}


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    memory = MemoryBudget(gpu_gb=80, weights_gb=16, peak_kv_gb=1)
    stated = {"cache_tokens": "400000", "target_ms": "2000", "model_sizes.70B.replica_rps": "3"}
    return report_on(
        logged(**BUSY),
        tmp_path_factory.mktemp("log"),
        by="pod",
        hardware=Hardware(gpu="H100", model_size="70B"),
        assumptions=edited(DEFAULTS, stated),
        workload="chat",
        shared_share=0.98,
        memory=memory,
    )


@pytest.fixture(scope="module")
def unrouted(tmp_path_factory):
    return report_on(logged("round-robin", **BUSY), tmp_path_factory.mktemp("log"))


def assert_saves_nothing(savings):
    assert savings.factor < 0.02
    assert (savings.replicas_freed, savings.gpus_freed) == (0, 0)


def test_baseline_is_what_round_robin_gets_on_the_same_requests(routed):
    assert routed.hit_rate.measured == pytest.approx(hit_rate(logged(**BUSY)))
    real = hit_rate(logged("round-robin", **BUSY))
    assert routed.hit_rate.baseline == pytest.approx(real, abs=0.03)
    assert routed.hit_rate.measured > real + 0.3
    assert routed.forecast is None
    assert all(group.hit_rate.baseline < group.hit_rate.measured for group in routed.groups)


def test_dollars_follow_from_replicas_that_could_go_less_the_routers_cost(routed):
    savings, sizing = routed.savings, routed.sizing
    assert savings.factor_low < savings.factor < savings.prefill_factor
    assert savings.replicas_freed == sizing.baseline.pods - sizing.routed.pods > 0
    assert savings.replicas_freed_low <= savings.replicas_freed <= savings.replicas_freed_high
    assert savings.gpus_freed == 4 * savings.replicas_freed
    assert savings.hourly_savings_usd == savings.gpus_freed * 3.5 - 0.1
    assert savings.replicas_removed == 0
    assert len(sizing.cheapest_to_lose) == sizing.pods - sizing.routed.pods


def test_round_robin_against_itself_saves_nothing(unrouted):
    assert_saves_nothing(unrouted.savings)
    assert unrouted.hit_rate.baseline == unrouted.hit_rate.measured
    assert unrouted.savings.prefill_tokens_avoided == 0


def test_forecast_fleet_gets_its_hit_rate_and_holds_the_target_with_headroom(unrouted):
    forecast = unrouted.forecast
    assert forecast.pods < BUSY["pods"]
    assert forecast.hit_rate == pytest.approx(hit_rate(logged(**BUSY)), abs=0.03)
    smaller, setup = traffic(**BUSY).on_pods(forecast.pods), Setup(profile=PROFILE)
    log, _ = virtual_log(smaller, setup)
    assert forecast.hit_rate_on_fewest == pytest.approx(hit_rate(log), abs=0.03)
    _, summary = virtual_log(smaller.at_rate(1.3 * smaller.rate_rps).warmed_for(0.3), setup)
    assert Target(unrouted.sizing.ttft_slo_s).strain(summary) <= 1


def test_shadow_log_with_unknown_pods_forecasts_and_has_saved_nothing(tmp_path, unrouted):
    def watched(record):
        unknown = (
            {"endpoint": None, "predicted_cached_tokens": None} if record.cached_tokens else {}
        )
        return {"policy": "shadow", "reason": "cache", **unknown}

    report = report_on(changed(logged("round-robin", **BUSY), watched), tmp_path, profile=PROFILE)
    assert_saves_nothing(report.savings)
    assert report.forecast.hit_rate == pytest.approx(unrouted.forecast.hit_rate, abs=0.02)
    assert report.forecast.savings.replicas_freed > 0
    assert causes(report) == {"cache_blind_balancer"}


def test_shadowed_balancer_that_already_hits_is_promised_nothing(tmp_path):
    report = report_on(changed(logged(**BUSY), lambda _: {"policy": "shadow"}), tmp_path)
    assert_saves_nothing(report.forecast.savings)


@pytest.mark.parametrize("policy", ["cost", "round-robin"])
@pytest.mark.parametrize("prefixes", [0, 1], ids=["no reuse", "one prompt"])
def test_traffic_that_routing_cannot_help_saves_nothing(tmp_path, policy, prefixes):
    shape = {"prefixes": prefixes, "rps": 6 + 30 * prefixes, "requests": 400}
    report = report_on(logged(policy, **shape), tmp_path)
    assert report.hit_rate.baseline == pytest.approx(0.95 * prefixes, abs=0.02)
    assert_saves_nothing(report.forecast.savings if report.forecast else report.savings)


def test_prefixes_that_will_all_fit_in_every_pod_free_no_replica(tmp_path):
    log = logged(cache_tokens=400_000, prefixes=40, **BUSY)
    report = report_on(log, tmp_path / "whole")
    assert report.savings.replicas_freed == 0
    assert "caches to fill" in " ".join(report.notes)
    sampled = report_on(log, tmp_path / "sampled", replay_requests=400)
    assert sampled.savings.factor is None
    assert "--replay-requests" in " ".join(sampled.notes)


def test_inflated_counters_with_a_reset_are_flagged_and_save_nothing(tmp_path):
    def inflated(pod, number):
        queried = 50_000 * (number % 4)
        return {"cache_query_tokens_total": queried, "cache_hit_tokens_total": queried * 8 // 10}

    log = changed(logged(prefixes=0, rps=6), lambda _: {"cached_tokens": None}, inflated)
    report = report_on(log, tmp_path)
    assert report.hit_rate.measured == pytest.approx(0.8)
    assert report.hit_rate.baseline == pytest.approx(0.8)
    assert report.hit_rate.predicted == 0
    assert "counters_disagree" in causes(report)
    assert all(pod.counter_resets == 1 for pod in report.fleet.pods)
    assert_saves_nothing(report.savings)


def test_hits_that_the_pods_did_not_give_are_not_saved(tmp_path):
    log = changed(logged(**BUSY), lambda each: {"cached_tokens": each.cached_tokens // 3})
    report = report_on(log, tmp_path, profile=PROFILE)
    assert_saves_nothing(report.savings)
    assert "wrong_index" in causes(report)


def test_todays_hit_rate_does_not_carry_over_to_a_fleet_too_small_for_the_prefixes(tmp_path):
    shape = {"pods": 8, "prefixes": 80, "rps": 20, "requests": 700, "output": 10}
    report = report_on(logged(**shape), tmp_path)
    need = report.sizing.routed
    assert need.low <= need.pods <= need.high < 7
    assert need.hit_rate < report.hit_rate.measured - 0.1
    assert need.hit_rate == pytest.approx(hit_rate(logged(**shape | {"pods": need.pods})), abs=0.03)


def test_only_prefill_is_discounted_on_decode_bound_traffic(tmp_path):
    report = report_on(logged(output=1500, rps=0.3, requests=300), tmp_path, workload="chat")
    assert report.savings.prefill_factor > 0.6
    assert report.savings.factor < report.savings.prefill_factor / 2
    assert check(report, "savings_factor").holds is (report.savings.factor >= 0.36)


def test_measured_capacity_overrides_the_assumed_one(routed):
    cache, users, peak = (
        check(routed, name) for name in ("cache_tokens", "concurrency", "peak_kv")
    )
    assert (cache.assumed, cache.measured, cache.holds) == (400_000, 40_000, False)
    assert (users.assumed, users.measured, users.holds) == (62, 12, False)
    assert peak.measured == pytest.approx(62 * 3200 / 40_000, rel=0.02)
    assert peak.holds is False


def test_each_assumption_has_a_measurement_inside_its_interval(routed):
    assert len(routed.checks) == 11
    for each in routed.checks:
        is_no_ones = each.name in ("random_return_chance", "miss_cut", "latency_cut")
        assert (each.holds is None) is is_no_ones, each
        assert (each.low or 0) <= each.measured <= (each.high or each.measured), each
    assert check(routed, "random_return_chance").measured == pytest.approx(1 / 6, abs=0.04)
    assert check(routed, "prefill_speedup").measured > 4


def test_more_headroom_takes_more_pods(tmp_path, routed):
    doubled = edited(DEFAULTS, {"headroom": "3"})
    report = report_on(logged(**BUSY), tmp_path, assumptions=doubled)
    assert report.sizing.baseline.pods > routed.sizing.baseline.pods


@pytest.mark.parametrize("busy_first", [True, False])
def test_short_peak_in_a_quiet_log_sizes_the_fleet(tmp_path, routed, busy_first):
    busy, quiet = traffic(**BUSY).first(220), traffic(pods=6, rps=1, requests=500, seed=1)
    first, second = (busy, quiet) if busy_first else (quiet, busy)
    shift_s = first.requests[-1].arrival_s
    shifted = [each._replace(arrival_s=each.arrival_s + shift_s) for each in second.requests]
    log, _ = virtual_log(replace(busy, requests=first.requests + shifted), Setup(profile=PROFILE))
    sizing = report_on(log, tmp_path).sizing
    assert sizing.peak_rps == pytest.approx(BUSY["rps"], rel=0.2)
    assert sizing.baseline.high >= routed.sizing.baseline.pods


def test_long_log_is_sampled_and_says_so(tmp_path, routed):
    report = report_on(logged(**BUSY | {"requests": 900}), tmp_path, replay_requests=800)
    assert not report.replay.whole_log
    assert report.replay.requests <= 800
    assert "evenly spaced" in report.replay.method
    # Each window starts cold, which costs the router more than the baseline.
    assert 0.7 * routed.savings.factor < report.savings.factor <= routed.savings.factor_high


def test_change_of_policy_counts_only_what_came_after_and_the_pods_removed(tmp_path):
    before, after = logged("round-robin", **BUSY), later(logged(), 1000)
    both = VirtualLog(before.decisions + after.decisions, before.snapshots + after.snapshots)
    report, alone = report_on(both, tmp_path / "both"), report_on(after, tmp_path / "alone")
    assert report.policy == "cost"
    assert report.savings.prefill_tokens_avoided == alone.savings.prefill_tokens_avoided
    assert report.savings.replicas_removed == 2


def test_replicas_with_different_secrets_get_no_savings_and_the_fix(tmp_path):
    halves = logged().decisions[::2], logged(secret=b"other").decisions[1::2]
    report = report_on(VirtualLog([*halves[0], *halves[1]], logged().snapshots), tmp_path)
    assert report.hit_rate.measured > 0.8
    assert report.savings.factor is None
    assert "--secret-file" in " ".join(report.notes)


def test_log_with_no_miss_in_it_still_prices_the_baselines_misses(tmp_path, routed):
    log = logged(**BUSY)
    warm = [each for each in log.decisions[100:] if each.cached_tokens > 2000]
    savings = report_on(VirtualLog(warm, log.snapshots), tmp_path).savings
    token_s = savings.prefill_s_avoided / savings.prefill_tokens_avoided
    assert token_s == pytest.approx(PROFILE.prefill_work_s(3000, 0) / 3000, rel=0.1)


def test_forecast_frees_only_pods_that_run(tmp_path):
    report = report_on(logged("round-robin", **BUSY | {"pods": 3}), tmp_path)
    assert report.sizing.baseline.pods > 3
    assert report.forecast.savings.replicas_freed == 3 - report.forecast.pods
    assert report.forecast.savings.replicas_not_bought == 0


def test_pods_that_were_never_bought_are_told_from_those_that_can_go(tmp_path):
    report = report_on(logged(**BUSY | {"pods": 3}), tmp_path)
    savings, sizing = report.savings, report.sizing
    assert savings.replicas_not_bought == sizing.baseline.pods - 3 > 0
    assert savings.replicas_freed - savings.replicas_not_bought == 3 - sizing.routed.pods


@pytest.mark.parametrize(("every", "is_sized"), [(1, False), (5, False), (25, True)])
def test_fleet_is_not_sized_on_a_fit_that_misses_much_of_the_load(tmp_path, every, is_sized):
    log = logged("round-robin", **BUSY)
    unplaced = {each.id for each in log.decisions[::every]}

    def watched(record):
        return {"policy": "shadow", "endpoint": None if record.id in unplaced else record.endpoint}

    report = report_on(changed(log, watched), tmp_path)
    assert (report.sizing is not None) is is_sized
    assert (report.forecast.savings.replicas_freed is not None) is is_sized
    assert ("no known pod" in " ".join(report.notes)) is not is_sized


def test_findings_name_the_signs_that_fired_and_agree_with_the_forecast(tmp_path):
    log = changed(logged("round-robin", prefixes=60, **BUSY), pod=lambda *_: {"waiting": 1})
    report = report_on(log, tmp_path)
    assert report.forecast.pods <= BUSY["pods"]
    overload = next(each for each in report.findings if each.cause == "overload")
    assert overload.problem.count("%") == 1
    assert "queue" in overload.problem
    assert "small_cache" in causes(report)
    assert not any("add pods" in each.fix.lower() for each in report.findings)
