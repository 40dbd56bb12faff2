"""What all trace readers share: their options, their result, and a file's records."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import Annotated, NamedTuple, TypeAlias, TypeVar

import msgspec

from picker.analysis.traces.tables import COLUMNS, header_of, table_records
from picker.analysis.traces.traffic import Workload
from picker.errors import InputError

MAX_LINE_BYTES = 256 << 20  # and the most for a JSON document, which is read whole
_MAX_TITLE_LINES = 20
_STARTS_JSON = re.compile(r"\s*(\{|\[\s*(\{|\]|$))")
_BETWEEN_VALUES = re.compile(r"[\s,\[\]]*")

PromptTokens: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
OutputTokens: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=10_000_000)]
Time: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]

_Record = TypeVar("_Record")


class ReadOptions(NamedTuple):
    tokenizer: str | None = None  # for a format that holds text
    seed: int = 0  # for whatever a reader must draw at random
    rate_rps: float | None = None  # the rate that the trace will be stretched to, if any
    closed_loop: bool = False  # if so, its arrival times will not be used


@dataclass(frozen=True, slots=True)
class Trace:
    """Traffic that was read from a file."""

    workload: Workload
    notes: list[str]  # for the user: what had to be assumed or left out


def records_of(path: Path, kind: type[_Record]) -> Iterator[tuple[int, _Record]]:
    """Each record with its line. A number may be written as text, and 512 as 512.0."""
    decode = msgspec.json.Decoder(kind, strict=False).decode
    for number, text in json_records(path):
        with naming_line(path, number):
            record = decode(text)
        yield number, record


def json_records(path: Path) -> Iterator[tuple[int, str]]:
    """Each record as JSON text, with the line that it starts on.

    The file holds JSON Lines, a JSON array, indented objects, or a table with a header. A title
    may stand above any of them.
    """
    lines = numbered_lines(path)
    titles = 0
    for number, text in lines:
        if _STARTS_JSON.match(text):
            rest = chain([(number, text)], lines)
            is_one_a_line = text.startswith("{") and text.rstrip().endswith("}")
            yield from rest if is_one_a_line else _document_records(path, rest)
            return
        if header := header_of(text):
            yield from table_records(path, header, lines)
            return
        titles += 1
        if titles > _MAX_TITLE_LINES or '":' in text:  # the second is a damaged record
            break
    if titles:
        raise InputError(
            f"{path} does not start with a JSON object, a JSON array of objects, or a table's "
            f"header with some of the columns {', '.join(COLUMNS)}"
        )


def _document_records(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """The values of JSON that spans lines: an array's elements, or one object after another."""
    parts, size, last = [], 0, 1
    for number, line in lines:
        size += len(line)
        if size > MAX_LINE_BYTES:
            raise InputError(f"{path} is over {MAX_LINE_BYTES >> 20} MiB: save it as JSON Lines")
        parts.append("\n" * (number - last) + line)
        last = number
    text = "".join(parts)
    decode = json.JSONDecoder().raw_decode
    number, counted, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        number, counted = number + text.count("\n", counted, start), start
        with naming_line(path, number):
            _, end = decode(text, start)
        yield number, text[start:end]
    if text.lstrip().startswith("[") and "]" not in text[end:]:
        raise InputError(f"{path}, line {last}: the array is cut short")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, however the file was saved: gzip, CRLF, a byte-order mark."""
    number = 0
    try:
        with path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            encoding = json.detect_encoding(data.peek(4)[:4])
            with TextIOWrapper(data, encoding, errors="replace") as file:
                while line := file.readline(MAX_LINE_BYTES + 1):
                    number += 1
                    if len(line) > MAX_LINE_BYTES:
                        raise InputError(f"{path}, line {number}: over {MAX_LINE_BYTES >> 20} MiB")
                    if not line.isspace():
                        yield number, line.strip(" \n\ufeff")  # a tab may be an empty cell's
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
