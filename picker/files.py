"""Reads the small files that users hand us."""

import errno
from pathlib import Path

from picker.errors import InputError

MAX_FILE_BYTES = 1 << 20


def read_small_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MiB: is it the right file?")
    return content


def read_api_key(path: Path) -> str:
    key = read_small_file(path).decode("utf-8-sig", errors="replace").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"{path} must hold a key, as one line of ASCII text")
    return key


def is_disk_fault(error: OSError) -> bool:
    """A full or read-only disk can come about by itself, so it must not keep us from starting."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
