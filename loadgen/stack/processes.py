"""Child processes: free ports for them, starting them, and stopping them without fail."""

import http.client
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from picker.errors import InputError

HOST = "127.0.0.1"
_START_TIMEOUT_S = 60
_STOP_TIMEOUT_S = 10
_POLL_S = 0.05
# Below the ports that the kernel hands out, one of which it could give away before ours is bound.
_QUIET_PORTS = range(10_000, 32_000)
# Nothing that a peer asks of a simulated pod should go to a proxy or a model hub.
_ENVIRONMENT = ("NO_PROXY=*", "no_proxy=*", "HF_HUB_OFFLINE=1")
# A peer is ready with its first pod. The others are registered and scraped just after.
_SETTLE_S = 1.0

_T = TypeVar("_T")

# The ports given out last. They look free until the child that was given them has started.
_given_ports: deque[int] = deque(maxlen=1000)
_giving_ports = threading.Lock()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For the children's files. It is deleted on the way out."""
    with TemporaryDirectory(prefix="picker-") as name:
        yield Path(name)


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    with _giving_ports:
        for port in random.SystemRandom().sample(_QUIET_PORTS, count + 100):
            if port not in _given_ports:
                with suppress(OSError), socket.create_server((HOST, port)):
                    ports.append(port)
            if len(ports) == count:
                _given_ports.extend(ports)
                return ports
    raise InputError(f"no free port on {HOST}")


@contextmanager
def running_together(programs: Sequence[AbstractContextManager[_T]]) -> Iterator[list[_T]]:
    """Starts them all at once, and yields what each yields. If one fails, all are stopped."""
    # The threads outlast the programs: Linux kills a child when the thread that started it ends.
    with ThreadPoolExecutor(len(programs) or 1) as threads, ExitStack() as running:
        starts = [threads.submit(running.enter_context, program) for program in programs]
        try:
            started = [start.result() for start in starts]
        finally:
            wait(starts)
        yield started


@contextmanager
def running_module(module_and_flags: list[str], output: Path) -> Iterator[subprocess.Popen[bytes]]:
    # The user's own PICKER_* settings are for their own picker, but for the transport.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PICKER_")}
    if transport := os.environ.get("PICKER_TRANSPORT"):
        environment["PICKER_TRANSPORT"] = transport
    with output.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *module_and_flags],  # -P: import nothing from this folder
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches only us, and we stop them in order
        )
    try:
        yield process
    finally:
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # whatever is left of the child's own group
            process.wait()


@contextmanager
def running_program(
    name: str,
    command: Sequence[str],
    folder: Path,
    *,
    ready: tuple[int, str],
    settle_s: float = _SETTLE_S,
) -> Iterator[int]:
    """Runs any program as a child that cannot outlive us, and yields its process id.

    `ready` is the port and path that answer 200 once it serves.
    """
    output = folder / f"{name}.out"
    as_child = [
        "picker.die_with_parent",
        str(os.getpid()),
        "/usr/bin/env",
        *_ENVIRONMENT,
        *command,
    ]
    with running_module(as_child, output) as process:
        wait_until(lambda: http_status(*ready) == 200, process, name, output)
        time.sleep(settle_s)
        yield process.pid
        process.kill()  # left to itself, it would wait for its connections to drain


def wait_until(
    ready: Callable[[], object], process: subprocess.Popen[bytes], name: str, output: Path
) -> None:
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while not ready():
        if process.poll() is not None or time.monotonic() > deadline_s:
            said = output.read_text(errors="replace").strip().rpartition("\n")[2]
            raise InputError(f"{name} did not start: {said or 'no output'}")
        time.sleep(_POLL_S)


def http_status(port: int, path: str) -> int | None:
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
