"""The live gauges claim a saving only where there is one."""

from random import Random

import pytest

from picker.analysis.calculators.assumptions import DEFAULTS
from picker.core.facts import MetricsScraped, ModelsListed, PodMetrics, ServedModel
from picker.core.scoring.selector import POLICIES, Request
from picker.discovery import PoolMember
from picker.errors import InputError
from picker.records.schema import DecisionRecord, LiveRecord
from picker.server.config import LiveConfig
from picker.server.savings import LiveSavings
from picker.server.settings import Settings
from tests.support.routing import router_with, tokens

PODS = ("a", "b", "c", "d")
H200S = {pod: PoolMember(gpu="NVIDIA-H200", gpus=2) for pod in PODS}


def values(savings):
    samples = (sample for family in savings.collect() for sample in family.samples)
    return {(s.name.removeprefix("picker_"), *s.labels.values()): s.value for s in samples}


def gauges_after(prompts, with_usage=True, *, models=("m",), members=(), gap_s=0.05, **flags):
    """Each model has four pods, and takes the prompts in turn. The first model's are `PODS`."""
    settings, now_s = Settings(**flags), 0
    fleets = {m: [pod + "2" * number for pod in PODS] for number, m in enumerate(models)}
    router = router_with(*(p for f in fleets.values() for p in f), policy=POLICIES[settings.policy])
    for model, pods in fleets.items():
        for pod in pods:
            router.observe(ModelsListed(pod, (ServedModel(model),)), 0)
            router.observe(MetricsScraped(pod, PodMetrics(block_size=16, cache_tokens=40_000)), 0)
    savings = LiveSavings(
        router, LiveConfig(settings), DEFAULTS, lambda: dict(members), lambda: now_s
    )
    for number, content in enumerate(prompts):
        prompt, now_s = router.prompt(content), number * gap_s
        allowed = fleets[models[number % len(models)]]
        reservation = router.route(Request(prompt, allowed=allowed), 0)
        router.finish(reservation, served=True)
        hit = reservation.decision.chosen.inputs.cached_tokens
        usage = {"prompt_tokens": prompt.tokens, "cached_tokens": hit, "output_tokens": 50}
        record = DecisionRecord(
            **{"version": 1, "id": "", "time": 0, "policy": settings.policy, "reason": "cache"},
            **{"endpoint": reservation.pod.name, "predicted_cached_tokens": hit},
            **(usage if with_usage else {}),
        )
        savings.add(record, prompt, record.cached_tokens)
    return values(savings)


def named(gauges, word):
    return {key: value for key, value in gauges.items() if word in key[0]}


def traffic(prefixes, count=1500):
    rng = Random(0)
    return [tokens(3900, rng.randrange(prefixes)) + tokens(60, f"t{n}") for n in range(count)]


def test_the_estimate_for_round_robin_matches_a_run_under_it():
    ours, theirs = gauges_after(traffic(30)), gauges_after(traffic(30), policy="round-robin")

    assert ours["hit_rate", "baseline"] == pytest.approx(theirs["hit_rate", "measured"], abs=0.03)
    assert ours["hit_rate", "measured"] > 0.85
    assert 0.6 < ours["savings_factor", "measured"] < 0.95
    assert ours["prefill_seconds_avoided",] > 0
    assert ours["prediction_error_ratio",] == 0


@pytest.mark.parametrize(
    ("prefixes", "policy"),
    [(30, "round-robin"), (10**9, "cost"), (1, "cost")],
    ids=["round robin against itself", "no reuse", "one prompt everywhere"],
)
def test_no_false_savings(prefixes, policy):
    gauges = gauges_after(traffic(prefixes, count=5000 if prefixes == 1 else 500), policy=policy)

    assert abs(gauges["savings_factor", "measured"]) < 0.02


def test_what_no_one_reported_is_left_out():
    gauges = gauges_after(traffic(30, 100), with_usage=False)

    assert ("hit_rate", "predicted") in gauges
    assert {("hit_rate", "measured"), ("savings_factor", "measured")}.isdisjoint(gauges)


@pytest.mark.parametrize(("flag", "known"), [("gpu", "H100"), ("workload", "chat")])
def test_an_unknown_name_lists_the_known_ones(flag, known):
    with pytest.raises(InputError, match=known):
        gauges_after([], **{flag: "abacus"})


@pytest.mark.parametrize(
    "known",
    [{}, {"gpu": "H100"}, {"members": H200S | {"a": PoolMember(gpu="NVIDIA-L40S", gpus=1)}}],
    ids=["nothing", "no count", "pods that differ"],
)
def test_nothing_is_priced_or_assumed_until_its_inputs_are_known(known):
    gauges = gauges_after(traffic(30, 100), gap_s=1000, **known)

    assert gauges["model_prefill_seconds_avoided", "m"] > 0
    assert named(gauges, "usd") == named(gauges, "gpu") == {}
    assert not any("assumed" in key for key in gauges)


@pytest.mark.parametrize(
    ("known", "hourly_usd", "inputs"),
    [
        ({"members": H200S}, 9, "2 × H200 (from the pods) at $4.50 an hour (list price)"),
        ({"members": H200S, "hourly": 2}, 4, "2 × H200 (from the pods) at $2.00 an hour (given)"),
        ({"gpu": "h100", "model_size": "70B"}, 14, "4 × H100 (from the model size)"),
        ({"replica_hourly": 0.5}, 0.5, "$0.50 a replica-hour (given)"),
    ],
)
def test_dollars_show_their_inputs_and_no_year_comes_of_minutes(known, hourly_usd, inputs):
    gauges = gauges_after(traffic(30, 100), **known)
    (((name, model, shown), usd),) = named(gauges, "usd_avoided").items()

    assert (name, model) == ("model_usd_avoided", "m")
    assert inputs in shown
    assert gauges["replica_hourly_usd", "m", shown] == hourly_usd
    assert usd == pytest.approx(gauges["prefill_seconds_avoided",] / 3600 * hourly_usd)


def test_a_year_needs_a_day_and_rests_on_the_last_one():
    def year(prompts, hours):
        gap_s = hours * 3600 / (len(prompts) - 1)
        gauges = gauges_after(prompts, members=H200S, gap_s=gap_s, workload="chat")
        years = {key[1]: usd for key, usd in named(gauges, "per_year").items()}
        return years, sum(named(gauges, "usd_avoided").values())

    assert year(traffic(30, 200), 23)[0] == {}
    years, usd = year(traffic(30, 200), 24)
    assert years["measured"] == pytest.approx(365 * usd)
    assert 0 < years["assumed"] < years["measured"]
    assert year(traffic(30, 200) + traffic(10**9, 200), 50)[0]["measured"] == 0


def test_each_model_is_compared_with_round_robin_over_its_own_pods():
    shared, unshared = traffic(30, 500), traffic(10**9, 500)
    mixed = [prompt for pair in zip(shared, unshared, strict=True) for prompt in pair]
    both = gauges_after(mixed, models=("m", "n"), members=H200S, gap_s=0.025)
    alone = gauges_after(shared, members=H200S)

    assert {key: value for key, value in both.items() if "m" in key} == pytest.approx(
        {key: value for key, value in alone.items() if "m" in key}, rel=0.05
    )
    assert both["model_prefill_seconds_avoided", "n"] == 0
    assert {key[1] for key in named(both, "usd")} == {"m"}


def test_a_prompt_that_was_not_read_counts_as_no_gain():
    router = router_with("a")
    savings = LiveSavings(router, LiveConfig(Settings()), DEFAULTS, dict)
    usage = {"prompt_tokens": 100, "cached_tokens": 64}
    record = DecisionRecord(version=1, id="", time=0, policy="", reason="", endpoint="a", **usage)

    assert savings.add(record, None, None) == LiveRecord(tokens=100)
    assert values(savings)["live_tokens_total", "other", "reported"] == 64
