"""Reads a log folder back."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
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
_CHUNK_BYTES = 1 << 20


class _Versioned(msgspec.Struct):
    version: int


class LogReader:
    """A line that is no record, such as one cut off by a crash, is counted and skipped."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        self._path = path
        self.skipped_lines = 0

    def decisions(self) -> Iterator[DecisionRecord]:
        files = self._decision_files()
        return chain.from_iterable(self._read(f, _lines(f), DecisionRecord) for f in files)

    def snapshots(self) -> Iterator[FleetSnapshot]:
        files = self._files(SNAPSHOT_SUFFIX)
        return chain.from_iterable(self._read(f, _lines(f), FleetSnapshot) for f in files)

    def decisions_backwards(
        self, text: Callable[[], bytes] = bytes, keep: Callable[[bytes], bool] = bool
    ) -> Iterator[Iterator[DecisionRecord]]:
        """Each file's records whose lines have `text()` and pass `keep`, last line first.

        The newest file comes first. The text may change from one record to the next.
        """
        for path in reversed(self._decision_files()):
            yield self._read(path, filter(keep, _lines_backwards(path, text)), DecisionRecord)

    def snapshots_backwards(
        self, keep: Callable[[bytes], bool]
    ) -> Iterator[Iterator[FleetSnapshot]]:
        for path in reversed(self._files(SNAPSHOT_SUFFIX)):
            lines = filter(keep, _lines_backwards(path, bytes))
            yield self._read(path, lines, FleetSnapshot)

    def _decision_files(self) -> list[Path]:
        files = self._files(DECISION_SUFFIX) if self._path.is_dir() else [self._path]
        if not files:
            raise InputError(f"{self._path} holds no decision log (*{DECISION_SUFFIX})")
        return files

    def _files(self, suffix: str) -> list[Path]:
        return sorted(path for path in self._path.rglob(f"*{suffix}") if path.is_file())

    def _read(self, path: Path, lines: Iterable[bytes], kind: type[_Record]) -> Iterator[_Record]:
        decoder = msgspec.json.Decoder(kind)
        try:
            for line in lines:
                if line.isspace():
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
        except FileNotFoundError:
            return  # A running picker deleted it to stay under the disk cap.
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        for line in file:
            yield line.removeprefix(_BYTE_ORDER_MARK)


def _lines_backwards(path: Path, text: Callable[[], bytes]) -> Iterator[bytes]:
    """Searches whole chunks, so that a line without the text costs no step of Python."""
    with path.open("rb") as file:
        position, rest = file.seek(0, os.SEEK_END), b""
        while position:
            size = min(position, max(_CHUNK_BYTES, len(rest)))
            position = file.seek(position - size)
            chunk = file.read(size) + rest
            # The chunk's first line may have begun in the chunk before.
            first = (chunk.find(b"\n") + 1 or len(chunk)) if position else 0
            rest, end = chunk[:first], len(chunk)
            while end > first and (at := chunk.rfind(text() or b"{", first, end)) >= 0:
                end, stop = chunk.rfind(b"\n", 0, at) + 1, chunk.find(b"\n", at) + 1 or None
                yield chunk[end:stop].removeprefix(_BYTE_ORDER_MARK)


def _version_of(line: bytes) -> int | None:
    try:
        return msgspec.json.decode(line, type=_Versioned).version
    except (ValueError, RecursionError):
        return None
