"""The live gauges claim a saving only where there is one."""

import time
from random import Random

import pytest

from picker.analysis.calculators.assumptions import DEFAULTS
from picker.core.facts import MetricsScraped, PodMetrics
from picker.core.scoring.selector import POLICIES, Request
from picker.errors import InputError
from picker.records.schema import DecisionRecord
from picker.server.config import LiveConfig
from picker.server.live_savings import LiveSavings
from picker.server.settings import Settings
from tests.support.routing import router_with, tokens

PODS = ("a", "b", "c", "d")


def gauges_after(prompts, policy="cost", with_usage=True):
    router = router_with(*PODS, policy=POLICIES[policy])
    for pod in PODS:
        router.observe(MetricsScraped(pod, PodMetrics(block_size=16, cache_tokens=40_000)), 0)
    savings = LiveSavings(router, LiveConfig(Settings(policy=policy)), DEFAULTS)
    start_s = time.monotonic() - len(prompts) / 20
    for number, content in enumerate(prompts):
        prompt = router.prompt(content)
        reservation = router.route(Request(prompt), 0)
        router.finish(reservation, served=True)
        hit = reservation.decision.chosen.inputs.cached_tokens
        usage = {"prompt_tokens": prompt.tokens, "cached_tokens": hit, "output_tokens": 50}
        record = DecisionRecord(
            **{"version": 1, "id": "", "time": 0, "policy": policy, "reason": "cache"},
            **{"endpoint": reservation.pod.name, "predicted_cached_tokens": hit},
            **(usage if with_usage else {}),
        )
        savings.add(record, prompt, record.cached_tokens, start_s + number / 20)
    samples = (sample for family in savings.collect() for sample in family.samples)
    return {(s.name.removeprefix("picker_"), *s.labels.values()): s.value for s in samples}


def traffic(prefixes, count=1500):
    rng = Random(0)
    return [tokens(3900, rng.randrange(prefixes)) + tokens(60, f"t{n}") for n in range(count)]


def test_the_estimate_for_round_robin_matches_a_run_under_it():
    ours, theirs = gauges_after(traffic(30)), gauges_after(traffic(30), "round-robin")

    assert ours["hit_rate", "baseline"] == pytest.approx(theirs["hit_rate", "measured"], abs=0.03)
    assert ours["hit_rate", "measured"] > 0.85
    assert 0.6 < ours["savings_factor", "measured"] < 0.95
    assert ours["prefill_seconds_avoided",] > 0
    assert ours["prediction_error_ratio",] == 0
    usd = [ours["savings_estimate_usd_per_year", kind] for kind in ("assumed", "measured")]
    assert 0 < usd[0] < usd[1]


@pytest.mark.parametrize(
    ("prefixes", "policy"),
    [(30, "round-robin"), (10**9, "cost"), (1, "cost")],
    ids=["round robin against itself", "no reuse", "one prompt everywhere"],
)
def test_no_false_savings(prefixes, policy):
    gauges = gauges_after(traffic(prefixes, count=5000 if prefixes == 1 else 500), policy)

    assert abs(gauges["savings_factor", "measured"]) < 0.02


def test_what_no_one_reported_is_left_out():
    gauges = gauges_after(traffic(30, 100), with_usage=False)

    assert ("hit_rate", "predicted") in gauges
    assert {("hit_rate", "measured"), ("savings_factor", "measured")}.isdisjoint(gauges)


def test_an_unknown_gpu_lists_the_known_ones():
    with pytest.raises(InputError, match="H100"):
        LiveSavings(router_with(), LiveConfig(Settings(gpu="abacus")), DEFAULTS)
