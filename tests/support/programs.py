"""Programs that the tests drive, and that Python's packages do not bring."""

import os
import shutil
from pathlib import Path

import pytest

_TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "bin"


def tool(name):
    """Its path. Without it a test fails in CI, and is skipped anywhere else."""
    found = shutil.which(name, path=os.pathsep.join([str(_TOOLS), os.environ.get("PATH", "")]))
    if found is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"needs {name}: see Tests in CONTRIBUTING.md")
    return found
