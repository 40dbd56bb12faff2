"""What all trace readers share: their options, their result, and a file's lines."""

import gzip
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from picker.analysis.traces.traffic import Workload
from picker.errors import InputError

MAX_LINE_BYTES = 64 << 20


class ReadOptions(NamedTuple):
    tokenizer: str | None  # for a format that holds text
    seed: int  # for whatever a reader must draw at random
    rate_rps: float | None  # the rate that the trace will be stretched to, if any


@dataclass(frozen=True, slots=True)
class Trace:
    """Traffic that was read from a file."""

    workload: Workload
    notes: list[str]  # for the user: what had to be assumed or left out


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, however the file was saved: gzip, CRLF, a byte-order mark."""
    number = 0
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            while line := file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(f"{path}, line {number}: over {MAX_LINE_BYTES >> 20} MiB")
                if text := line.removeprefix(BOM_UTF8).strip():
                    yield number, text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}, line {number + 1}: broken gzip data: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def naming_line(path: Path, number: int) -> Iterator[None]:
    """Turns a `ValueError` or a decoder's error into an `InputError` that names the line."""
    try:
        yield
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}, line {number}: {error}") from None
