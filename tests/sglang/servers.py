"""Starts and stops real SGLang servers on loopback, from what install.sh installs."""

import json
import os
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

from loadgen.stack import free_ports
from tests.support.real_vllm import MODEL, RealVllm
from tests.support.waiting import wait_until

_VENV = Path(__file__).resolve().parents[2] / ".venv-sglang"
_START_TIMEOUT_S = 1200
_ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",  # Otherwise it dials a public address to learn its own.
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def call(url, body=None, headers=None):
    """The status and the bytes of the answer to a GET, or to a POST of this JSON."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"content-type": "application/json", **(headers or {})}
    try:
        with _open(urllib.request.Request(url, data, headers), timeout=300) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


class RealSglang(RealVllm):
    def wait_until_ready(self):
        def is_over():
            self._log.seek(0)
            return self._process.poll() is not None or b"ready to roll" in self._log.read()

        wait_until(is_over, timeout_s=_START_TIMEOUT_S)
        self._log.seek(0)
        assert self._process.poll() is None, self._log.read().decode()[-6000:]


@contextmanager
def real_sglang(*page_sizes, cache_tokens=1024, flags=()):
    """Yields a ready server for each page size."""
    if not (_VENV / "installed").exists():
        raise RuntimeError("real SGLang is not installed: run tests/sglang/install.sh")
    flags = ("--max-total-tokens", cache_tokens, *flags)
    with ExitStack() as stack:
        servers = [_start(stack, page_size, flags) for page_size in page_sizes]
        for server in servers:
            server.wait_until_ready()
        yield servers


def _start(stack, page_size, flags):
    port, events_port, replay_port = free_ports(3)
    events = {
        "publisher": "zmq",
        "endpoint": f"tcp://127.0.0.1:{events_port}",
        "replay_endpoint": f"tcp://127.0.0.1:{replay_port}",
        "bind": True,
    }
    command = [
        *(_VENV / "bin/python", "-m", "sglang.launch_server", "--model-path", MODEL),
        *("--host", "127.0.0.1", "--port", port, "--page-size", page_size),
        *("--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"),
        *("--context-length", 1024),
        *("--max-running-requests", 4, "--chunked-prefill-size", 256),
        *("--disable-overlap-schedule", "--sleep-on-idle"),
        *("--enable-metrics", "--enable-cache-report", "--kv-events-config", json.dumps(events)),
        *flags,
    ]
    log = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
    process = subprocess.Popen(
        [str(part) for part in command],
        env=os.environ | _ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    server = RealSglang(process, port, log)
    stack.callback(server.stop)
    return server
