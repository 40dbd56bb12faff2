"""Starts and stops real vLLM servers on loopback, from what tests/vllm/install.sh installs."""

import json
import os
import signal
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from loadgen.stack import free_ports
from loadgen.stack.usage import cpu_s, family

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 32

_VENV = Path(__file__).resolve().parents[2] / ".venv-vllm"
_START_TIMEOUT_S = 900
# `*:0` binds VLLM_HOST_IP at a free port, which /kv_event_sources then reports.
_LISTEN_FOR_SUBSCRIBERS = {
    "enable_kv_cache_events": True,
    "publisher": "zmq",
    "endpoint": "tcp://*:0",
    "replay_endpoint": "tcp://*:0",
}


class RealVllm:
    def __init__(self, process, port, log):
        self.endpoint = f"127.0.0.1:{port}"
        self.url = f"http://{self.endpoint}"
        self._process = process
        self._log = log

    def get(self, path):
        with _open(self.url + path, timeout=10) as response:
            return response.read()

    def reset_cache(self):
        """The clear event only goes out with the server's next request."""
        _open(f"{self.url}/reset_prefix_cache", data=b"", timeout=60).close()

    def cpu_s(self):
        """The CPU time that the server and its engine have used."""
        return cpu_s(family(self._process.pid))

    def wait_until_ready(self):
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self.get("/health")
                return
            time.sleep(0.5)
        self._log.seek(0)
        raise RuntimeError(f"vLLM did not start:\n{self._log.read().decode()[-6000:]}")

    def stop(self):
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with suppress(ProcessLookupError):  # The engine is a child process, in the same group.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@contextmanager
def real_vllm(count=1, *, blocks=64, max_tokens=1024, events=True, flags=(), env=None, model=MODEL):
    """Yields `count` ready servers that each cache `blocks - 1` blocks of BLOCK_SIZE tokens."""
    if not (_VENV / "installed").exists():
        raise RuntimeError("real vLLM is not installed: run tests/vllm/install.sh")
    on_gpu = (_VENV / "installed").read_text().startswith("gpu")
    arguments = [
        model,
        *("--host", "127.0.0.1"),
        *("--dtype", "bfloat16" if on_gpu else "float32"),
        *("--block-size", str(BLOCK_SIZE)),
        *("--num-gpu-blocks-override", str(blocks)),
        *("--max-model-len", str(max_tokens)),
        *("--max-num-seqs", "4"),
        *("--max-num-batched-tokens", "512"),
        *("--kv-cache-memory-bytes", "450000000"),
        *("--gpu-memory-utilization", "0.05"),
        "--enforce-eager",
        "--enable-prompt-tokens-details",
        *(("--kv-events-config", json.dumps(_LISTEN_FOR_SUBSCRIBERS)) if events else ()),
        *flags,
    ]
    with ExitStack() as stack:
        servers = [_start(stack, arguments, env or {}) for _ in range(count)]
        for server in servers:
            server.wait_until_ready()
        yield servers


def _start(stack, arguments, env):
    port, inner_port = free_ports(2)
    log = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
    process = subprocess.Popen(
        [_VENV / "bin/vllm", "serve", *arguments, "--port", str(port)],
        env={
            **os.environ,
            "PATH": f"{_VENV / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_PORT": str(inner_port),
            "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache.
            **env,
        },
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    server = RealVllm(process, port, log)
    stack.callback(server.stop)
    return server


_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
