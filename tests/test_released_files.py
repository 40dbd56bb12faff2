"""Files that the first release wrote or read still open whole."""

import json
from pathlib import Path

import msgspec
import yaml
from click.testing import CliRunner

from picker.cli.analysis.report import report
from picker.cli.analysis.savings import savings
from picker.cli.explain import explain
from picker.cli.serve import _reread
from picker.records.reader import LogReader

FOLDER = Path(__file__).parent / "fixtures" / "release-1"


def answer(command, *arguments):
    result = CliRunner().invoke(command, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def stored(name):
    return [json.loads(line) for line in (FOLDER / name).read_text().splitlines()]


def test_every_field_of_a_log_is_read():
    reader = LogReader(FOLDER)

    assert json.loads(msgspec.json.encode(list(reader.decisions()))) == stored("decisions.jsonl")
    assert json.loads(msgspec.json.encode(list(reader.snapshots()))) == stored("snapshots.fleet")


def test_every_decision_is_recomputed_and_reported():
    records = stored("decisions.jsonl")

    assert all(answer(explain, FOLDER, record["id"])["matches"] for record in records)
    assert answer(report, FOLDER)["skipped_lines"] == 0


def test_saved_assumptions_keep_their_values(tmp_path):
    old, new = FOLDER / "assumptions.yaml", tmp_path / "assumptions.yaml"
    answer(savings, "--rps", 1, "--assumptions", old, "--save-assumptions", new)

    assert yaml.safe_load(old.read_text()).items() <= yaml.safe_load(new.read_text()).items()


def test_a_config_file_keeps_its_meaning():
    settings = _reread(["--config", str(FOLDER / "picker.yaml")])

    assert settings.endpoints == "10.0.0.4:8000,[fd00::5]:8000"
    assert (settings.policy, settings.overload_threshold) == ("least-requests", 64)
    assert (settings.secure_serving, settings.drain_timeout) == (False, 120)
    assert (settings.listen_address, settings.index_memory_mb) == (("0.0.0.0", 8080), 512)
