"""Simulated pods, and the picker with its Envoy, as child processes on free loopback ports.

with running_stack(pods=4, pod_flags=["--time-scale=10"]) as (pods, picker):
    ...  # picker.url, picker.metrics_url, picker.log_dir, picker.pid, pods.endpoints
"""

import http.client
import json
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from picker._errors import InputError

HOST = "127.0.0.1"
_START_TIMEOUT_S = 60
_STOP_TIMEOUT_S = 10
_POLL_S = 0.05
# Below the ports that the kernel hands out, one of which it could give away before ours is bound.
_QUIET_PORTS = range(10_000, 32_000)


@dataclass(frozen=True, slots=True)
class Pods:
    pid: int
    endpoints: list[str]
    tokenizer_dir: Path


@dataclass(frozen=True, slots=True)
class Picker:
    pid: int
    url: str  # Envoy's
    metrics_url: str
    log_dir: Path  # the decision log
    output: Path  # what the picker and Envoy print


@contextmanager
def running_stack(
    pods: int, pod_flags: Sequence[str] = (), picker_flags: Sequence[str] = ()
) -> Iterator[tuple[Pods, Picker]]:
    """Everything that it writes is deleted on the way out."""
    with TemporaryDirectory(prefix="picker-") as name:
        folder = Path(name)
        with running_pods(folder, pods, pod_flags) as fleet:
            pool = [
                f"--endpoints={','.join(fleet.endpoints)}",
                f"--tokenizer={fleet.tokenizer_dir}",
            ]
            with running_picker(folder, [*pool, *picker_flags]) as picker:
                yield fleet, picker


@contextmanager
def running_pods(folder: Path, count: int, flags: Sequence[str] = ()) -> Iterator[Pods]:
    """`flags` are those of `picker-loadgen pod`."""
    output, tokenizer_dir = folder / "pods.out", folder / "tokenizer"
    ours = [f"--pods={count}", "--port=0", f"--write-tokenizer={tokenizer_dir}", "--json"]

    def announcement() -> str | None:
        lines = output.read_text(errors="replace").splitlines(keepends=True)
        return next((line for line in lines if line.startswith("{") and line.endswith("\n")), None)

    with running_module(["loadgen", "pod", *ours, *flags], output) as process:
        wait_until(announcement, process, "the simulated pods", output)
        yield Pods(process.pid, json.loads(announcement() or "")["endpoints"], tokenizer_dir)


@contextmanager
def running_picker(folder: Path, flags: Sequence[str]) -> Iterator[Picker]:
    """`flags` are those of `picker serve`, and must name the pool."""
    output, log_dir, secret = folder / "picker.out", folder / "decisions", folder / "secret"
    secret.touch(mode=0o600)
    secret.write_text(secrets.token_hex(32))
    listen, grpc, health, metrics = free_ports(4)
    ours = [
        f"--listen={HOST}:{listen}",
        f"--grpc-port={grpc}",
        f"--grpc-health-port={health}",
        f"--metrics-port={metrics}",
        f"--secret-file={secret}",
        f"--decision-log={log_dir}",
    ]
    with running_module(["picker", "serve", *ours, *flags], output) as process:
        wait_until(lambda: http_status(metrics, "/readyz") == 200, process, "the picker", output)
        url, metrics_url = f"http://{HOST}:{listen}", f"http://{HOST}:{metrics}/metrics"
        yield Picker(process.pid, url, metrics_url, log_dir, output)


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    for port in random.SystemRandom().sample(_QUIET_PORTS, count + 100):
        with suppress(OSError), socket.create_server((HOST, port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise InputError(f"no free port on {HOST}")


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
