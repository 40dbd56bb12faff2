"""The whole records of the few lines that are replayed.

They come from the files again, as keeping every candidate of every decision would slow the scan.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from picker.analysis.report.store import Row
from picker.records._schema import DecisionRecord

UNKNOWN_POD = "unknown"

# A replay can do without these, so a fault in one does not cost the record.
_DISPENSABLE = ("candidates", "spill", "request_id", "would_pick", "replica")


class _Named(msgspec.Struct):
    id: str | int


_decode_name = msgspec.json.Decoder(_Named).decode
_decode_record = msgspec.json.Decoder(DecisionRecord).decode


def read_records(rows: Iterable[Row]) -> tuple[dict[str, DecisionRecord], str | None]:
    """The records of these rows of `lines`, by id; and the first error, if one is missing."""
    files: defaultdict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        files[row["filename"]][row["id"]] = row
    records: dict[str, DecisionRecord] = {}
    first_error = None
    for filename, wanted in sorted(files.items()):
        path, errors = Path(filename), {}
        for number, name, line in _named_lines(path):
            if name not in wanted:
                continue
            try:
                records[name] = _for_replay(_decode(line), wanted[name])
            except (ValueError, RecursionError) as error:
                errors[name] = f"line {number:,} of {path.name}: {error}"
                continue
            del wanted[name]
            if not wanted:
                break
        if wanted and first_error is None:
            causes = (error for name, error in errors.items() if name in wanted)
            first_error = next(causes, f"{path.name} no longer has a line with their `id`")
    return records, first_error


def _named_lines(path: Path) -> Iterator[tuple[int, str, bytes]]:
    try:
        with path.open("rb", buffering=1 << 20) as file:
            for number, line in enumerate(file, start=1):
                try:
                    name = str(_decode_name(line).id)
                except (ValueError, RecursionError):
                    continue  # The scan counted it as skipped.
                yield number, name, line
    except FileNotFoundError:
        return  # A running picker deleted it to stay under the disk cap.


def _decode(line: bytes) -> DecisionRecord:
    try:
        return _decode_record(line)
    except msgspec.ValidationError:
        fields: dict[str, Any] = msgspec.json.decode(line)
    for name in _DISPENSABLE:
        fields.pop(name, None)
    # Ids and hashes are only compared, so numbers serve as well.
    fields["id"] = str(fields["id"])
    if isinstance(prefix := fields.get("prefix"), list):
        fields["prefix"] = [str(each) if isinstance(each, int) else each for each in prefix]
    return msgspec.convert(fields, DecisionRecord)


def _for_replay(record: DecisionRecord, row: Row) -> DecisionRecord:
    return replace(
        record,
        prompt_tokens=row["tokens"],
        output_tokens=row["output_tokens"],
        endpoint=record.pod or UNKNOWN_POD,
        rank=None,
        # The rule saw a batch's first prompt. By that length, its hits would be scaled up to all.
        rule=None if (record.prompts or 1) > 1 else record.rule,
    )
