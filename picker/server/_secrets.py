"""Secrets that the server reads from files."""

import contextlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

from picker._errors import InputError

_log = logging.getLogger(__name__)

_MAX_SECRET_BYTES = 1 << 16
_SAFE_SECRET_BYTES = 16


def load_secret(path: Path | None, log_folder: Path | None) -> bytes:
    if path is None and log_folder is None:
        return secrets.token_bytes(32)  # Nothing that it keys outlives the process.
    path = path or _default_path()
    if log_folder is not None and path.resolve().is_relative_to(log_folder.resolve()):
        raise InputError(
            f"the secret {path} is inside the log folder, where it would let readers test guesses "
            "at prompts: give --secret-file a path outside it"
        )
    if not os.path.exists(path):
        _create(path)
    secret = _read(path, "--secret-file")
    if len(secret) < _SAFE_SECRET_BYTES:
        _log.warning("the secret in %s is short enough to guess: use 32 random bytes", path)
    return secret


def load_api_key(path: Path | None) -> str | None:
    if path is None:
        return None
    key = _read(path, "--pod-api-key-file").decode("utf-8-sig", errors="replace")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"--pod-api-key-file: {path} must hold one line of ASCII text")
    return key


def _default_path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state) / "picker" / "secret"


def _read(path: Path, flag: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_SECRET_BYTES).strip()
    except OSError as error:
        raise InputError(f"{flag}: cannot read {path}: {error.strerror}") from None
    if not content:
        raise InputError(f"{flag}: {path} is empty")
    return content


def _create(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
            draft.write(secrets.token_hex(32).encode() + b"\n")
            draft.flush()
            os.fsync(draft.fileno())
            # A link appears whole or not at all, so replicas that start together agree.
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    except OSError as error:
        raise InputError(f"--secret-file: cannot create {path}: {error.strerror}") from None
