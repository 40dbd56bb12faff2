import re
from typing import get_args

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from picker.analysis.pages.drawing import Series, fleet_tiles, line_chart
from picker.analysis.pages.report_page import render_report
from picker.analysis.report.conclusions import conclude
from picker.analysis.report.schema import Forecast, Savings
from tests.support.sample_report import PRICED, full_report


def words(report, **settings):
    body = render_report(report, **settings).partition("<body>")[2]
    return " ".join(re.sub("<[^>]+>", " ", body).split())


def test_page_opens_with_three_sentences_and_ends_with_the_method():
    text = words(full_report())
    assert text.partition("1,000 requests ")[2].startswith(
        "In 24 hours, the fleet served 990 of 1,000 requests, and 84% of prompt tokens came from "
        "the cache, against a simulated 31% under round-robin. By simulation, routing avoided 45% "
        "of the work, which frees 3 replicas, worth $367,044 a year at $14.00 a replica-hour, "
        "after the router’s own cost. Go from 8 replicas to 4 (1 is spare even without routing): "
        "cordon acme, one at a time, and remove each if latency holds."
    )
    assert text.index("Method and notes") > text.index("Traffic over time")


def test_work_avoided_replicas_that_could_go_and_replicas_removed_stay_apart():
    text = words(full_report())
    assert re.search("Work avoided simulated [^:]+ 45% Replicas that could go simulated", text)
    assert re.search(r"Between 2 and 4\. [^.]+\. 3 ", text)
    assert re.search(r"Replicas removed measured \D+ 0 ", text)
    assert "4 to keep 3 freed by routing 1 spare" in text


def test_replicas_that_need_not_be_added_are_told_from_those_that_can_go():
    report = full_report()
    fleet, savings = (
        replace(report.fleet, pods_at_end=6),
        replace(report.savings, replicas_not_bought=1),
    )
    text = words(full_report(fleet=fleet, savings=savings))
    assert "frees 3 replicas (1 of them never bought)" in text
    assert "Replicas that could go simulated From today’s fleet. 2" in text
    assert "4 to keep 2 freed by routing" in text


def test_backticks_become_code_and_markup_inside_them_stays_text():
    page = render_report(replace(full_report(), notes=["Use `<b>`."]))
    assert "Use <code>&lt;b&gt;</code>." in page


def test_forecast_is_not_shown_as_money_saved():
    made = full_report()
    forecast = Forecast(hit_rate=0.9, pods=4, hit_rate_on_fewest=0.8, savings=made.savings)
    text = words(full_report(policy="round-robin", savings=Savings(), forecast=forecast))
    assert "routing would avoid 45% of the work" in text
    assert "Nothing here has been saved yet" in text


def test_router_that_frees_nothing_shows_as_a_cost():
    text = words(full_report(savings=Savings(factor=0.01, replicas_freed=0)))
    assert "frees no whole replica" in text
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
    text = words(conclude(blanked(full_report(), lambda: draw.random() < share), PRICED))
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
