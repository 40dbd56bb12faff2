"""The folder where our own Envoy finds the picker, and the pods to use while the picker is away."""

import asyncio
import contextlib
import fcntl
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from picker._errors import InputError
from picker.fleet._pool import PoolMember
from picker.server._envoy_parts import pod_assignment

_log = logging.getLogger(__name__)

# A Unix socket's whole path has to fit in about 104 bytes.
_MAX_FOLDER_BYTES = 90
_RETRY_S = 1.0
_ASSIGNMENT = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment"


def takers(pool: Mapping[str, PoolMember]) -> list[str]:
    """The pods that Envoy may choose among by itself."""
    return [pod for pod, each in pool.items() if not each.cordoned and each.role != "prefill"]


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Only our own user can enter it."""
    with _temporary_folder() as name, contextlib.ExitStack() as cleanup:
        # systemd's cleaner deletes old temporary files, but not in a folder that is locked.
        cleanup.callback(os.close, lock := os.open(name, os.O_RDONLY))
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield Path(name)


def _temporary_folder() -> "TemporaryDirectory[str]":
    """The last place is in memory, for when the disk is full or read-only."""
    for parent in (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"):
        if parent and len(os.fsencode(parent)) < _MAX_FOLDER_BYTES - 20:
            with contextlib.suppress(OSError):
                with TemporaryFile(dir=parent, buffering=0) as trial:
                    trial.write(b"room?")
                return TemporaryDirectory(prefix="picker-", dir=parent, ignore_cleanup_errors=True)
    raise InputError("--listen needs a folder to write Envoy's files in: set TMPDIR to one")


class EnvoyFolder:
    def __init__(self, path: Path) -> None:
        path = path.absolute()
        if len(os.fsencode(path)) > _MAX_FOLDER_BYTES:
            raise InputError(f"--envoy-dir: {path} is too long a path to hold a socket")
        self.socket = path / "picker"
        self.pods_file = path / "pods.json"
        self._written: list[str] | None = None
        self._retry: asyncio.TimerHandle | None = None
        try:
            path.mkdir(mode=0o750, parents=True, exist_ok=True)
            # Envoy does not start without it. A list left by an earlier run is better than none.
            if not self.pods_file.exists():
                self._write([])
        except OSError as error:
            raise InputError(f"--envoy-dir: cannot write in {path}: {error.strerror}") from None

    def supply(self, pool: Mapping[str, PoolMember]) -> None:
        retry, self._retry = self._retry, None
        if retry:
            retry.cancel()
        if (pods := takers(pool)) != self._written:
            try:
                self._write(pods)
            except OSError as error:
                if retry is None:
                    _log.error("Envoy keeps its old list of pods to fall back on: %s", error)
                self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self.supply, pool)

    def _write(self, pods: list[str]) -> None:
        draft = self.pods_file.with_suffix(".new")
        draft.write_text(
            json.dumps({"resources": [{"@type": _ASSIGNMENT, **pod_assignment(pods)}]})
        )
        draft.chmod(0o644)
        draft.replace(self.pods_file)  # Envoy watches for a move.
        self._written = pods
