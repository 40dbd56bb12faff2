"""Writes records from a thread, so that no request ever waits for the disk."""

import logging
import tempfile
import threading
from pathlib import Path

import msgspec

from picker.errors import InputError
from picker.files import is_disk_fault
from picker.records.files import RotatingFile
from picker.records.schema import (
    DECISION_SUFFIX,
    SNAPSHOT_SUFFIX,
    DecisionRecord,
    FleetSnapshot,
)

_log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 32 << 20
_FLUSH_INTERVAL_S = 0.25
_CLOSE_TIMEOUT_S = 5.0
_LINE_BUDGET_BYTES = 4000


class LogWriter:
    """A bounded queue of lines, and a thread that appends them. It drops lines and never blocks."""

    def __init__(self, folder: Path, max_folder_bytes: int) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            problem = f"--decision-log: cannot write in {folder}: {error.strerror}"
            if not is_disk_fault(error):
                raise InputError(problem) from None
            _log.warning("%s; log lines are dropped until we can", problem)
        self._folder = folder
        self._decisions = RotatingFile(folder, DECISION_SUFFIX, max_folder_bytes)
        self._snapshots = RotatingFile(folder, SNAPSHOT_SUFFIX, max_folder_bytes)
        self._encoder = msgspec.json.Encoder()
        self._lock = threading.Lock()
        self._queued: dict[RotatingFile, list[bytes]] = {}
        self._queued_bytes = 0
        self._failing = False
        self._closing = threading.Event()
        self.written_lines = 0
        self.dropped_lines = 0
        self._thread = threading.Thread(target=self._run, name="decision-log", daemon=True)
        self._thread.start()

    def write_decision(self, record: DecisionRecord) -> None:
        line = self._encoder.encode(record)
        if len(line) > _LINE_BUDGET_BYTES:
            # Long names beside a long prompt: the chosen pod and its last rival say the most.
            kept = record.candidates[:1] + record.candidates[1:][-1:]
            fewer = msgspec.structs.replace(record, candidates=kept)
            line = self._encoder.encode(fewer)
        self._enqueue(self._decisions, line)

    def write_snapshot(self, snapshot: FleetSnapshot) -> None:
        self._enqueue(self._snapshots, self._encoder.encode(snapshot))

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _enqueue(self, file: RotatingFile, line: bytes) -> None:
        with self._lock:
            if self._queued_bytes + len(line) > MAX_QUEUED_BYTES:
                self.dropped_lines += 1
                return
            self._queued.setdefault(file, []).append(line + b"\n")
            self._queued_bytes += len(line)

    def _run(self) -> None:
        while not self._closing.wait(_FLUSH_INTERVAL_S):
            self._flush()
        self._flush()
        self._decisions.close()
        self._snapshots.close()

    def _flush(self) -> None:
        with self._lock:
            batches, self._queued, self._queued_bytes = self._queued, {}, 0
        for file, lines in batches.items():
            lost = file.append(lines)
            with self._lock:
                self.written_lines += len(lines) - lost
                self.dropped_lines += lost
            if lost and not self._failing:
                _log.warning("cannot write in %s: log lines are dropped until we can", self._folder)
            self._failing = bool(lost)
