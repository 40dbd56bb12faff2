"""A log folder's files: rotation and the disk cap. All of this blocks, so it runs on a thread."""

import contextlib
import os
import re
import secrets
import time
from io import FileIO
from pathlib import Path

from picker.records.schema import DECISION_SUFFIX, SNAPSHOT_SUFFIX

_MAX_FILE_BYTES = 64 << 20
_MAX_FILE_AGE_S = 3600
# Only files with such a name are ever deleted.
_OUR_NAME = re.compile(rf"\d{{8}}T\d{{6}}Z-[0-9a-f]{{12}}(\{DECISION_SUFFIX}|\{SNAPSHOT_SUFFIX})")


class RotatingFile:
    def __init__(self, folder: Path, suffix: str, max_folder_bytes: int) -> None:
        self._folder = folder
        self._suffix = suffix
        self._max_folder_bytes = max_folder_bytes
        self._max_file_bytes = min(_MAX_FILE_BYTES, max_folder_bytes // 8)
        self._file: FileIO | None = None
        self._opened_s = 0.0
        self._opened = 0
        self._tag = secrets.token_hex(4)

    def append(self, lines: list[bytes]) -> int:
        """Returns how many lines could not be written."""
        done = 0
        try:
            while done < len(lines):
                file = self._file_with_room(len(lines[done]))
                end = _lines_that_fit(lines, done, self._max_file_bytes - file.tell())
                _write_whole(file, b"".join(lines[done:end]))
                done = end
        except OSError:
            self.close()
        return len(lines) - done

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError), file:
                if file.tell() == 0:
                    os.unlink(file.name)

    def _file_with_room(self, size: int) -> FileIO:
        file = self._file
        if (
            file is not None
            and file.tell() + size <= self._max_file_bytes
            and time.monotonic() - self._opened_s < _MAX_FILE_AGE_S
            # Another replica's clean-up, or a person, may have deleted it.
            and os.fstat(file.fileno()).st_nlink
        ):
            return file
        self.close()
        self._folder.mkdir(parents=True, exist_ok=True)
        # Leaves room for one decision file and one snapshot file to fill up.
        # Each further replica that shares the folder can pass the cap by its own two files.
        _delete_oldest(self._folder, self._max_folder_bytes - 2 * self._max_file_bytes)
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._opened = (self._opened + 1) % 0x10000
        name = f"{stamp}-{self._tag}{self._opened:04x}{self._suffix}"
        self._file = FileIO(self._folder / name, "x")
        self._opened_s = time.monotonic()
        return self._file


def _lines_that_fit(lines: list[bytes], start: int, room: int) -> int:
    end = start + 1
    room -= len(lines[start])
    while end < len(lines) and len(lines[end]) <= room:
        room -= len(lines[end])
        end += 1
    return end


def _write_whole(file: FileIO, data: bytes) -> None:
    start = file.tell()
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[file.write(rest) :]
    except OSError:
        # A full disk must not leave half a line behind.
        file.seek(start)
        file.truncate()
        raise


def _delete_oldest(folder: Path, keep_bytes: int) -> None:
    files = []
    for path in folder.iterdir():
        if _OUR_NAME.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, path, status.st_size))
    total = sum(size for _, _, size in files)
    for _, path, size in sorted(files):
        if total <= keep_bytes:
            break
        path.unlink(missing_ok=True)
        total -= size
