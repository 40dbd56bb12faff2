"""The folder where our own Envoy finds the picker, and the parts of its config that change."""

import asyncio
import contextlib
import fcntl
import json
import logging
import os
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from picker.discovery import PoolMember
from picker.envoy.routes import route_table
from picker.envoy.settings import EnvoySettings
from picker.envoy.shapes import Config, pod_assignment, typed
from picker.errors import InputError
from picker.extproc import read_pair

_log = logging.getLogger(__name__)

# A Unix socket's whole path has to fit in about 104 bytes.
_MAX_FOLDER_BYTES = 90
_POLL_S = 0.5
_TYPES = "type.googleapis.com/envoy"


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


def certificate(folder: Path) -> Config:
    key, chain = read_pair(folder, "--listen-cert-path")
    return {
        "certificate_chain": {"inline_bytes": b64encode(chain).decode()},
        "private_key": {"inline_bytes": b64encode(key).decode()},
    }


class EnvoyFolder:
    """Holds the picker's socket, the pods to fall back on, the routes and the certificate."""

    def __init__(self, path: Path, settings: EnvoySettings | None) -> None:
        """Without settings, it takes over a folder that has been filled already."""
        path = path.absolute()
        if len(os.fsencode(path)) > _MAX_FOLDER_BYTES:
            raise InputError(f"--envoy-dir: {path} is too long a path to hold a socket")
        self.path = path
        self.pods_file = path / "pods.json"
        self.routes_file = path / "routes.json"
        self.certificate_file = path / "certificate.json"
        self._written: dict[Path, Config] = {}
        self._pods: list[str] | None = None
        self._problems: dict[Path, str] = {}
        if settings is None:
            return
        try:
            path.mkdir(mode=0o750, parents=True, exist_ok=True)
            # Envoy does not start without it. A list left by an earlier run is better than none.
            if not self.pods_file.exists():
                self._write(self.pods_file, _pod_list([]))
            for file, read in self._sources(settings):
                self._write(file, read())
        except OSError as error:
            raise InputError(f"--envoy-dir: cannot write in {path}: {error.strerror}") from None

    def socket(self, worker: int = 0) -> Path:
        return self.path / (f"picker-{worker}" if worker else "picker")

    def supply(self, pool: Mapping[str, PoolMember]) -> None:
        self._pods = takers(pool)
        self._update(self.pods_file, _pod_list(self._pods))

    async def follow(self, current: Callable[[], EnvoySettings]) -> None:
        """Keeps the files up to date with the settings, and the files that those name."""
        previous: dict[Path, Config] = {}
        while True:
            for file, read in self._sources(current()):
                try:
                    resource = await asyncio.to_thread(read)
                except InputError as error:
                    self._complain(file, str(error))
                    continue
                # Two equal readings in a row show that the user's file was not half written.
                if resource == previous.get(file):
                    self._update(file, resource)
                previous[file] = resource
            if self._pods is not None:
                self._update(self.pods_file, _pod_list(self._pods))  # After a full disk.
            await asyncio.sleep(_POLL_S)

    def set_routes(self, settings: EnvoySettings) -> None:
        try:
            self._update(self.routes_file, _routes(settings))
        except InputError as error:
            self._complain(self.routes_file, str(error))

    def _sources(self, settings: EnvoySettings) -> Iterator[tuple[Path, Callable[[], Config]]]:
        yield self.routes_file, partial(_routes, settings)
        if settings.listen_cert_path:
            yield self.certificate_file, partial(_secret, settings.listen_cert_path)

    def _update(self, file: Path, resource: Config) -> None:
        try:
            if resource != self._written.get(file):
                self._write(file, resource)
            self._problems.pop(file, None)
        except OSError as error:
            self._complain(file, str(error))

    def _write(self, file: Path, resource: Config) -> None:
        draft = file.with_suffix(f".{os.getpid()}")  # Every worker writes these files.
        with open(draft, "w", opener=partial(os.open, mode=0o640)) as output:  # It can hold keys.
            json.dump({"resources": [resource]}, output)
        draft.replace(file)  # Envoy watches for a move.
        self._written[file] = resource

    def _complain(self, file: Path, problem: str) -> None:
        if self._problems.get(file) != problem:
            _log.error("Envoy keeps its old %s: %s", file.stem, problem)
        self._problems[file] = problem


def _pod_list(pods: list[str]) -> Config:
    return {"@type": f"{_TYPES}.config.endpoint.v3.ClusterLoadAssignment", **pod_assignment(pods)}


def _routes(settings: EnvoySettings) -> Config:
    return {"@type": f"{_TYPES}.config.route.v3.RouteConfiguration", **route_table(settings)}


def _secret(cert_path: Path) -> Config:
    kind = "transport_sockets.tls.v3.Secret"
    return typed(kind, name="clients", tls_certificate=certificate(cert_path))
