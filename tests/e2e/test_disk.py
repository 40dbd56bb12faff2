"""A disk that takes no more costs log lines, and nothing else."""

import asyncio
import errno
import os
import resource
from pathlib import Path

import pytest

from picker.discovery.pool import PoolMember
from picker.envoy import folder as _envoy_folder
from picker.errors import InputError
from picker.records.schema import FleetSnapshot
from picker.records.writer import LogWriter
from picker.server.secrets import load_secret
from picker.server.settings import Settings
from tests.support.background import endpoints, in_background
from tests.support.chats import CHAT, chat, pod, words
from tests.support.http import routed, send
from tests.support.picker_process import PickerProcess
from tests.support.waiting import wait_until


def test_lines_are_dropped_and_counted_until_there_is_room(tmp_path, tokenizer):
    pods, body = [pod()], chat(words("disk"))
    with (
        in_background(*pods),
        PickerProcess(tmp_path, "--endpoints", endpoints(pods), "--tokenizer", tokenizer) as picker,
    ):
        routed(picker, CHAT, body)
        (log,) = picker.log_dir.glob("*.jsonl")
        pid, limit = picker.picking_pid, resource.RLIMIT_FSIZE
        # Room for part of a line in this file, and then for none in a new one.
        for size in (log.stat().st_size + 100, 100):
            dropped = picker.metric("picker_log_dropped_lines_total")
            resource.prlimit(pid, limit, (size, resource.RLIM_INFINITY))
            assert [send(picker.port, CHAT, body).status for _ in range(5)] == [200] * 5
            wait_until(lambda: picker.metric("picker_log_dropped_lines_total") > dropped)  # noqa: B023
        resource.prlimit(pid, limit, (resource.RLIM_INFINITY,) * 2)

        assert routed(picker, CHAT, body)[1]["reason"] == "cache"
        assert all(path.read_text().endswith("}\n") for path in picker.log_dir.glob("*.jsonl"))


def failing_with(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_it_starts_on_a_full_or_read_only_disk(tmp_path, monkeypatch, caplog, code):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(os, "mkdir", failing_with(code))
    writer = LogWriter(tmp_path / "log", 1 << 20)
    writer.write_snapshot(FleetSnapshot(version=1, time=0, replica="r", pods=[]))
    writer.close()

    assert (writer.dropped_lines, len(load_secret(None, tmp_path / "log"))) == (1, 32)
    assert caplog.text.count(os.strerror(code)) == 2


def test_a_folder_that_is_not_ours_stops_start_up(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "mkdir", failing_with(errno.EACCES))

    with pytest.raises(InputError, match="Permission denied"):
        LogWriter(tmp_path / "log", 1 << 20)


async def test_envoys_list_of_pods_catches_up_once_there_is_room(monkeypatch, caplog):
    monkeypatch.setattr(_envoy_folder, "_POLL_S", 0.001)
    with _envoy_folder.private_folder() as path:
        folder = _envoy_folder.EnvoyFolder(path, Settings().for_envoy())
        following = asyncio.create_task(folder.follow(Settings().for_envoy))
        with monkeypatch.context() as full:
            full.setattr(Path, "replace", failing_with(errno.ENOSPC))
            folder.supply({"10.0.0.1:8000": PoolMember()})
            folder.supply({"10.0.0.2:8000": PoolMember()})
        await asyncio.to_thread(wait_until, lambda: "10.0.0.2" in folder.pods_file.read_text(), 20)
        following.cancel()

    assert caplog.text.count("old pods") == 1


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="no folder in memory")
def test_envoys_files_go_to_memory_when_no_disk_takes_them(monkeypatch):
    mkdir, fail = os.mkdir, failing_with(errno.EROFS)
    monkeypatch.setattr(os, "mkdir", lambda p, m: mkdir(p, m) if "/dev/shm/" in p else fail())
    with _envoy_folder.private_folder() as path:
        assert path.parent == Path("/dev/shm")

    monkeypatch.setattr(os, "mkdir", fail)
    with pytest.raises(InputError, match="TMPDIR"), _envoy_folder.private_folder():
        pass
