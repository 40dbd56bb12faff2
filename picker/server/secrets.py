"""The secret that keys the log's hashes."""

import contextlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

from picker.errors import InputError
from picker.files import is_disk_fault, read_small_file

_log = logging.getLogger(__name__)

_SAFE_SECRET_BYTES = 16


def load_secret(path: Path | None, log_folder: Path | None) -> bytes:
    if path is None and log_folder is None:
        return secrets.token_bytes(32)  # Nothing that it keys outlives the process.
    is_named, path = path is not None, path or _default_path()
    if log_folder is not None and path.resolve().is_relative_to(log_folder.resolve()):
        raise InputError(
            f"the secret {path} is inside the log folder, where it would let readers test guesses "
            "at prompts: give --secret-file a path outside it"
        )
    if not os.path.exists(path):
        try:
            _create(path)
        except OSError as error:
            problem = f"--secret-file: cannot create {path}: {error.strerror}"
            if is_named or not is_disk_fault(error):
                raise InputError(problem) from None
            _log.warning("%s; this run's hashes will match no other's", problem)
            return secrets.token_bytes(32)
    secret = read_small_file(path).strip()
    if not secret:
        raise InputError(f"--secret-file: {path} is empty")
    if len(secret) < _SAFE_SECRET_BYTES:
        _log.warning("the secret in %s is short enough to guess: use 32 random bytes", path)
    return secret


def _default_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state) / "picker" / "secret"


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(secrets.token_hex(32).encode() + b"\n")
        draft.flush()
        os.fsync(draft.fileno())
        # A link appears whole or not at all, so replicas that start together agree.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
