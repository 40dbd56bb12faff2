"""A host name as the pool, through the system's resolver and a hosts file of the test's own."""

import shlex
import subprocess
import sys

import pytest

from loadgen.stack import free_ports
from tests.support.background import in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed
from tests.support.picker_process import PickerProcess
from tests.support.programs import tool
from tests.support.waiting import wait_until


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    """The /etc/hosts of each Python that the test starts. Those have no DNS."""
    hosts, switch, python = (tmp_path / name for name in ("hosts", "nsswitch.conf", "python"))
    hosts.touch()
    switch.write_text("hosts: files\n")
    mounts = [f"mount --bind {shlex.quote(str(f))} /etc/{f.name}" for f in (hosts, switch)]
    script = " && ".join([*mounts, 'exec "$0" "$@"'])
    command = shlex.join([tool("unshare"), "-rm", "sh", "-c", script, sys.executable])
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)
    subprocess.run([python, "-c", ""], check=True)  # Fails if this user may not make the mounts.
    monkeypatch.setattr(sys, "executable", str(python))
    return hosts


def test_requests_follow_a_names_addresses(tmp_path, hosts):
    [port] = free_ports(1)
    first, second = pod(host="127.0.0.2", port=port), pod(host="127.0.0.3", port=port)
    hosts.write_text("127.0.0.2 vllm\n::1 vllm\n")
    with (
        in_background(first, second),
        PickerProcess(tmp_path, "--endpoints", f"vllm:{port},absent:{port}") as picker,
    ):
        assert picker.metric("picker_pods") == 1
        assert routed(picker, CHAT, chat(words("one")))[1]["endpoint"] == first.endpoint

        hosts.write_text("127.0.0.3 vllm\n")
        wait_until(lambda: first.endpoint not in picker.admin("/metrics")[1])

        assert routed(picker, CHAT, chat(words("one")))[1]["endpoint"] == second.endpoint
        wait_until(lambda: picker.metric("picker_findings", check="unresolved_name"))
        assert "absent" in picker.admin("/status")[1]
