"""Run as a script with `PARENT_PID COMMAND…`, it becomes the command, and dies with the parent.

A killed picker would otherwise leave its Envoy holding the port, failing every request.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent_pid: int) -> bool:
    """Has Linux kill this process when its parent exits. False if the parent is gone already."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return os.getppid() == parent_pid


if __name__ == "__main__" and die_with_parent(int(sys.argv[1])):
    os.execv(sys.argv[2], sys.argv[2:])
