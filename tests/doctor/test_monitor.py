"""The verdict and the models that /status shows, for a pool whose facts the test sets."""

import time
from types import SimpleNamespace

import pytest

from picker.core.facts import ModelsListed, PodAdded, PodRemoved, ServedModel
from picker.doctor.facts import PickerFacts
from picker.doctor.models import MAX_MODELS, ModelFacts
from picker.doctor.monitor import Monitor
from picker.doctor.page import render_status
from picker.engines.status import PodStatus
from picker.records.schema import DecisionRecord
from tests.support.routing import router_with


class Pool:
    def __init__(self):
        self.router, self.statuses = router_with(), {}
        fleet = SimpleNamespace(status=lambda: self.statuses, events_behind_s=lambda: 0)
        reader = SimpleNamespace(models=[])
        self.monitor = Monitor(self.router, fleet, reader, lambda: PickerFacts(policy="cost"))

    def add(self, name, *models, **status):
        self.statuses[name] = PodStatus(**status)
        self.router.observe(PodAdded(name), 0)
        self.router.observe(ModelsListed(name, models or (ServedModel("m"),)), 0)

    def check(self, age_s=0):
        self.monitor.check(time.monotonic() - age_s)
        return self.monitor.status()

    def serve(self, model, **fields):
        common = {"version": 1, "id": "", "time": 0, "policy": "cost", "reason": "load"}
        self.monitor.count(DecisionRecord(**common, model=model, **{"status": 200} | fields))


@pytest.fixture
def pool():
    return Pool()


def test_nothing_is_green_before_it_is_checked(pool):
    pool.add("a")
    assert pool.monitor.status().ok is None
    assert "Not checked yet" in render_status(pool.monitor.status())
    assert "No problems" in render_status(pool.check())

    pool.add("b", metrics_fault="refused")
    assert [pool.monitor.status().ok, pool.check().ok, pool.check().ok] == [None, None, False]


def test_an_empty_pool_is_never_green(pool):
    assert [pool.check().ok, pool.check().ok] == [None, False]


def test_a_blip_on_a_checked_pod_is_no_news_but_an_old_check_is(pool):
    pool.add("a")
    pool.check()
    pool.statuses["a"] = PodStatus(metrics_fault="timeout")
    assert pool.check().ok is True
    pool.statuses["a"] = PodStatus()
    assert pool.check(age_s=60).ok is None


def test_traffic_is_shown_by_model(pool):
    pool.add("a", ServedModel("big"), ServedModel("sql", parent="big"))
    pool.add("b", ServedModel("big"))
    pool.add("c", ServedModel("small"))
    pool.check()
    pool.serve("big", prompt_tokens=1000, cached_tokens=900)
    pool.serve("big", prompt_tokens=1000, cached_tokens=0)
    pool.serve("big", prompt_tokens=5000, error="server_error")
    pool.serve("small", status=503)
    pool.serve("made up", status=404)
    pool.serve(None, route="no_body")
    pool.router.observe(PodRemoved("c"), 0)

    assert pool.check().models == [
        ModelFacts("big", pods=2, requests=3, failed=1, hit_rate=0.45),
        ModelFacts("sql", pods=1, requests=0, failed=0, hit_rate=None),
        ModelFacts("small", pods=0, requests=1, failed=1, hit_rate=None),
        ModelFacts(None, pods=None, requests=1, failed=1, hit_rate=None),
    ]


def test_the_models_shown_are_bounded(pool):
    pool.add("a", ServedModel("z"), *(ServedModel(f"a{n}", parent="z") for n in range(500)))

    models = pool.check().models

    assert (len(models), models[0].model) == (MAX_MODELS, "z")
