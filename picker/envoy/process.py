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

import yaml

from picker import die_with_parent
from picker.envoy.admin import EnvoyAdmin
from picker.envoy.port import prefer_newest_listener
from picker.errors import InputError

_log = logging.getLogger(__name__)

_POLL_S = 0.05
_START_TIMEOUT_S = 60.0
_STOP_TIMEOUT_S = 5.0
_MAX_BACKOFF_S = 5.0
# More threads than this outrun one picker, and each holds connections of its own.
_MAX_THREADS = 4
_OLDEST_ENVOY = (1, 37)  # The first with composite clusters, which retries need.


def find_envoy() -> str:
    if found := shutil.which("envoy"):
        _require_recent(found)
        return found
    try:
        import envoy
    except ImportError:
        raise InputError(
            "Envoy was not found: put `envoy` on PATH, or install the picker again with its "
            '`envoy` extra, as in pip install ".[envoy]"'
        ) from None
    return str(Path(envoy.__file__).parent / "_bin" / "envoy")


def _require_recent(program: str) -> None:
    try:
        said = subprocess.check_output(
            [program, "--version"], stdin=subprocess.DEVNULL, timeout=_START_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return  # Starting it will say what is wrong.
    version = re.search(rb"/(\d+)\.(\d+)\.\d", said)
    if version and (int(version[1]), int(version[2])) < _OLDEST_ENVOY:
        raise InputError(
            f"{program} is Envoy {int(version[1])}.{int(version[2])}, and the oldest that works is "
            f"{_OLDEST_ENVOY[0]}.{_OLDEST_ENVOY[1]}: upgrade it, or take it off PATH and install "
            "this project's `envoy` extra"
        )


class EnvoyProcess:
    def __init__(self, config: str, folder: Path, listen: tuple[str, int]) -> None:
        """No other user may enter `folder`: the admin routes can stop Envoy."""
        self._listen = listen
        self._admin = EnvoyAdmin(folder)
        self._config_file = folder / "envoy.yaml"
        self._config_file.write_text(config + yaml.safe_dump(self._admin.config()))
        self._program = find_envoy()
        self._process: subprocess.Popen[bytes] | None = None
        self._refusing: subprocess.Popen[bytes] | None = None  # The process that was told to.
        self._is_retired = self.listening = False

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
            if await self._admin.has_started():
                prefer_newest_listener(*self._listen)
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
            while self.is_running:
                await asyncio.sleep(4 * _POLL_S)
            self.listening = False
            on_exit()
            crashed_at_once = time.monotonic() - started_s < _MAX_BACKOFF_S
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S) if crashed_at_once else _POLL_S
            _log.warning("Envoy exited; starting it again")
            await asyncio.sleep(backoff_s)
            if self._is_retired:
                return
            try:
                await self.start()
            except InputError as error:
                _log.error("%s", error)

    def retire(self) -> None:
        """It is not started again, since its port is now another's."""
        self._is_retired = True

    async def stop(self) -> None:
        self.listening = False
        if (process := self._process) is None:
            return
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, _STOP_TIMEOUT_S)
        process.kill()
        process.wait()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def open_answers(self) -> int | None:
        """How many answers stopping it would cut. None if it runs and does not say."""
        return await self._admin.open_answers() if self.is_running else 0

    async def refuse_new_clients(self) -> bool:
        """Its port closes, and each open connection closes after its next answer.

        Says whether the port is closed. Calling it again does nothing, unless Envoy did not answer
        or has been started anew.
        """
        process = self._process
        is_due = self.listening and process is not self._refusing
        if is_due and await self._admin.refuse_new_clients():
            self._refusing = process
        return process is self._refusing or not self.is_running

    def _command(self) -> list[str]:
        threads = min(_MAX_THREADS, max(1, (os.cpu_count() or 1) // 2))
        return [
            *(sys.executable, "-IS", die_with_parent.__file__, str(os.getpid())),
            *(self._program, "--disable-hot-restart", "--concurrency", str(threads)),
            # Its debug levels print headers, API keys among them.
            *("--log-level", "error", "--config-path", str(self._config_file)),
        ]
