"""From the router's pods to the gauge."""

from types import SimpleNamespace

import pytest

from picker.core import MetricsScraped, ModelsListed, PodPlaced, ServedModel
from picker.discovery import PoolMember
from picker.records import DecisionRecord
from picker.server.config import LiveConfig
from picker.server.scaling import TICK_S, DesiredReplicas
from picker.server.scaling.reuse import ReuseDistances
from picker.server.settings import Settings
from tests.support.routing import router_with, tokens
from tests.support.scrapes import scrape


def desired(pods, members=(), prefillers=(), ended=None, queued=0, **flags):
    """`pods` gives each one's model and running requests."""
    router = router_with(*pods)
    for pod, (model, _) in pods.items():
        router.observe(ModelsListed(pod, (ServedModel(model), ServedModel("lora", None, model))), 0)
    for pod in prefillers:
        router.observe(PodPlaced(pod, "prefill"), 0)
    gauge = DesiredReplicas(router, LiveConfig(Settings(**flags)), lambda: dict(members))
    gauge.queue_size = lambda: queued
    for tick in range(15):
        if ended:
            gauge.count(*ended)
        for pod, (_, running) in pods.items():
            gauge.scraped(MetricsScraped(pod, scrape(tick * TICK_S, running)), tick * TICK_S)
        gauge.tick()
    (family,) = gauge.collect()
    return {sample.labels["model"]: sample.value for sample in family.samples}


# Together they work for 2.79 seconds in each.
BUSY = {f"10.0.0.{n}:80": ("busy", running) for n, running in enumerate((10, 20, 40, 45))}


def test_each_model_is_sized_alone_for_the_targets_in_force():
    pods = BUSY | {"10.0.1.1:80": ("idle", 0), "10.0.1.2:80": ("idle", 0)}

    assert desired(pods) == {"busy": 4, "idle": 1}  # A pod may work 5/6 of its time,
    assert desired(pods, tpot_slo=0.02) == {"busy": 6, "idle": 1}  # or half of it.


def test_ranks_and_ports_of_one_pod_count_as_one_replica():
    ranks = dict(zip(("a:80", "a:80#1", "b:80", "b:81"), BUSY.values(), strict=True))
    members = {"a:80": PoolMember("a"), "b:80": PoolMember("b"), "b:81": PoolMember("b", rank=1)}

    assert desired(ranks, members, tpot_slo=0.02) == {"busy": 3}


def test_a_model_with_prefill_pods_has_no_one_size():
    assert desired(BUSY, prefillers=["10.0.0.0:80"]) == {}


@pytest.mark.parametrize(
    "outcome",
    [{"status": 429, "refusal": "queue_full"}, {"status": None}],
    ids=["turned away", "the client gave up"],
)
def test_an_adapters_requests_that_never_left_the_queue_are_demand(outcome):
    record = DecisionRecord(version=1, id="", time=0, policy="", reason="", model="lora", **outcome)

    assert desired(BUSY, ended=(record, SimpleNamespace(queued_s=9)))["busy"] > 4


def test_a_rise_for_an_overload_is_more_than_an_hpa_ignores():
    pods = {f"10.0.0.{n}:80": ("m", 1 + n % 3) for n in range(30)}

    assert desired(pods)["m"] < 30
    assert desired(pods, queued=5)["m"] > 33


def test_a_request_whose_response_is_not_shown_counts_with_the_pods_mean_answer(monkeypatch):
    answers = []
    monkeypatch.setattr(ReuseDistances, "add", lambda *given: answers.append(given[-1]))
    record = DecisionRecord(
        version=1, id="", time=0, policy="", reason="", endpoint="10.0.0.0:80", completed=None
    )
    result = SimpleNamespace(queued_s=None, prompt=router_with("a").prompt(tokens(100)))

    desired(BUSY, ended=(record, result))

    assert len(answers) == 14  # All but the one before the first tick.
    assert answers[-1] > 0
