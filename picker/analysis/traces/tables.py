"""A trace as a spreadsheet saves it: a header, and a row for each request."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from picker.errors import InputError

# What the formats that fit in a table call their fields.
_COUNTS = ("input_length", "output_length", "ContextTokens", "GeneratedTokens")
_IDS = ("chat_id", "parent_chat_id")
COLUMNS = ("timestamp", *_COUNTS, *_IDS, "hash_ids")

_SEPARATORS = ",;\t| "
_MAX_CELL_CHARACTERS = 1 << 24
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}\b)")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?")


class Header(NamedTuple):
    separator: str
    columns: list[str | None]  # None for one that no format reads


def column_named(name: str) -> str | None:
    """The column that a heading means, whatever its case, spaces and underscores."""
    return _BY_LETTERS.get(_letters(name))


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


_BY_LETTERS = {_letters(column): column for column in COLUMNS}


def header_of(line: str) -> Header | None:
    """None if the line does not name two known columns."""
    for separator in _SEPARATORS:
        columns = [
            column_named(cell)
            for cell in line[:10_000].split(separator)
            if cell or separator != " "
        ]
        if len(set(columns) - {None}) >= 2:
            return Header(separator, columns)
    return None


def table_records(
    path: Path, header: Header, lines: Iterable[tuple[int, str]]
) -> Iterator[tuple[int, str]]:
    """Each row that is not empty, as a JSON object, with its line."""
    rows = dict(_rows(path, header, lines))
    for column in set(header.columns) - {None, "hash_ids"}:
        assert column is not None
        cells = {number: row[column] for number, row in rows.items() if column in row}
        for number, plain in _plain_numbers(path, column, cells, header.separator):
            rows[number][column] = plain
    for number, row in rows.items():
        ids = {"hash_ids": re.findall(r"[^\s,;|\[\]\"']+", row.get("hash_ids", ""))}
        record = row | ids if "hash_ids" in header.columns else row
        yield number, msgspec.json.encode(record).decode()


def _rows(
    path: Path, header: Header, lines: Iterable[tuple[int, str]]
) -> Iterator[tuple[int, dict[str, str]]]:
    number = 0

    def texts() -> Iterator[str]:
        nonlocal number
        for number, text in lines:  # noqa: B007
            yield text

    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    try:
        for cells in csv.reader(texts(), delimiter=header.separator, skipinitialspace=True):
            if any(cell.strip() for cell in cells[len(header.columns) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header.columns)} headings")
            pairs = zip(header.columns, map(str.strip, cells), strict=False)
            row = {column: cell for column, cell in pairs if column and cell}
            # Files that were joined repeat their header.
            if any(column_named(cell[:40]) != column for column, cell in row.items()):
                yield number, row
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}") from None


def _plain_numbers(
    path: Path, column: str, cells: dict[int, str], separator: str
) -> Iterator[tuple[int, str]]:
    """A column's numbers with a decimal point, and with nothing between the thousands.

    1,234 and 1.234 can each mean two things, so the whole column decides.
    """
    joined = {line: _SPACED_THOUSANDS.sub("", cell) for line, cell in cells.items()}
    numbers = {line: cell for line, cell in joined.items() if _NUMBER.fullmatch(cell)}
    changes: dict[int, str | None] = {ord("+"): None}
    for mark in ".,":
        marked = {line: cell for line, cell in numbers.items() if mark in cell}
        grouped = re.compile(rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([^{mark}\d]\d+)?")
        if not marked or not all(map(grouped.fullmatch, marked.values())):
            is_decimal = True
        elif column != "timestamp":  # whole numbers, perhaps all shown with three decimals
            is_decimal = all(cell.endswith(f"{mark}000") for cell in numbers.values())
        elif any(len(re.findall("[.,]", cell)) > 1 for cell in marked.values()):
            is_decimal = False
        elif len(marked) == len(numbers) or (mark == "." and separator != ";"):
            is_decimal = True
        else:
            line, cell = next(iter(marked.items()))
            raise InputError(
                f"{path}, line {line}: the time {cell} may have decimals or thousands; "
                "save times with a decimal point and no other mark"
            )
        changes[ord(mark)] = "." if is_decimal else None
    for line, cell in numbers.items():
        yield line, re.sub(r"^(-?)0+(?=\d)", r"\1", cell.translate(changes))
