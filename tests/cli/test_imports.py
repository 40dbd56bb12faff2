import subprocess
import sys

import pytest

OFFLINE = {"duckdb", *(f"picker.analysis.{name}" for name in ("traces", "sim", "report", "pages"))}


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("picker.cli.serve, picker.server.service", {*OFFLINE, "rich", "grpc"}),
        ("picker.cli.analysis.savings, picker.cli.analysis.affinity", OFFLINE),
        ("picker.cli.analysis.budget", OFFLINE),
        ("picker.cli.analysis.simulator", {"duckdb", "tokenizers", "picker.analysis.report"}),
    ],
)
def test_command_loads_only_what_it_needs(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not unwanted.intersection(loaded)
