"""Starts Envoy, starts it again when it exits, and stops it."""

import asyncio
import contextlib
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
import yaml

from picker._errors import InputError

_log = logging.getLogger(__name__)

_POLL_S = 0.05
_START_TIMEOUT_S = 60.0
_STOP_TIMEOUT_S = 5.0
_MAX_BACKOFF_S = 5.0
# More workers than this outrun one picker, and each holds connections of its own.
_MAX_WORKERS = 4
_FIRST_WITH_COMPOSITE_CLUSTERS = (1, 37)
_STARTED_STAT = "listener_manager.workers_started"
_OPEN_REQUESTS_STAT = "http.clients.downstream_rq_active"
_UNSENT_BYTES_STAT = "http.clients.downstream_cx_tx_bytes_buffered"


def find_envoy() -> str:
    if found := shutil.which("envoy"):
        return found
    try:
        import envoy
    except ImportError:
        raise InputError(
            "Envoy was not found: put `envoy` on PATH, or install this project's `envoy` extra "
            '(pip install ".[envoy]")'
        ) from None
    return str(Path(envoy.__file__).parent / "_bin" / "envoy")


def envoy_is_older() -> bool:
    """Whether the Envoy on PATH has no composite clusters, and would refuse the usual config."""
    if not (program := shutil.which("envoy")):
        return False
    try:
        said = subprocess.check_output(
            [program, "--version"], stdin=subprocess.DEVNULL, timeout=_START_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return False  # Starting it will say what is wrong.
    version = re.search(rb"/(\d+)\.(\d+)\.\d", said)
    if version and (int(version[1]), int(version[2])) < _FIRST_WITH_COMPOSITE_CLUSTERS:
        _log.warning("%s is older than 1.37, so it cannot retry on another pod", program)
        return True
    return False


class EnvoyProcess:
    def __init__(self, config: str, folder: Path) -> None:
        """No other user may enter `folder`: the admin routes can stop Envoy."""
        self._admin_socket = str(folder / "admin")
        admin = {"admin": {"address": {"pipe": {"path": self._admin_socket}}}}
        self._config_file = folder / "envoy.yaml"
        self._config_file.write_text(config + yaml.safe_dump(admin))
        self._program = find_envoy()
        self._process: subprocess.Popen[bytes] | None = None
        self._refusing: subprocess.Popen[bytes] | None = None  # The process that was told to.
        self.listening = False

    async def start(self) -> None:
        try:
            # In a session of its own, so that Ctrl-C reaches only us and we can drain first.
            process = self._process = subprocess.Popen(
                self._command(), stdin=subprocess.DEVNULL, start_new_session=True
            )
        except OSError as error:
            raise InputError(f"cannot start Envoy: {error.strerror}") from None
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while process.poll() is None and time.monotonic() < deadline_s:
            if any((await self._stats(_STARTED_STAT)).values()):
                self.listening = True
                return
            await asyncio.sleep(_POLL_S)
        await self.stop()
        raise InputError(
            f"Envoy did not start (exit status {process.returncode}): see its output. "
            "The config is made for Envoy 1.40"
        )

    async def supervise(self, on_exit: Callable[[], None]) -> None:
        backoff_s = _POLL_S
        while True:
            started_s = time.monotonic()
            while self._process and self._process.poll() is None:
                await asyncio.sleep(4 * _POLL_S)
            self.listening = False
            on_exit()
            crashed_at_once = time.monotonic() - started_s < _MAX_BACKOFF_S
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S) if crashed_at_once else _POLL_S
            _log.warning("Envoy exited; starting it again")
            await asyncio.sleep(backoff_s)
            try:
                await self.start()
            except InputError as error:
                _log.error("%s", error)

    async def stop(self) -> None:
        self.listening = False
        if (process := self._process) is None:
            return
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, _STOP_TIMEOUT_S)
        process.kill()
        process.wait()

    async def open_answers(self) -> int | None:
        """How many answers stopping it would cut. None if it runs but does not say."""
        if self._process is None or self._process.poll() is not None:
            return 0
        if not (stats := await self._stats(_OPEN_REQUESTS_STAT, _UNSENT_BYTES_STAT)):
            return None
        # A request is closed once its last byte is buffered, which a slow client has yet to read.
        return stats.get(_OPEN_REQUESTS_STAT) or min(1, stats.get(_UNSENT_BYTES_STAT, 0))

    async def refuse_new_clients(self) -> None:
        """Its port closes, and each open connection closes after its next answer.

        Calling it again does nothing, unless Envoy did not answer or has been started anew.
        """
        process = self._process
        if self.listening and process is not self._refusing:
            paths = ("/healthcheck/fail", "/drain_listeners")
            if all([await self._ask("POST", path) for path in paths]):
                self._refusing = process

    async def _stats(self, *names: str) -> dict[str, int]:
        page = await self._ask("GET", "/stats", filter=f"^({'|'.join(map(re.escape, names))})$")
        lines = (line.partition(": ") for line in page.splitlines())
        return {name: int(value) for name, _, value in lines if name in names}

    async def _ask(self, method: str, path: str, **query: str) -> str:
        """Empty if its admin socket gives no answer."""
        connector = aiohttp.UnixConnector(self._admin_socket)
        timeout = aiohttp.ClientTimeout(total=_STOP_TIMEOUT_S)
        try:
            async with (
                aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
                session.request(method, f"http://envoy{path}", params=query) as response,
            ):
                return await response.text() if response.ok else ""
        except (aiohttp.ClientError, OSError):
            return ""

    def _command(self) -> list[str]:
        workers = min(_MAX_WORKERS, max(1, (os.cpu_count() or 1) // 2))
        return [
            *(sys.executable, "-IS", str(Path(__file__).with_name("_tether.py")), str(os.getpid())),
            *(self._program, "--disable-hot-restart", "--concurrency", str(workers)),
            # An Envoy from PATH may be older than some of the config's refinements.
            "--allow-unknown-static-fields",
            # Its debug levels print headers, API keys among them.
            *("--log-level", "error", "--config-path", str(self._config_file)),
        ]
