import csv
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from picker.analysis.report.csv_export import as_text
from picker.cli.analysis.report_text import show_report
from picker.cli.program import main
from tests.analysis.report.logs import changed, logged
from tests.support.sample_report import full_report

HOSTILE = ("=HYPERLINK(A1)", "<script>alert(1)</script>", "[/bold]", "a;+1", " @x")


@pytest.fixture
def picker_report(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["picker", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def test_json_has_the_promised_keys(picker_report, tmp_path):
    status, output, _ = picker_report(
        logged().write(tmp_path), "--json", "--baseline", "Random", "--model-size", "8b"
    )
    answer = json.loads(output)
    assert (status, answer["requests"], answer["skipped_lines"]) == (0, 400, 0)
    assert all(answer["hit_rate"][k] > 0 for k in ("measured", "predicted", "baseline", "ceiling"))
    assert list(answer["misses"]) == ["new_content", "evicted", "load_tradeoff", "wrong_index"]
    assert all(answer["savings"][key] >= 0 for key in ("factor", "prefill_factor", "gpus_freed"))
    assert all({"name", "assumed", "measured", "holds"} <= row.keys() for row in answer["checks"])


def test_hostile_names_stay_text_in_the_terminal_the_page_and_the_csv(picker_report, tmp_path):
    log = logged("round-robin", tenants=HOSTILE).write(tmp_path / "log")
    page, sheet = tmp_path / "report.html", tmp_path / "report.csv"
    status, output, _ = picker_report(log, "--by", "tenant", "--html", page, "--csv", sheet)
    assert status == 0
    assert "[/bold]" in output
    assert "not yet saved" in output
    assert "<script>alert" not in page.read_text()
    assert "&lt;script&gt;alert" in page.read_text()
    with sheet.open(newline="") as file:
        whole, *rows = csv.DictReader(file)
    assert (whole["by"], whole["requests"]) == ("all", "400")
    expected = {"'=HYPERLINK(A1)", *HOSTILE[1:3], "a;'+1", "' @x"}
    assert {row["name"] for row in rows} == expected


def test_replicas_that_can_go_are_shown_apart_from_those_never_bought(capsys):
    show_report(full_report(savings=replace(full_report().savings, replicas_not_bought=2)))
    text = " ".join(capsys.readouterr().out.split())
    for line in ("Replicas that could go 1", "Did not have to buy 2", "Replicas saved in all 3"):
        assert line in text


@given(st.text("=+-@;\"' \t\r\na＝"))
def test_no_part_of_a_name_can_start_a_formula(name):
    for part in as_text(name).split(";"):
        assert part.isprintable()
        assert not part.lstrip(' "').startswith(tuple("=+-@＝"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["missing"], "does not exist"),
        (["--baseline", "cost"], "round-robin"),
        (["--gpu", "TPU"], "H100"),
        (["--since", "last week"], "24h"),
        (["--since", "1h", "--until", "2h"], "earlier than --until"),
        (["--until", "2020-01-01"], "the log runs from 2026-05-28T20:26:40Z"),
        (["--model", "llama"], "the log has 'simulated'"),
        (["--ttft-slo", "nan"], "above 0"),
        (["--weights", "16"], "--gpu-gb"),
        (["--profile", "fast"], "70b-4xh100"),
        (["--csv", "missing/report.csv"], "no folder"),
    ],
)
def test_bad_usage_gets_one_line(picker_report, tmp_path, flags, cause):
    status, output, errors = picker_report(logged().write(tmp_path), *flags)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors


def test_folders_that_hold_no_usable_log_get_one_line(picker_report, tmp_path):
    assert "no decision log" in picker_report(tmp_path)[2]
    (tmp_path / "log.jsonl").write_text('{"timestamp": 1}\n')
    assert "no decision" in picker_report(tmp_path)[2]
    assert (
        "upgrade" in picker_report(changed(logged(), lambda _: {"version": 99}).write(tmp_path))[2]
    )


def test_without_duckdb_it_names_the_extra(picker_report, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    status, _, errors = picker_report(logged().write(tmp_path))
    assert (status, errors.count("\n")) == (2, 1)
    assert 'pip install ".[report]"' in errors
