"""The table of trace formats, and the choice among them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from picker.analysis.traces.azure import read_azure
from picker.analysis.traces.bailian import read_bailian
from picker.analysis.traces.conversations import with_conversations
from picker.analysis.traces.decision_log import read_log
from picker.analysis.traces.mooncake import read_mooncake
from picker.analysis.traces.reading import ReadOptions, Trace, records_of
from picker.analysis.traces.weka import read_weka, session_files
from picker.errors import InputError

_Reader = Callable[[Path, ReadOptions], Trace]


def read_trace(path: Path, options: ReadOptions) -> Trace:
    """Reads a file or a folder, in whichever format it has. Raises `InputError`."""
    trace = _reader_for(path)(path, options)
    if options.closed_loop and trace.workload.requests[0].conversation is None:
        return _with_found_conversations(trace)
    return trace


def _reader_for(path: Path) -> _Reader:
    if path.is_dir():
        is_weka = session_files(path) and not any(path.glob("*.jsonl"))
        return read_weka if is_weka else _read_log
    for _, first in records_of(path, dict[str, msgspec.Raw]):
        return next(read for keys, read in READERS if keys <= first.keys())
    raise InputError(f"{path} holds no requests")


def _with_found_conversations(trace: Trace) -> Trace:
    workload = trace.workload
    requests = with_conversations(workload.requests, workload.block_size)
    found = len({request.conversation for request in requests})
    how = f"{found:,} were found among its {len(requests):,} requests, from their prefixes"
    if found == len(requests):
        how = "no prompt continues another, so each request is one"
    notes = [*trace.notes, f"the trace names no conversations: {how}"]
    return replace(trace, workload=replace(workload, requests=requests), notes=notes)


def _read_log(path: Path, _: ReadOptions) -> Trace:
    return read_log(path)


def _read_openai(path: Path, options: ReadOptions) -> Trace:
    # Tokenizers are slow to import, and only this format needs them.
    from picker.analysis.traces.openai_requests import read_openai

    return read_openai(path, options)


# Keys that a file's first record has, and how to read the file then. The first match wins.
READERS: list[tuple[set[str], _Reader]] = [
    ({"version", "policy"}, _read_log),
    ({"requests"}, read_weka),
    ({"ContextTokens"}, lambda path, _: read_azure(path)),
    ({"GeneratedTokens"}, lambda path, _: read_azure(path)),
    ({"chat_id", "input_length"}, lambda path, _: read_bailian(path)),
    ({"hash_ids"}, lambda path, _: Trace(read_mooncake(path), [])),
    ({"input_length"}, lambda path, _: Trace(read_mooncake(path), [])),
    (set(), _read_openai),
]
