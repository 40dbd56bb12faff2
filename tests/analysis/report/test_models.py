"""Logs of several models, each of which is its own fleet."""

import csv
import json

import pytest
from click.testing import CliRunner
from msgspec.structs import astuple, replace

from loadgen.bench.report import VirtualLog
from picker.analysis.calculators.worth import Hardware
from picker.analysis.pages.report_page import render_report
from picker.analysis.report.conclusions import conclude
from picker.analysis.report.csv_export import render_csv
from picker.analysis.report.options import Options
from picker.cli.analysis.budget import budget as budget_command
from tests.analysis.report.logs import (
    changed,
    counts_of,
    later,
    logged,
    of_model,
    over_a_day,
    pooled,
    report_on,
)


def large():
    log = over_a_day(logged(pods=6, rps=9, requests=600))
    return of_model(log, "large", gpu="H100", gpus=4)


def small(**pod_fields):
    """Its prompts begin as the large model's do, which is of no use to its caches."""
    return of_model(logged(cache_tokens=64_000, pods=2, requests=200), "small", **pod_fields)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return report_on(pooled(large(), small()), tmp_path_factory.mktemp("log"), by="model")


def test_each_models_figures_equal_those_from_its_own_log(tmp_path, both):
    alone = [report_on(log(), tmp_path / log.__name__, by="model") for log in (large, small)]
    assert both.models == alone
    assert alone[0].savings.annual_savings_usd > 0
    assert both.groups == [each.groups[0] for each in alone]
    picked = report_on(pooled(large(), small()), tmp_path / "both", by="model", models=("Small",))
    assert picked == alone[1]


def test_totals_add_the_models_up_and_name_what_they_leave_out(both):
    first, second = both.models
    assert both.requests == first.requests + second.requests
    misses = zip(astuple(first.misses), astuple(second.misses), strict=True)
    assert astuple(both.misses) == tuple(map(sum, misses))
    assert both.savings.prefill_tokens_avoided == sum(
        each.savings.prefill_tokens_avoided for each in both.models
    )
    assert (both.sizing, both.fleet.pods_at_start) == (None, 8)
    assert both.savings.annual_savings_usd == first.savings.annual_savings_usd
    assert "<code>small</code> has left the pool" in render_report(both)
    rows = list(csv.DictReader(render_csv(both).splitlines()))[:3]
    assert [(row["by"], row["name"], row["gpu"]) for row in rows] == [
        ("all", "", ""),
        ("fleet", "large", "H100"),
        ("fleet", "small", ""),
    ]


def test_total_in_dollars_needs_every_models_price_and_pays_for_the_router_once(both):
    first = both.models[0]
    unpriced = replace(first, model="twin", fleet=replace(first.fleet, gpu=None))
    twins = replace(both, models=[first, unpriced])
    total = conclude(twins, Options()).savings
    assert (total.replicas_freed, total.annual_savings_usd) == (
        2 * first.savings.replicas_freed,
        None,
    )
    priced = conclude(twins, Options(hardware=Hardware(gpu="H100"))).savings
    assert priced.annual_savings_usd == 2 * first.savings.annual_savings_usd + 876


@pytest.mark.parametrize("has_snapshots", [True, False])
def test_traffic_that_moves_from_one_model_to_another_removes_no_replica(tmp_path, has_snapshots):
    log = pooled(of_model(logged(pods=6), "large"), later(small(), 200))
    report = counts_of(log if has_snapshots else VirtualLog(log.decisions), tmp_path)
    assert [each.savings.replicas_removed for each in (report, *report.models)] == [0, 0, 0]


def test_pods_that_go_from_one_model_to_the_other_are_not_removed_from_the_pool(tmp_path):
    def resized(name, before, after):
        log = of_model(logged(pods=6), name)
        log = changed(log, lambda d: {"pool_size": before if d.time < half_time else after})
        log.snapshots[:] = [
            replace(s, pods=s.pods[: before if s.time < half_time else after])
            for s in log.snapshots
        ]
        return log

    half_time = logged(pods=6).decisions[200].time
    report = counts_of(pooled(resized("a", 6, 2), resized("b", 2, 6)), tmp_path)
    assert [each.savings.replicas_removed for each in (report, *report.models)] == [0, 4, 0]


def test_adapter_belongs_to_the_fleet_that_serves_it(tmp_path):
    log = small()
    log.decisions[::4] = [replace(each, model="tuned") for each in log.decisions[::4]]
    whole = counts_of(log, tmp_path)
    assert (whole.model, whole.models, whole.requests) == ("small", [], 200)
    tuned = counts_of(log, tmp_path, models=("tuned",))
    assert (tuned.model, tuned.shares_pods_with, tuned.requests) == ("tuned", ["small"], 50)
    assert "these pods also serve `small`" in tuned.summary.next_step


def test_names_that_no_pod_served_and_pods_with_no_traffic_make_no_fleet(tmp_path):
    log, idle = small(), of_model(logged(), "idle", gpu="H100", gpus=8)
    refused = {"status": 404, "reason": "rejected", "endpoint": None}
    log.decisions += [replace(log.decisions[0], id=n, model=n, **refused) for n in "xyz"]
    report = counts_of(pooled(log, VirtualLog([], idle.snapshots)), tmp_path)
    assert (report.models, report.outcomes.rejected) == ([], 3)
    assert (report.fleet.cache_tokens, report.pricing.gpu) == (64_000, None)


@pytest.mark.parametrize(
    "command",
    ["concurrency --gpu 80 --weights 16", "pipeline --slm-calls 1 --graph-ops 0"],
    ids=["concurrency", "pipeline"],
)
def test_a_budget_is_for_the_model_that_was_named(tmp_path, command):
    def budget(log, name, *flags):
        arguments = [*command.split(), "--json", "--log", str(log.write(tmp_path / name)), *flags]
        return json.loads(CliRunner().invoke(budget_command, arguments).stdout)

    picked = budget(pooled(large(), small()), "both", "--model", "small")

    assert picked == budget(small(), "small")
    assert picked != budget(large(), "large")
