import re
from typing import get_args

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from picker.analysis.pages.drawing import Series, fleet_tiles, line_chart
from picker.analysis.pages.report_page import render_report
from picker.analysis.report.schema import Forecast, Savings
from tests.support.sample_report import full_report


def words(report, **settings):
    body = render_report(report, **settings).partition("<body>")[2]
    return " ".join(re.sub("<[^>]+>", " ", body).split())


def test_work_avoided_replicas_that_could_go_and_replicas_removed_stay_apart():
    text = words(full_report())
    assert "GPU work avoided simulated 45%" in text
    assert "Replicas that could go simulated 3 Between 2 and 4." in text
    assert "Replicas actually removed measured 0" in text
    assert "4 to keep 3 freed by routing 1 spare" in text


def test_replicas_that_need_not_be_added_are_told_from_those_that_can_go():
    report = full_report()
    sizing, savings = replace(report.sizing, pods=6), replace(report.savings, replicas_not_bought=1)
    text = words(replace(report, sizing=sizing, savings=savings))
    assert "2 replicas could go from today’s fleet, and you did not have to buy 1 more" in text
    assert "Replicas that could go simulated 2 From today’s fleet." in text
    assert "4 to keep 2 freed by routing" in text
    text = words(replace(report, savings=replace(savings, replicas_not_bought=3)))
    assert "no replica could go from today’s fleet, but you did not have to buy 3 more" in text


def test_backticks_become_code_and_markup_inside_them_stays_text():
    page = render_report(replace(full_report(), notes=["Use `<b>`."]))
    assert "Use <code>&lt;b&gt;</code>." in page


def test_forecast_is_not_shown_as_money_saved():
    made = full_report()
    forecast = Forecast(hit_rate=0.9, pods=4, hit_rate_on_fewest=0.8, savings=made.savings)
    text = words(replace(made, policy="round-robin", savings=Savings(), forecast=forecast))
    assert "this traffic would need 3 fewer replicas" in text
    assert "Nothing here has been saved yet" in text


def test_router_that_frees_nothing_shows_as_a_cost():
    savings = Savings(replicas_freed=0, gpus_freed=0, router_cost_usd=876, annual_savings_usd=-876)
    text = words(replace(full_report(), savings=savings))
    assert "Routing frees no replica" in text
    assert "−$876" in text


def test_report_from_simulated_pods_says_so_first():
    assert words(full_report(), simulated_pods=True).startswith("Simulated pods.")


def blanked(record, blank):
    """The record with None in each optional field for which `blank()` is true."""
    if isinstance(record, list):
        return [blanked(each, blank) for each in record]
    if not isinstance(record, msgspec.Struct):
        return record
    changes = {}
    for field in msgspec.structs.fields(record):
        unknown = type(None) in get_args(field.type) and blank()
        changes[field.name] = None if unknown else blanked(getattr(record, field.name), blank)
    return replace(record, **changes)


@given(st.randoms(use_true_random=False), st.floats(0, 1))
def test_whatever_the_log_cannot_tell_the_page_still_renders(draw, share):
    text = words(blanked(full_report(), lambda: draw.random() < share))
    assert "Routing report" in text
    assert "None" not in text


@given(st.lists(st.none() | st.floats(1e-6, 1e9), min_size=1))
def test_lines_stay_inside_their_plot(values):
    points = [(0, 0), *enumerate(values, 1)]
    chart = line_chart("", [Series("", "main", points)], [(0, ""), (len(values), "")], str)
    assert all(0 <= float(each) <= 100 for each in re.findall(r"[-\d.]+", chart.lines[0].path))


@given(st.lists(st.integers(0, 10**9), min_size=2, max_size=3))
def test_fleet_picture_is_bounded_and_hides_no_group(counts):
    _, tiles = fleet_tiles(counts)
    assert sum(tiles) <= 123
    assert [tile > 0 for tile in tiles] == [count > 0 for count in counts]
