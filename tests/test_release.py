"""The licence and the GitHub workflows, as far as they can be checked away from GitHub."""

import email
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder

from picker import __version__
from tests.support.programs import tool

ROOT = Path(__file__).resolve().parents[1]
WORKFLOWS = sorted((ROOT / ".github/workflows").iterdir())
REGISTRY = "registry.example/team"


def run_release_step(step_id, folder, *programs, **env):
    release = yaml.safe_load((ROOT / ".github/workflows/release.yaml").read_text())
    [script] = [s["run"] for s in release["jobs"]["build"]["steps"] if s.get("id") == step_id]
    path = os.pathsep.join([*map(os.path.dirname, [sys.executable, *programs]), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "REGISTRY": REGISTRY} | env
    return subprocess.run(["bash", "-ec", script], cwd=folder, env=env, check=False).returncode


def test_actionlint_accepts_the_workflows():
    command = [tool("actionlint"), *WORKFLOWS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_kind_node_on_the_runner_has_room_to_roll_vllm():
    deployment = yaml.safe_load((ROOT / "deploy/vllm/cpu.yaml").read_text())
    (vllm,) = deployment["spec"]["template"]["spec"]["containers"]
    runner_cores, network_plugin = 4, 0.1
    assert 2 * float(vllm["resources"]["requests"]["cpu"]) + network_plugin <= runner_cores


def test_only_the_jobs_that_publish_may_write():
    writes = set()
    for path in WORKFLOWS:
        workflow = yaml.safe_load(path.read_text())
        for name, job in workflow["jobs"].items():
            rights = job.get("permissions", workflow["permissions"])
            writes |= {(name, scope) for scope, right in rights.items() if right == "write"}
    assert writes == {("image", "packages"), ("chart", "packages"), ("wheel", "id-token")}


@pytest.mark.parametrize(
    ("tag", "registry", "passes"),
    [(__version__, REGISTRY, True), ("99.0.0", REGISTRY, False), (__version__, "", False)],
)
def test_a_release_needs_the_packages_version_and_a_registry(tag, registry, passes):
    status = run_release_step("check", ROOT, GITHUB_REF_NAME=f"v{tag}", REGISTRY=registry)
    assert (status == 0) == passes


def test_the_released_chart_states_its_licence_and_names_the_released_image(tmp_path):
    shutil.copytree(ROOT / "charts", tmp_path / "charts")

    assert run_release_step("chart", tmp_path, tool("helm")) == 0

    with tarfile.open(tmp_path / f"dist/chart/picker-{__version__}.tgz") as package:
        chart = yaml.safe_load(package.extractfile("picker/Chart.yaml"))
        values = yaml.safe_load(package.extractfile("picker/values.yaml"))
    assert chart["annotations"]["artifacthub.io/license"] == "Apache-2.0"
    assert chart["appVersion"] == __version__
    assert values["image"]["repository"] == f"{REGISTRY}/kv-picker"


def test_the_wheel_carries_the_licence(tmp_path):
    [built] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])

    with zipfile.ZipFile(built) as wheel:
        about = f"kv_picker-{__version__}.dist-info"
        metadata = email.message_from_bytes(wheel.read(f"{about}/METADATA"))
        assert metadata["License-Expression"] == "Apache-2.0"
        assert wheel.read(f"{about}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
