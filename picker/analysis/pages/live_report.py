"""The report on a log that is still being written.

The whole report is made again when the log's files have changed, so a page always shows what
`picker report` would print. Only the latest is kept. It is made only while a page asks for it, one
at a time, and with a rest after each that holds the work to a quarter of one core.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeAlias

from picker.analysis.report import EmptyLogError, Options, Report, build_report, find_files
from picker.errors import InputError

_Reader: TypeAlias = Callable[[Sequence[Path], Options], Report]

_REST_PER_CPU_S = 3
_MIN_REST_S = 1.0
_AGE_STEP_S = 60  # A period such as `--since 1h` moves on this often, even if no file changes.


class _StoppedError(Exception):
    """The server is closing, and ends a reading that is under way."""


class LiveReport:
    def __init__(
        self,
        log_dir: Path,
        options: Options,
        *,
        first_read: _Reader = build_report,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Reads the log once. Raises `InputError`, except for a log with nothing in it yet."""
        self.report: Report | None = None
        self.problem: str | None = None  # Why there is no report, or only an old one.
        self._log_dir = log_dir
        self._options = options
        self._clock = clock
        self._state: int | None = None
        self._next_read_s = 0.0
        self._reader: threading.Thread | None = None
        self._is_closing = False
        self._read(first_read)

    def refresh(self) -> threading.Thread | None:
        """Starts to read the log again, unless it is too soon. Returns the thread that does."""
        if (self._reader and self._reader.is_alive()) or self._clock() < self._next_read_s:
            return None
        self._reader = threading.Thread(target=self._read_again, name="live-report")
        self._reader.start()
        return self._reader

    def close(self) -> None:
        self._is_closing = True
        if self._reader:
            self._reader.join()

    def _read_again(self) -> None:
        def check_open(stage: str, done: float) -> None:
            if self._is_closing:
                raise _StoppedError

        try:
            self._read(lambda paths, options: build_report(paths, options, check_open))
        except InputError as error:
            # A file can be deleted under the reader, so this is tried again.
            self.problem, self._state = str(error), None
        except _StoppedError:
            pass

    def _read(self, read: _Reader) -> None:
        started_s = time.process_time()
        try:
            # Taken first, so that lines written during the reading count as a change.
            state = self._log_state()
            if state != self._state:
                self._state = state
                self.report, self.problem = read([self._log_dir], self._options), None
        except EmptyLogError as error:
            self.report, self.problem = None, str(error)
        finally:
            rest_s = _REST_PER_CPU_S * (time.process_time() - started_s)
            self._next_read_s = self._clock() + max(_MIN_REST_S, rest_s)

    def _log_state(self) -> int:
        """A number that changes whenever the report would."""
        files = []
        with contextlib.suppress(EmptyLogError):
            for path in chain(*find_files([self._log_dir])):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((path, status.st_size, status.st_mtime_ns))
        moves = any(when and when.is_age for when in (self._options.since, self._options.until))
        return hash((*files, self._clock() // _AGE_STEP_S if moves else None))
