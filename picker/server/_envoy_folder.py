"""The folder where our own Envoy finds the picker, and the pods to use while the picker is away."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from picker._errors import InputError
from picker.fleet._pool import PoolMember
from picker.server._envoy_parts import pod_assignment

_log = logging.getLogger(__name__)

# A Unix socket's whole path has to fit in about 104 bytes.
_MAX_FOLDER_BYTES = 90
_ASSIGNMENT = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment"


def takers(pool: Mapping[str, PoolMember]) -> list[str]:
    """The pods that Envoy may choose among by itself."""
    return [pod for pod, each in pool.items() if not each.cordoned and each.role != "prefill"]


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Only our own user can enter it."""
    fits = len(os.fsencode(gettempdir())) < _MAX_FOLDER_BYTES - 20
    with TemporaryDirectory(prefix="picker-", dir=None if fits else "/tmp") as name:
        yield Path(name)


class EnvoyFolder:
    def __init__(self, path: Path) -> None:
        path = path.absolute()
        if len(os.fsencode(path)) > _MAX_FOLDER_BYTES:
            raise InputError(f"--envoy-dir: {path} is too long a path to hold a socket")
        self.socket = path / "picker"
        self.pods_file = path / "pods.json"
        self._written: list[str] | None = None
        try:
            path.mkdir(mode=0o750, parents=True, exist_ok=True)
            # Envoy does not start without it. A list left by an earlier run is better than none.
            if not self.pods_file.exists():
                self._write([])
        except OSError as error:
            raise InputError(f"--envoy-dir: cannot write in {path}: {error.strerror}") from None

    def supply(self, pool: Mapping[str, PoolMember]) -> None:
        if (pods := takers(pool)) != self._written:
            try:
                self._write(pods)
            except OSError as error:
                _log.error("Envoy keeps its old list of pods to fall back on: %s", error)

    def _write(self, pods: list[str]) -> None:
        draft = self.pods_file.with_suffix(".new")
        draft.write_text(
            json.dumps({"resources": [{"@type": _ASSIGNMENT, **pod_assignment(pods)}]})
        )
        draft.chmod(0o644)
        draft.replace(self.pods_file)  # Envoy watches for a move.
        self._written = pods
