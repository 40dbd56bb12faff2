import json
import sys
from xml.etree import ElementTree

import msgspec
import pytest

from picker.analysis.sim.setup import Setup
from picker.analysis.traces.workloads import generate
from picker.cli.program import main
from tests.support.simulated_log import logged

SHORT = "--workload long-prefix --duration 40 --pods 2"


@pytest.fixture
def picker(monkeypatch, capsys):
    def run(arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["picker", *arguments.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return err if status else out

    return run


def test_json_holds_the_promised_keys_and_follows_the_seed(picker):
    command = f"simulate {SHORT} --policy cost,prefix-hash --goodput --fewest-pods --json"
    text = picker(command)
    result = json.loads(text)
    assert result["ceiling"]["pooled"] <= result["ceiling"]["infinite"]
    for figures in result["policies"].values():
        assert 0 < figures["hit_rate"] <= result["ceiling"]["infinite"]
        assert 0 < figures["ttft_p50_s"] <= figures["ttft_p90_s"] <= figures["ttft_p99_s"]
        assert figures["tpot_p90_s"] > 0
        assert figures["goodput_rps"] > 0
        assert figures["fewest_pods"] >= 1
    assert text == picker(command) != picker(f"{command} --seed 1")


def test_times_take_units_as_they_do_for_serve(picker):
    command = f"simulate {SHORT} --policy cost --json --admission-wait 5m"
    target = json.loads(picker(f"{command} --ttft-slo 1.5s --tpot-slo 50ms"))["target"]
    assert (target["ttft_s"], target["tpot_s"]) == (1.5, 0.05)


def test_table_says_that_it_is_simulated_and_lists_every_policy(picker):
    text = picker(f"simulate {SHORT} --policy all")
    assert text.startswith("Simulated: long-prefix")
    assert all(f"\n{name} " in text for name in ("cost", "llm-d-tokens", "lmetric-queued"))


def test_log_folder_gives_traffic_pods_and_their_constants(picker, tmp_path):
    workload = generate("agents", duration_s=100, pods=3)
    records, snapshots = logged(workload, Setup("round-robin"))
    (tmp_path / "a.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
    (tmp_path / "a.fleet").write_bytes(msgspec.json.Encoder().encode_lines(snapshots))
    result = json.loads(picker(f"simulate --trace {tmp_path} --json"))
    assert (result["requests"], result["pods"], result["block_size"]) == (len(records), 3, 250)
    assert result["profile"]["step_s"] == pytest.approx(0.016, rel=0.1)

    (tmp_path / "pods.json").write_text(json.dumps(result["profile"]))
    by_fit, by_file = (
        picker(f"simulate {SHORT} --profile {path} --json")
        for path in (tmp_path, tmp_path / "pods.json")
    )
    assert json.loads(by_fit)["policies"] == json.loads(by_file)["policies"]


def test_trace_of_one_request_has_figures_but_no_rate(picker, tmp_path):
    (tmp_path / "trace").write_text('{"prompt": "hello", "max_tokens": 1}')
    result = json.loads(picker(f"simulate --trace {tmp_path}/trace --json"))
    assert (result["rate_rps"], result["policies"]["cost"]["tpot_p90_s"]) == (None, None)
    assert "no rate" in picker(f"simulate --trace {tmp_path}/trace --goodput", status=2)


@pytest.mark.parametrize("what", ["overload-threshold", "max-prefix-tokens", "pods", "trim"])
def test_sweep_prints_its_steps_and_draws_them(picker, tmp_path, what):
    steps = json.loads(picker(f"sweep {what} {SHORT} --chart {tmp_path}/c.svg --json"))["steps"]
    assert len({step["e2e_p50_s"] for step in steps}) > 1
    chart = ElementTree.parse(tmp_path / "c.svg")
    assert "Simulated" in chart.findtext("{*}title")
    assert len(chart.findall("{*}circle")) > 3 * len(steps)
    assert picker(f"sweep {what} {SHORT} --values 1").startswith("Simulated")


def test_sweep_of_workloads_compares_goodput(picker):
    command = "sweep workloads --values burst --pods 3 --duration 60 --policy cost,random"
    result = json.loads(picker(f"{command} --json"))
    row = result["goodput_rps"]["burst"]
    assert result["cost"]["mean_over_best"] == pytest.approx(row["cost"] / row["random"])
    assert row["cost"] > row["random"]
    assert "cost / best" in picker(command)


def notes_of(picker, command):
    return " ".join(json.loads(picker(f"{command} --json"))["notes"])


@pytest.mark.parametrize("command", ["simulate --goodput", "sweep workloads"])
def test_goodput_of_a_short_run_comes_with_a_warning(picker, command):
    text = picker(f"{command} --workload unshared --pods 2 --policy cost --duration 10")
    assert "too short" in text


def test_goodput_of_a_long_run_needs_no_warning(picker):
    assert notes_of(picker, "simulate --workload unshared --pods 1 --policy cost --goodput") == ""


def test_goodput_reached_by_filling_a_queue_says_so(picker):
    command = "simulate --workload unshared --pods 1 --policy cost --duration 40 --goodput"
    assert "still growing" in notes_of(picker, f"{command} --ttft-slo 20 --tpot-slo 10")


@pytest.mark.parametrize("command", ["simulate --goodput", "sweep workloads --values zipf"])
def test_search_that_hit_its_bound_is_marked(picker, tmp_path, command):
    (tmp_path / "trace").write_text('{"prompt": "hello"}\n' * 3)
    text = picker(f"{command} --trace {tmp_path}/trace --policy cost --pods 1 --duration 20")
    assert "hit its bound" in text
    assert " >" in text


@pytest.mark.parametrize("command", ["simulate", "sweep pods --values 8"])
def test_chats_that_are_still_starting_report_their_real_rate(picker, command):
    command += " --workload agents --rate 10 --duration 30 --policy cost --json"
    result = json.loads(picker(command))
    assert 0 < result["delivered_rps"] < 7
    assert f"delivered {result['delivered_rps']:.3g} requests a second" in result["notes"][0]


def test_refused_requests_miss_the_target_with_the_same_note_everywhere(picker):
    flags = "--workload zipf --duration 40 --rate 1 --pods 4 --cache-tokens 9000 --policy cost"
    flags += " --ttft-slo 60"
    simulated = json.loads(picker(f"simulate {flags} --fewest-pods --json"))
    figures = simulated["policies"]["cost"]
    assert figures["ttft_p99_s"] < simulated["target"]["ttft_s"]
    assert (figures["holds_target"], figures["fewest_pods"]) == (False, None)
    swept = json.loads(picker(f"sweep pods {flags} --values 2,4 --json"))
    assert not any(step["holds_target"] for step in swept["steps"])
    assert swept["notes"] == simulated["notes"]
    assert "refused" in simulated["notes"][-1]
    assert "refused" in notes_of(picker, f"sweep workloads {flags}")


def test_policy_that_ignores_a_setting_is_named_beside_one_that_reads_it(picker):
    command = f"sweep max-prefix-tokens {SHORT} --values 512 --policy cost,sglang"
    assert "no effect on sglang" in notes_of(picker, command)


def test_no_chart_is_written_when_no_rate_holds(picker, tmp_path):
    command = f"sweep workloads {SHORT} --policy cost,random --ttft-slo 0.001"
    assert "zero" in picker(f"{command} --chart {tmp_path}/c.svg", status=2)
    assert not (tmp_path / "c.svg").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("simulate", "--workload or --trace"),
        ("simulate --workload chat", "long-prefix"),
        ("simulate --trace /no/such/file", "does not exist"),
        (f"simulate {SHORT} --policy best", "llm-d"),
        (f"simulate {SHORT} --profile 7b", "70b-4xh100"),
        (f"simulate {SHORT} --pods 0", "--pods"),
        (f"simulate {SHORT} --rate nan", "--rate"),
        (f"simulate {SHORT} --rate 1e8", "limit"),
        (f"simulate {SHORT} --ttft-slo -1", "--ttft-slo"),
        (f"simulate {SHORT} --cache-tokens 10", "block"),
        (f"simulate {SHORT} --cache-tokens 1000", "--cache-tokens"),
        (f"sweep pods {SHORT} --cache-tokens 300", "--cache-tokens"),
        (f"sweep workloads {SHORT} --policy sglang --chart c.svg", "cost and another"),
        (f"sweep workloads {SHORT} --policy cost --chart c.svg", "cost and another"),
        (f"sweep max-prefix-tokens {SHORT} --policy sglang,random", "no effect on sglang, random"),
        (f"sweep overload-threshold {SHORT} --policy llm-d", "no effect"),
        (f"simulate {SHORT} --policy sglang --max-prefix-tokens 64", "no effect"),
        (f"sweep speed {SHORT}", "trim"),
        (f"sweep trim {SHORT} --values 2", "0 to 1"),
        (f"sweep pods {SHORT} --values 1.5", "whole numbers"),
        (f"sweep pods {SHORT} --chart /no/such/folder/c.svg", "--chart"),
    ],
)
def test_wrong_input_gets_one_line_that_names_the_cause(picker, arguments, cause):
    error = picker(arguments, status=2)
    assert cause in error
    assert error.count("\n") == 1
