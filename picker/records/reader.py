"""Reads a log folder back."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from picker.errors import InputError
from picker.records.schema import (
    DECISION_SUFFIX,
    FORMAT_VERSION,
    SNAPSHOT_SUFFIX,
    DecisionRecord,
    FleetSnapshot,
)

_Record = TypeVar("_Record", DecisionRecord, FleetSnapshot)
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class _Versioned(msgspec.Struct):
    version: int


class LogReader:
    """A line that is no record, such as one cut off by a crash, is counted and skipped."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        self._path = path
        self.skipped_lines = 0

    def decisions(self, containing: bytes = b"") -> Iterator[DecisionRecord]:
        files = self._files(DECISION_SUFFIX) if self._path.is_dir() else [self._path]
        if not files:
            raise InputError(f"{self._path} holds no decision log (*{DECISION_SUFFIX})")
        return self._read(files, DecisionRecord, containing)

    def snapshots(self) -> Iterator[FleetSnapshot]:
        return self._read(self._files(SNAPSHOT_SUFFIX), FleetSnapshot, b"")

    def _files(self, suffix: str) -> list[Path]:
        return sorted(path for path in self._path.rglob(f"*{suffix}") if path.is_file())

    def _read(self, files: list[Path], kind: type[_Record], containing: bytes) -> Iterator[_Record]:
        decoder = msgspec.json.Decoder(kind)
        for path in files:
            for line in _lines(path):
                if containing not in line or line.isspace():
                    continue
                try:
                    record = decoder.decode(line)
                    version: int | None = record.version
                except (ValueError, RecursionError):
                    record, version = None, _version_of(line)
                if version is not None and version > FORMAT_VERSION:
                    raise InputError(f"{path} has log format {version}: upgrade picker to read it")
                if record is None:
                    self.skipped_lines += 1
                else:
                    yield record


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            for line in file:
                yield line.removeprefix(_BYTE_ORDER_MARK)
    except FileNotFoundError:
        return  # A running picker deleted it to stay under the disk cap.
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _version_of(line: bytes) -> int | None:
    try:
        return msgspec.json.decode(line, type=_Versioned).version
    except (ValueError, RecursionError):
        return None
