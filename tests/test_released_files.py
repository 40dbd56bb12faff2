"""Files that earlier releases wrote or read still open whole.

In `release-0.2.0`, that release ran on picker.yaml in front of two simulated pods, and wrote the
log and the assumptions. settings.json is how it read picker.yaml. Never regenerate these.
"""

import json
from pathlib import Path

import msgspec
import pytest
import yaml
from click.testing import CliRunner

from picker.cli.analysis.report import report
from picker.cli.analysis.savings import savings
from picker.cli.explain import explain
from picker.cli.serve import _reread
from picker.records.reader import LogReader

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=["release-1", "release-0.2.0"])
def folder(request):
    return FIXTURES / request.param


def answer(command, *arguments):
    result = CliRunner().invoke(command, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def stored(folder, suffix):
    [path] = folder.glob(f"*{suffix}")
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_json(value):
    return json.loads(msgspec.json.encode(value, enc_hook=str))


def test_every_field_of_a_log_is_read(folder):
    reader = LogReader(folder)

    assert as_json(list(reader.decisions())) == stored(folder, ".jsonl")
    assert as_json(list(reader.snapshots())) == stored(folder, ".fleet")


def test_every_decision_is_recomputed_and_reported(folder):
    records = stored(folder, ".jsonl")

    assert all(answer(explain, folder, record["id"])["matches"] for record in records)
    assert answer(report, folder)["skipped_lines"] == 0


def test_saved_assumptions_keep_their_values(folder, tmp_path):
    old, new = folder / "assumptions.yaml", tmp_path / "assumptions.yaml"
    answer(savings, "--rps", 1, "--assumptions", old, "--save-assumptions", new)

    assert yaml.safe_load(old.read_text()).items() <= yaml.safe_load(new.read_text()).items()


def test_a_config_file_is_read_as_release_0_2_0_read_it(monkeypatch):
    monkeypatch.delenv("PICKER_TRANSPORT", raising=False)
    folder = FIXTURES / "release-0.2.0"
    as_it_was_read = json.loads((folder / "settings.json").read_text())

    settings = as_json(_reread(["--config", str(folder / "picker.yaml")]))

    assert {name: settings[name] for name in as_it_was_read} == as_it_was_read


def test_a_config_file_keeps_its_meaning():
    settings = _reread(["--config", str(FIXTURES / "release-1" / "picker.yaml")])

    assert settings.endpoints == "10.0.0.4:8000,[fd00::5]:8000"
    assert (settings.policy, settings.overload_threshold) == ("least-requests", 64)
    assert (settings.secure_serving, settings.drain_timeout) == (False, 120)
    assert (settings.listen_address, settings.index_memory_mb) == (("0.0.0.0", 8080), 512)
