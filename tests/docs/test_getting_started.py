"""Types the commands of the getting-started pages and the security guide into a shell.

They run against simulated pods and real Envoy, with free loopback ports in place of the pages'
addresses. Each test lists how its page's blocks begin, so a new block fails until it is listed.
"""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from loadgen.stack import HOST, free_ports
from picker.records import LogReader
from tests.support.programs import tool
from tests.support.real_parts.control_plane import ROOT, helm_offline

NOT_RUN = {
    "git clone": "needs the network",
    "python3 -m venv": "the tests' own environment stands in",
    "pip install": "needs the network",
    "vllm serve": "needs a GPU",
    "sglang serve": "needs a GPU",
    "docker build": "needs Docker",
    "kubectl": "needs a cluster",
    "helm test": "needs a cluster",
    "picker report --namespace": "needs a cluster",
}
# What each command that keeps running prints once it serves.
SERVERS = {"picker serve": "INFO ready", "picker-loadgen pod": "Simulated pods serve"}
PRELUDE = """
set -eo pipefail
trap 'while kill $(jobs -pr) 2> /dev/null; do sleep 0.2; done' EXIT
wait_for() { until grep -qs "$1" "$2"; do kill -0 $!; sleep 0.05; done; }
"""


class Block(NamedTuple):
    commands: str
    sample: str  # The output that the page shows for it.


def blocks_of(page, *beginnings):
    """The page's shell blocks, without the commands in NOT_RUN."""
    blocks = []
    for kind, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text()):
        if kind == "text":
            blocks[-1] = blocks[-1]._replace(sample=blocks[-1].sample + text)
        else:
            assert kind == "sh", f"{page} has a block that is neither commands nor output: {text}"
            lines = text.replace("\\\n", "").splitlines()
            blocks.append(Block("\n".join(x for x in lines if not x.startswith((*NOT_RUN,))), ""))
    blocks = [block for block in blocks if block.commands]
    found = [block.commands for block in blocks]
    assert len(found) == len(beginnings), found
    assert all(map(str.startswith, found, beginnings)), found
    return blocks


@pytest.fixture
def shell(tmp_path):
    """Runs blocks one after another in one shell, as if in a checkout, and gives their outputs."""
    programs = Path(sys.executable).parent
    (tmp_path / ".venv").symlink_to(programs.parent)
    (tmp_path / "charts").symlink_to(ROOT / "charts")
    own_ports = ("PICKER_METRICS_PORT", "PICKER_GRPC_PORT", "PICKER_GRPC_HEALTH_PORT")
    environment = {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        **dict(zip(own_ports, map(str, free_ports(3)), strict=True)),
    }

    def run(blocks, swaps):
        outputs = [tmp_path / f"block-{number}.out" for number in range(len(blocks))]
        script = "\n".join(map(as_typed, blocks, outputs))
        script = re.sub("|".join(map(re.escape, swaps)), lambda old: swaps[old[0]], script)
        assert set(re.findall(r"\d+(?:\.\d+){3}", script)) <= {HOST}
        command = ["bash", "-c", PRELUDE + script]
        with subprocess.Popen(command, cwd=tmp_path, env=environment, process_group=0) as bash:
            try:
                bash.wait(120)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(bash.pid, signal.SIGKILL)
        said = [output.read_text() for output in outputs if output.exists()]
        assert bash.returncode == 0, "\n".join(said)
        return said

    return run


def as_typed(block, output):
    """A server goes to the background, as if to a terminal of its own, and is waited for."""
    commands, output = block.commands, shlex.quote(str(output))
    for server, ready in SERVERS.items():
        if server in commands:
            commands = f"{commands.removesuffix(' &')} &\nwait_for '{ready}' {output}"
    return f"{{\n{commands}\n}} > {output} 2>&1"


def pod_ports():
    """Two free ports in a row, which `picker-loadgen pod --pods 2` takes."""
    for first in free_ports(20):
        with suppress(OSError), socket.create_server((HOST, first + 1)):
            return first, first + 1
    pytest.fail("no two free ports in a row")


def assert_like_samples(blocks, outputs):
    """Each line that the page shows was printed, but for its numbers and spacing."""

    def shape(text):
        return re.sub(r"\d[\d.,]*", "0", " ".join(text.split()))

    for block, output in zip(blocks, outputs, strict=True):
        shown = [line for line in block.sample.splitlines() if line != "…"]
        assert [line for line in shown if shape(line) not in shape(output)] == [], output


def render(commands, folder):
    """The objects that these Helm commands leave in a cluster, by kind and name."""
    flags = []
    for command in commands:
        _, verb, release, chart, *rest = shlex.split(command)
        assert verb == "install" or "--reuse-values" in rest
        flags += [flag for flag in rest if flag not in ("--wait", "--reuse-values")]
    flags = [flag.replace("NAMESPACE", "llm").replace("REGISTRY", "example") for flag in flags]
    flags = [folder / flag if flag.endswith(".yaml") else flag for flag in flags]
    text = helm_offline("template", release, ROOT / chart, *flags).stdout
    return {(x["kind"], x["metadata"]["name"]): x for x in yaml.safe_load_all(text) if x}


def kubernetes_blocks():
    beginnings = ("helm install", "cat > clients.yaml", "helm install")
    return blocks_of("getting-started/kubernetes.md", *beginnings)


def test_the_demo_beats_round_robin_and_leaves_a_log_to_explain(shell, tmp_path):
    *blocks, without_make = blocks_of(
        "getting-started/demo.md",
        "make demo",
        ".venv/bin/picker explain",
        ".venv/bin/picker report",
        ".venv/bin/picker-loadgen demo",
    )
    # Its recipe, without the install before it, and with less traffic.
    recipe = re.search(r"(?m)^demo:.*\n\t@?(.*)", (ROOT / "Makefile").read_text())[1]
    assert without_make.commands == recipe.replace("$(BIN)", ".venv/bin")
    shorter = "--workload=burst --pods=4 --duration=30 --limit=40 --json > demo.json"
    swaps = {"make demo": f"{without_make.commands} {shorter}"}
    (tmp_path / "demo-log").mkdir()
    (tmp_path / "demo-log" / "demo.jsonl").write_text("the last demo's\n")

    progress, explanation, report = shell(blocks, swaps)

    result = json.loads((tmp_path / "demo.json").read_text())
    baseline, cost = result["policies"]["round-robin"], result["policies"]["cost"]
    assert result["simulated"]
    assert baseline["errors"] == cost["errors"] == 0
    assert baseline["hit_rate"] + 0.1 < cost["hit_rate"]
    assert "Simulated pods" in (tmp_path / "demo-report.html").read_text()
    kept = LogReader(tmp_path / "demo-log")
    sent = int(re.search(r"cost: (\d+) requests", progress)[1])
    assert [each.policy for each in kept.decisions()] == ["cost"] * sent
    assert (any(kept.snapshots()), kept.skipped_lines) == (True, 0)
    assert "the costs match the log" in explanation
    assert "$14.00" in report


def test_own_servers_reach_a_proven_hit(shell):
    for program in ("curl", "jq"):
        tool(program)
    blocks = blocks_of(
        "getting-started/own-servers.md",
        *(".venv/bin/picker-loadgen pod", "picker doctor", "picker serve", "MODEL="),
        ".venv/bin/picker explain",
    )
    # The Kubernetes page's proof needs only an address. `helm test` runs the same script.
    install, _, behind_gateway = kubernetes_blocks()
    blocks.append(Block(behind_gateway.commands.splitlines()[-1], install.sample))
    (first, second), (port,) = pod_ports(), free_ports(1)
    swaps = {
        "--pods 2": f"--pods 2 --port {first}",
        "10.0.0.4:8000": f"{HOST}:{first}",
        "10.0.0.5:8000": f"{HOST}:{second}",
        "127.0.0.1:8080": f"{HOST}:{port}",
        "GATEWAY_ADDRESS": f"{HOST}:{port}",
        # A reader takes a moment, in which the second request's record reaches the disk.
        ".venv/bin/picker explain": "until [ $(cat log/*.jsonl | grep -cw chat) = 2 ]; "
        "do sleep 0.05; done; .venv/bin/picker explain",
    }

    outputs = shell(blocks, swaps)

    assert_like_samples(blocks, outputs)
    _, doctor, _, requests, explanation, _ = outputs
    assert "Pods without a problem: 2 of 2." in doctor
    assert requests == blocks[3].sample
    assert explanation.startswith("a full hit: 1,120 of 1,124 tokens")


def test_the_security_guide_gives_keys_tls_and_separate_caches(shell, tmp_path):
    for program in ("curl", "jq", "openssl"):
        tool(program)
    *blocks, on_kubernetes = blocks_of(
        "guides/security.md",
        *("mkdir", "picker-loadgen pod", "SUPPORT_KEY=", "cat > picker.yaml", "call()", "cd -"),
    )
    (first, second), (port,) = pod_ports(), free_ports(1)
    swaps = {
        "--pods 2": f"--pods 2 --port {first}",
        "127.0.0.1:8000": f"{HOST}:{first}",
        "127.0.0.1:8001": f"{HOST}:{second}",
        "0.0.0.0:8443": f"{HOST}:{port}",
        "localhost:8443": f"localhost:{port}",
    }

    outputs = shell(blocks, swaps)

    assert_like_samples(blocks, outputs)
    assert outputs[-1] == blocks[-1].sample  # Refused, a miss, a hit, and another tenant's miss.
    upgrade = on_kubernetes.commands.splitlines()[-1]
    objects = render([kubernetes_blocks()[0].commands, upgrade], tmp_path)
    volumes = json.dumps(objects["StatefulSet", "picker"]["spec"]["template"]["spec"]["volumes"])
    guide = (ROOT / "docs" / "guides" / "security.md").read_text()
    secrets = re.findall(r"create secret \w+ (\S+)", guide)
    assert [f'"{name}"' in volumes for name in secrets] == [True] * 3


def test_the_kubernetes_page_installs_a_picker_and_admits_its_clients(shell, tmp_path):
    install, admit, behind_gateway = kubernetes_blocks()
    write_values, _, upgrade = admit.commands.rpartition("\n")
    shell([Block(write_values, "")], {"CLIENT_NAMESPACE": "apps"})

    standalone = render([install.commands, upgrade], tmp_path)
    gateway = render(behind_gateway.commands.splitlines()[:1], tmp_path)

    page = (ROOT / "docs" / "getting-started" / "kubernetes.md").read_text()
    pushed = re.search(r"-t REGISTRY(\S+)", page)[1]
    (container,) = standalone["StatefulSet", "picker"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"example{pushed}"
    assert 8080 in [each["port"] for each in standalone["Service", "picker"]["spec"]["ports"]]
    assert '"apps"' in json.dumps(standalone["NetworkPolicy", "picker"])
    gateway_file = ROOT / re.search(r"kubectl apply .* (\S+)", page)[1]
    applied = next(yaml.safe_load_all(gateway_file.read_text()))
    assert gateway["HTTPRoute", "picker"]["spec"]["parentRefs"] == [applied["metadata"]]
    assert [x for x in re.findall(r" (deploy/\S+)", page) if not (ROOT / x).is_file()] == []
