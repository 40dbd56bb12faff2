import json
import sys

import pytest

from picker.cli.program import main
from tests.support.model_configs import KINDS
from tests.support.sample_report import write_log

SAVINGS = "savings --gpu H100 --model-size 70B --rps 100 --tokens 1024 --workload agentic"
AFFINITY = "affinity --pods 7 --shared-tokens 3000 --unique-tokens 50"
MEMORY = "--gpu 80 --weights 16"
CONFIG = {"num_hidden_layers": 32, "num_attention_heads": 8, "head_dim": 128, "dtype": "float16"}


@pytest.fixture
def picker(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["picker", *line.split()])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run


def answer(picker, line):
    status, out, err = picker(f"{line} --json")
    assert status == 0, err
    return json.loads(out)


@pytest.mark.parametrize(
    ("line", "expected", "readable"),
    [
        (
            SAVINGS.lower(),
            {"replicas_before": 44, "replicas_after": 22, "gpus_freed": 88, "ttft_multiplier": 5},
            "88 GPUs",
        ),
        (SAVINGS, {"annual_savings_usd": 2_698_080, "co2_tonnes": 246.4}, "$2,698,080"),
        ("savings --replicas 2 --workload BATCH", {"gpus_freed": 0}, "whole or not at all"),
        (f"{SAVINGS} --hourly 7 --factor 0.25", {"annual_savings_usd": 2_698_080}, "yours"),
        ("savings --replicas 10 --gpu [b]GB300 --hourly 1", {"gpus_freed": 16}, "[b]GB300"),
        (AFFINITY, {"shared_share": 3000 / 3050, "random_return_chance": 1 / 7}, "98.4%"),
        (f"{AFFINITY} --hit-before 0.25 --hit-after 0.82", {"miss_cut": 0.76}, "76%"),
        (f"budget Concurrency {MEMORY} --peak-kv 8", {"users": 7}, "7 users"),
        (f"budget concurrency {MEMORY} --config config.json --tokens 8192", {"users": 57}, "1.07"),
        (
            f"budget kv-compress {MEMORY} --peak-kv 8 --kv-factor 2",
            {"baseline_users": 7, "weight_quant_users": 8, "kv_compression_users": 15}
            | {"verdict": "kv_compression"},
            "Compressing the KV",
        ),
        (
            "budget speedup --algorithm pagerank --cpu-seconds 4",
            {"speedup": 137, "gpu_seconds": 4 / 137},
            "29.2 ms",
        ),
        (
            "budget pipeline --slm-calls 5 --graph-ops 2 --parallel 1",
            {"low_ms": 260, "high_ms": 1100, "within_target": True},
            "260–1,100 ms",
        ),
        (
            "budget pipeline --slm-calls 5 --graph-ops 2 --target-ms 999",
            {"within_target": False},
            "over",
        ),
        ("budget memento", {"reduction_factor": None}, "228,000"),
        ("budget latency", {"graph_op_ms": {"low": 5, "high": 50}, "target_ms": 2000}, "2,000"),
        ("budget benchmark", {"ok": True}, "12 of 12"),
    ],
)
def test_commands_answer_in_json_and_in_words(picker, line, expected, readable):
    assert answer(picker, line).items() >= expected.items()
    assert readable in picker(line)[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *(
            (f"savings --rps {bad}", "above 0")
            for bad in ("0", "-1", "inf", "nan", "1e999", "many")
        ),
        ("savings --rps 1e300", "1e12"),
        ("savings --rps 1 --tokens 1,024", "no commas"),
        ("savings --replicas 2.5", "whole number"),
        ("savings --rps 1 --gpu V100", "B200, H200, H100, MI300X, A100, L40S, A10G"),
        ("savings --rps 1 --model-size 3B", "7B, 8B"),
        ("savings --rps 1 --workload voice", "chat, agentic"),
        ("savings --rps 1 --hourly 0", "above 0"),
        ("savings --rps 1 --set headroom", "KEY=VALUE"),
        ("savings --rps 1 --assumptions missing.yaml", "cannot read missing.yaml"),
        ("savings --save-assumptions missing/a.yaml", "cannot write"),
        ("savings", "--rps"),
        (f"{AFFINITY} --hit-before 25 --hit-after 82", "from 0 to 1"),
        (f"{AFFINITY} --hit-before 0.25", "both"),
        ("affinity --pods 7 --shared-tokens 0 --unique-tokens 0", "above 0"),
        ("affinity --pods 7", "--shared-tokens"),
        ("budget", "a command is needed"),
        (f"budget concurrency {MEMORY}", "never guessed"),
        (f"budget concurrency {MEMORY} --config config.json", "--tokens"),
        (f"budget concurrency {MEMORY} --peak-kv 8 --tokens 9", "one of"),
        (f"budget concurrency {MEMORY} --log missing", "missing"),
        ("budget concurrency --gpu 80 --weights 140 --peak-kv 8", "do not fit"),
        (f"budget kv-compress {MEMORY} --peak-kv 8", "--kv-factor"),
        ("budget speedup --algorithm cypher --cpu-seconds 4", "pagerank, louvain"),
        ("budget pipeline --slm-calls 5 --graph-ops 2 --parallel 0", "1 or more"),
    ],
)
def test_bad_input_gets_one_line_that_says_what_is_allowed(picker, line, cause):
    status, out, err = picker(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("flags", "dollars", "inputs"),
    [
        ("", None, "For dollars, give --gpu"),
        ("--gpu L4", None, "For dollars, give --hourly"),
        ("--hourly 2", 16 * 2 * 8760, "4 × GPU (from the model size) at $2.00 an hour (given)"),
        ("--replica-hourly 0.125", 4 * 0.125 * 8760, "$0.125 a replica-hour (given)"),
    ],
)
def test_plan_has_no_dollars_or_carbon_without_their_inputs(picker, flags, dollars, inputs):
    line = f"savings --replicas 10 {flags}"
    result, text = answer(picker, line), " ".join(picker(line)[1].split())
    assert (result["annual_savings_usd"], result["co2_tonnes"]) == (dollars, None)
    assert result["annual_gpu_hours"] == 16 * 8760
    assert inputs in text
    assert ("$" in text, "CO₂" in text) == (dollars is not None, False)


def test_assumptions_are_written_out_edited_and_loaded_and_flags_win(picker, tmp_path):
    assert picker("savings --set co2_tonnes_per_gpu=1 --save-assumptions ours.yaml")[0] == 0
    saved = tmp_path / "ours.yaml"
    saved.write_text(saved.read_text().replace("H100: 3.5", "H100: 1"))
    loaded = answer(picker, f"{SAVINGS} --assumptions ours.yaml")
    assert (loaded["annual_savings_usd"], loaded["co2_tonnes"]) == (88 * 8760, 88)
    overridden = answer(picker, f"{SAVINGS} --assumptions ours.yaml --hourly 2")
    assert overridden["annual_savings_usd"] == 2 * 88 * 8760


def test_benchmark_exits_1_when_a_claim_fails(picker):
    status, out, _ = picker("budget benchmark --set graph_speedups.louvain=2")
    assert (status, out.count("FAIL")) == (1, 1)


def test_peak_kv_is_measured_from_a_log(picker, tmp_path):
    write_log(tmp_path / "log")
    by_cache = answer(picker, f"budget concurrency {MEMORY} --log log")
    assert by_cache["users"] == 100_000 // 2100
    assert by_cache["kv_bytes_per_token"] is by_cache["kv_fixed_bytes"] is None
    by_config = answer(picker, f"budget concurrency {MEMORY} --log log --config config.json")
    assert by_config["peak_kv_gb"] == 2100 * 128 * 1024 / 1e9


@pytest.mark.parametrize("kind", ["window-full", "nemotron-h"])
def test_peak_kv_covers_the_growing_and_the_fixed_part(picker, tmp_path, kind):
    config, per_token, fixed = KINDS[kind]
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = answer(picker, f"budget concurrency {MEMORY} --config config.json --tokens 8000")
    assert (result["kv_bytes_per_token"], result["kv_fixed_bytes"]) == (per_token, fixed)
    assert result["peak_kv_gb"] == (8000 * per_token + fixed) / 1e9
    assert result["users"] == 62 * 10**9 // (8000 * per_token + fixed)


def test_kv_compression_does_not_shrink_a_recurrent_state(picker, tmp_path):
    config, per_token, state = KINDS["nemotron-h"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    line = f"budget kv-compress {MEMORY} --config config.json --tokens 10 --kv-factor 2"
    result = answer(picker, line)
    assert result["kv_compression_users"] == 62 * 10**9 // (5 * per_token + state)
    assert result["verdict"] == "weight_quantization"


def test_pipeline_takes_its_call_time_from_a_log(picker, tmp_path):
    write_log(tmp_path / "log")
    result = answer(picker, "budget pipeline --slm-calls 5 --graph-ops 2 --log log")
    assert (result["low_ms"], result["high_ms"], result["within_target"]) == (4010, 4100, False)


def test_affinity_takes_what_is_not_given_from_a_log(picker, tmp_path):
    write_log(tmp_path / "log")
    result = answer(picker, "affinity --log log --pods 4")
    assert result["random_return_chance"] == 0.25
    assert result["shared_share"] == pytest.approx(0.5, abs=0.02)
    assert result["assumptions"]["cache_tokens"] == 100_000
