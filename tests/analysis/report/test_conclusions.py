"""No figure without its inputs, and no verdict without enough log, wherever a report is shown."""

import csv
import html
import re
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from loadgen.bench.report import VirtualLog
from picker.analysis.calculators.assumptions import DEFAULTS, edited
from picker.analysis.calculators.saved import parse_assumptions
from picker.analysis.calculators.worth import Hardware
from picker.analysis.pages.report_page import render_report
from picker.analysis.report.conclusions import conclude
from picker.analysis.report.csv_export import render_csv
from picker.analysis.report.options import Options
from picker.cli.analysis.report_text import show_report
from picker.cli.analysis.ui import ui
from tests.analysis.report.logs import changed, counts_of, later, logged, over_a_day, report_on

ROOT = Path(__file__).parents[3]
BUSY = {"pods": 6, "rps": 9, "requests": 600}
H100 = Options(hardware=Hardware(gpu="H100", gpus_per_replica=4))


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    return report_on(over_a_day(logged(**BUSY)), tmp_path_factory.mktemp("log"))


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    log = logged(**BUSY)
    start = min(each.time for each in log.decisions)
    first = [each for each in log.decisions if each.time < start + 52]
    return report_on(VirtualLog(first, log.snapshots), tmp_path_factory.mktemp("log"))


@pytest.fixture
def texts(capsys, monkeypatch):
    """A report's words in the terminal and on its page."""
    monkeypatch.setenv("COLUMNS", "400")

    def shown(report):
        show_report(report)
        page = re.sub("<[^>]+>", " ", render_report(report).partition("<body>")[2])
        return [" ".join(text.split()) for text in (capsys.readouterr().out, html.unescape(page))]

    return shown


def money(value, key=""):
    """The known values of all keys for dollars or CO₂, at any depth."""
    if isinstance(value, dict):
        return [found for name, each in value.items() for found in money(each, name)]
    if isinstance(value, list):
        return [found for each in value for found in money(each, key)]
    return [value] if re.search("usd|co2", key) and value not in (None, "") else []


def csv_row(report):
    return next(csv.DictReader(render_csv(report).splitlines()))


@pytest.mark.parametrize("hardware", [Hardware(), Hardware(model_size="70B"), Hardware(gpu="L4")])
def test_no_dollar_or_carbon_figure_appears_without_a_price(day, texts, hardware):
    report = conclude(day, Options(hardware=hardware))
    assert report.savings.annual_replica_hours == 8760 * report.savings.replicas_freed > 0
    assert money(msgspec.to_builtins(report)) == money(csv_row(report)) == []
    for text in texts(report):
        assert not re.search(r"\$|CO₂|H100", text)
        assert "-hours a year" in text
        assert "No dollars, as a replica’s price is not known" in text


def test_each_dollar_and_carbon_figure_shows_its_inputs_and_is_the_same_everywhere(day, texts):
    report = conclude(day, H100)
    freed = report.savings.replicas_freed
    dollars, tonnes = freed * 14 * 8760 - 876, round(freed * 4 * 2.8, 6)
    assert (report.savings.annual_savings_usd, report.savings.co2_tonnes) == (dollars, tonnes)
    for text in texts(report):
        assert f"${dollars:,} a year at $14.00 a replica-hour" in text
        assert f"{tonnes:g} t" in text
        assert (
            f"{freed} replicas × $14.00 a replica-hour: 4 × H100 (given) at $3.50 an hour (list "
            "price). Less 1 router at an assumed $0.10 an hour. For 8,760 hours."
        ) in text
        assert f"{4 * freed} GPUs × an assumed 2.8 t a year" in text
    row = csv_row(report)
    assert (float(row["annual_savings_usd"]), float(row["co2_tonnes"])) == (dollars, tonnes)
    assert (row["gpu"], row["hourly_usd"], row["price_source"]) == ("H100", "3.5", "list price")


def test_52_seconds_of_log_give_no_yearly_figure_and_say_how_much_is_missing(short, texts):
    report = conclude(short, H100)
    savings = report.savings
    assert savings.hourly_savings_usd == 14 * savings.replicas_freed - 0.1 > 0
    assert savings.annual_savings_usd is savings.co2_tonnes is savings.annual_gpu_hours is None
    assert report.summary.next_step.startswith("Log 24 hours more")
    for text in texts(report):
        assert re.search(r"covers 5\d(\.\d)? s of a daily cycle, and needs 24 hours more", text)
        assert not re.search("a year|CO₂", text)


def test_quiet_day_after_a_peak_leaves_the_fleet_size_to_the_peak(day, short):
    assert day.sizing.peak_rps == pytest.approx(BUSY["rps"], rel=0.2)
    assert day.sizing.routed.pods == short.sizing.routed.pods


def test_two_bursts_days_apart_cover_no_daily_cycle(tmp_path):
    second = changed(later(logged(), 2.5 * 86_400), lambda each: {"id": f"2{each.id}"})
    report = counts_of(VirtualLog(logged().decisions + second.decisions), tmp_path)
    assert report.covered_s == 2 * 3600


@pytest.mark.parametrize("requests", [1, 29])
def test_a_few_requests_get_no_verdict(tmp_path, texts, requests):
    log = VirtualLog(logged().decisions[:requests], logged().snapshots)
    report = report_on(log, tmp_path, hardware=H100.hardware, workload="chat", shared_share=0.9)
    assert report.savings.replicas_freed is report.sizing is None
    assert report.summary.worth == "That is too few requests to say what routing is worth."
    assert all(check.holds is None for check in report.checks)
    assert not any("$" in text for text in texts(report))


def test_seconds_saved_are_unknown_where_the_pods_speed_is(tmp_path):
    log = changed(logged(), lambda _: {"ttft_s": None, "duration_s": None})
    savings = report_on(log, tmp_path, hardware=H100.hardware).savings
    assert savings.prefill_tokens_avoided > 0
    assert savings.prefill_s_avoided is savings.gpu_hours_avoided is None


@pytest.mark.parametrize(
    ("gpus", "price"), [(["H200"] * 4, 9), (["H200"] * 3 + ["A100"], None), ([None] * 4, None)]
)
def test_pods_that_say_their_gpus_price_a_replica_if_they_agree(tmp_path, gpus, price):
    log = changed(logged(), pod=lambda pod, _: {"gpu": gpus[int(pod.endpoint[-1])], "gpus": 2})
    assert counts_of(log, tmp_path).pricing.replica_hourly_usd == price


def released_file():
    return parse_assumptions((ROOT / "tests/fixtures/release-1/assumptions.yaml").read_bytes())


@pytest.mark.parametrize(
    ("options", "judged"),
    [
        (H100, {}),
        (Options(hardware=Hardware(gpu="H100", model_size="8B")), {}),
        (Options(assumptions=released_file()), {}),
        (Options(shared_share=0.5), {"shared_share": True}),
        (
            Options(assumptions=edited(DEFAULTS, {"cache_tokens": "400000"})),
            {"cache_tokens": False},
        ),
        (
            Options(assumptions=edited(released_file(), {"workloads.rag.factor": "0.99"})),
            {"savings_factor": False},
        ),
    ],
)
def test_only_assumptions_that_the_user_made_are_checked(day, texts, options, judged):
    report = conclude(day, options)
    assert {c.name: c.holds for c in report.checks if c.assumed is not None} == judged
    assert sum(check.holds is not None for check in report.checks) == len(judged)
    assert all(("Your assumptions" in text) == bool(judged) for text in texts(report))


def test_advised_fleet_held_the_target_and_miss_cut_follows_from_the_hit_rates(day):
    sizing, rates = day.sizing, day.hit_rate
    tried = [t for t in sizing.trials if t.policy == "cost" and t.pods >= sizing.advised_pods]
    assert tried
    assert all(trial.holds for trial in tried)
    assert day.summary.next_step.startswith(f"Go from 6 replicas to {sizing.advised_pods} ")
    assert day.savings.miss_cut == pytest.approx(1 - (1 - rates.measured) / (1 - rates.baseline))


def test_summary_is_three_sentences_and_comes_first(day, short, texts):
    for report in (day, short, conclude(short, replace(H100, router_hourly_usd=0))):
        sentences = msgspec.structs.astuple(report.summary)
        assert [len(re.findall(r"\.(?: |$)", each)) for each in sentences] == [1, 1, 1]
        assert texts(report)[0].startswith(" ".join(sentences))


def test_every_flag_that_a_page_can_advise_is_one_that_picker_ui_takes():
    taken = {flag for parameter in ui.params for flag in parameter.opts}
    # These belong to vLLM or to `picker serve`, and their sentences say so.
    others = r"picker serve --[\w-]+|--enable-[\w-]+|--kv-events-config|--gpu-memory-utilization"
    others += "|<code>--shadow"
    sources = [*(ROOT / "picker/analysis/report").rglob("*.py")]
    sources += (ROOT / "picker/analysis/pages/templates").iterdir()
    text = re.sub(others, "", "".join(path.read_text() for path in sources))
    advised = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text)) - {"--json"}
    assert {"--profile", "--replay-requests", "--gpu-gb"} <= advised <= taken
