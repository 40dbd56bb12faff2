import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

DEMO = [sys.executable, "-m", "loadgen", "demo"]


def processes_given(folder):
    """Pods, the picker and Envoy all inherit the demo's temporary folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"TMPDIR={folder}\0".encode() in (process / "environ").read_bytes():
                found.append(process.name)
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_demo_leaves_no_process_and_no_file(tmp_path, number):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    # A background job would hand it down ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(DEMO, env=environment, stderr=subprocess.PIPE, text=True) as demo:
        assert demo.stderr.readline().startswith("round-robin")
        assert len(processes_given(tmp_path)) >= 4
        time.sleep(1)  # into the run
        demo.send_signal(number)
        assert "Traceback" not in demo.communicate(timeout=60)[1]
    assert demo.returncode == 128 + number
    assert processes_given(tmp_path) == list(tmp_path.iterdir()) == []


def test_missing_envoy_is_one_line():
    without_envoy = "import sys; sys.modules['envoy'] = None; import loadgen.__main__"
    command = [sys.executable, "-c", without_envoy, "demo"]
    done = subprocess.run(command, env={"PATH": ""}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Envoy was not found" in done.stderr


SIGNALLED_IN_A_TASK = """
import asyncio, signal, uvloop
from loadgen.cli import loadgen

async def work():
    signal.raise_signal(signal.SIGTERM)

async def main():
    asyncio.create_task(work())
    await asyncio.sleep(60)

loadgen.callback()
uvloop.run(main())
"""


def test_a_signal_that_lands_inside_a_task_ends_the_run_quietly():
    done = subprocess.run([sys.executable, "-c", SIGNALLED_IN_A_TASK], capture_output=True)

    assert (done.returncode, done.stderr) == (128 + signal.SIGTERM, b"")
