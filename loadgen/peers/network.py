"""A network of our own with nothing but loopback, for a peer that listens on every interface."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

from picker.errors import InputError

# Holds the namespace that we left, so that setting it by accident proves nothing.
_LEFT_VARIABLE = "LOADGEN_LEFT_NETWORK"
_NAMESPACE = "/proc/self/ns/net"
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1


def is_isolated() -> bool:
    left = os.environ.get(_LEFT_VARIABLE, "")
    return left.startswith("net:[") and left != os.readlink(_NAMESPACE)


def isolate() -> None:
    """Start this command again in a new network namespace. Returns only when it is in one.

    A process with threads, which numpy starts, cannot enter a user namespace by itself.
    """
    if is_isolated():
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return
    refusal = "llm-d's picker listens on every interface, so it runs only in a network namespace"
    unshare = shutil.which("unshare") if sys.platform == "linux" else None
    if unshare is None:
        raise InputError(f"{refusal}, which needs Linux and `unshare` on PATH")
    command = [unshare, "--net", *(["--map-root-user"] if os.geteuid() else []), sys.executable]
    attempt = subprocess.run([*command, "-c", ""], capture_output=True, text=True, check=False)
    if attempt.returncode:
        said = attempt.stderr.strip().rpartition("\n")[2]
        raise InputError(f"{refusal}, and none can be made here: {said}")
    environment = os.environ | {_LEFT_VARIABLE: os.readlink(_NAMESPACE)}
    os.execve(unshare, [*command, *sys.orig_argv[1:]], environment)
