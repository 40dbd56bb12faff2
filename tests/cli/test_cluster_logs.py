"""`picker report --namespace`, with a kubectl whose pods are folders."""

import gzip
import io
import json
import os
import sys
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from picker.cli import main
from picker.cli.analysis.cluster_logs import unpack
from picker.errors import InputError
from tests.support.sample_report import write_log

KUBECTL = """#!/bin/sh
cd "$(dirname "$0")"
echo "$@" | head -1 >> calls
while [ "${1#--}" != "$1" ]; do shift; done
[ ! -f "$1.error" ] || { cat "$1.error" >&2; exit 1; }
[ "$1" != get ] || exec cat "$2.json"
[ ! -f "$2.sent" ] || exec cat "$2.sent"
pod=$2 script=$7
shift 8
exec "$PYTHON" -Ic "$script" "$pod" "$@"
"""


def replica(name, claim=None, release="picker", state="running", phase="Running", has_log=True):
    volume = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    mounts = [{"name": "log", "mountPath": "/var/log/picker"}] if has_log else []
    return {
        "metadata": {"name": name, "labels": {"app.kubernetes.io/instance": release}},
        "spec": {
            "containers": [{"name": "picker", "volumeMounts": mounts}],
            "volumes": [{"name": "log", **volume}],
        },
        "status": {"phase": phase, "containerStatuses": [{"name": "picker", "state": {state: {}}}]},
    }


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    (tmp_path / "kubectl").write_text(KUBECTL)
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    monkeypatch.setenv("PYTHON", sys.executable)

    def run(pods, *flags, claims=()):
        for kind, items in (("pods", pods), ("persistentvolumeclaims", claims)):
            (tmp_path / f"{kind}.json").write_text(json.dumps({"items": items}))
        for pod in pods:
            (tmp_path / pod["metadata"]["name"]).mkdir(exist_ok=True)
        command = ["picker", "report", "--json", "--replay-requests=0", *map(str, flags)]
        monkeypatch.setattr(sys, "argv", command)
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run


def split_log(folder, *pods):
    """Deals one log's decisions out to these pods. Returns how many there are."""
    write_log(folder / "whole")
    (decisions,) = (folder / "whole").glob("*.jsonl")
    lines = decisions.read_text().splitlines(keepends=True)
    for number, pod in enumerate(pods):
        (folder / pod).mkdir()
        (folder / pod / "same-name.jsonl").write_text("".join(lines[number :: len(pods)]))
        (folder / pod / "secret").write_text("no part of the log")
    return len(lines)


def test_it_reads_every_replica_of_the_release_and_keeps_only_the_logs(report, tmp_path):
    requests = split_log(tmp_path, "a", "b")
    pods = [replica("a", "log-a"), replica("b"), replica("c", release="other")]
    pods.append(replica("evicted", state="terminated", phase="Failed"))
    flags = ("--release", "picker", "--context", "prod", "--save-logs", tmp_path / "kept")
    claims = [replica(name) for name in ("log-a", "log-scaled-down")]

    status, out, err = report(pods, "-n", "llm", *flags, claims=claims)

    assert (status, json.loads(out)["requests"]) == (0, requests)
    assert err == "Left out: the claim log-scaled-down, which no replica mounts now.\n"
    kept = {str(path.relative_to(tmp_path)) for path in (tmp_path / "kept").glob("*/*")}
    assert kept == {"kept/log-a/same-name.jsonl", "kept/b/same-name.jsonl"}
    calls = (tmp_path / "calls").read_text().splitlines()
    assert all(call.startswith("--namespace=llm --context=prod ") for call in calls)


def test_a_shared_claim_is_copied_once_from_a_replica_that_runs(report, tmp_path):
    requests = split_log(tmp_path, "a")
    pods = [replica("a", "shared"), replica("b", "shared", state="waiting")]

    status, out, _ = report(pods, "-n", "llm")

    assert (status, json.loads(out)["requests"]) == (0, requests)
    assert (tmp_path / "calls").read_text().count(" exec ") == 1


def packed(*members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, kind in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "../outside"
            member.size = 3 if kind == tarfile.REGTYPE else 0
            tar.addfile(member, io.BytesIO(b"{}\n"))
    return gzip.compress(archive.getvalue(), mtime=0)


WHOLE = packed(("a.jsonl", tarfile.REGTYPE))
ONE = [replica("a")]


@pytest.mark.parametrize(
    ("pods", "flags", "files", "cause"),
    [
        (ONE, "", {}, "give a LOG_DIR, or --namespace"),
        (ONE, "logs --release a", {}, "need --namespace"),
        ([], "-n llm", {}, "namespace llm has no pod"),
        ([*ONE, replica("b", release="x")], "-n llm", {}, "in namespace llm: picker, x"),
        (ONE, "-n llm --release typo", {}, "in namespace llm: picker"),
        ([replica("a", has_log=False)], "-n llm", {}, "log.storage"),
        ([*ONE, replica("b", state="waiting")], "-n llm", {}, "not running in b"),
        (ONE, "-n llm", {}, "no request yet"),
        (ONE, "-n llm", {"get.error": b"noise\nUnauthorized"}, "get pods failed: Unauthorized"),
        (ONE, "-n llm", {"exec.error": b"Forbidden"}, "kubectl exec a failed: Forbidden"),
        (ONE, "-n llm", {"a.sent": WHOLE[:-4]}, "cut short"),
        (ONE, "-n llm", {"a.sent": b"hello" * 100_000}, "something other than its log"),
        (ONE, "-n llm --save-logs /dev/null/a", {}, "cannot write in /dev/null/a"),
    ],
)
def test_a_failure_is_one_line_with_its_cause(report, tmp_path, pods, flags, files, cause):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    status, out, err = report(pods, *flags.split())

    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_missing_kubectl_is_named(report, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert "needs kubectl" in report(ONE, "-n", "llm")[2]


NAMES = st.lists(st.sampled_from(["..", "/", "\\", "a", ".jsonl", "\n"]), min_size=1, max_size=6)
KINDS = st.sampled_from([tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])


@settings(derandomize=True, deadline=None)
@given(NAMES.map("".join), KINDS)
def test_an_archive_makes_nothing_but_plain_files_in_its_folder(tmp_path_factory, name, kind):
    root = tmp_path_factory.mktemp("unpack")
    folder = root / "a" / "b" / "c" / "log"
    if name.startswith("/"):
        name = f"{folder.parent}{name}"  # Still absolute, and still inside this test's folder.
    try:
        unpack(io.BytesIO(packed((name, kind))), folder)
        expected = [folder / name]
    except InputError:
        expected = []

    assert [path for path in root.rglob("*") if not path.is_dir()] == expected
    assert all(path.parent == folder and path.read_text() == "{}\n" for path in expected)
