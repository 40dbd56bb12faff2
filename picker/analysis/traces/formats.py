"""The table of trace formats, and the choice among them."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from picker.analysis.traces.decision_log import read_log
from picker.analysis.traces.mooncake import read_mooncake
from picker.analysis.traces.reading import ReadOptions, Trace, naming_line, numbered_lines
from picker.analysis.traces.weka import read_weka
from picker.errors import InputError


def read_trace(path: Path, options: ReadOptions) -> Trace:
    """Reads a file, or a log folder, in whichever format it has. Raises `InputError`."""
    return next(read for recognises, read in READERS if recognises(path))(path, options)


def _first_keys(path: Path) -> set[str]:
    """The keys of the JSON object on the first line. Raises `InputError` if it is not one."""
    for number, text in numbered_lines(path):
        with naming_line(path, number):
            return set(msgspec.json.decode(text, type=dict[str, msgspec.Raw]))
    raise InputError(f"{path} holds no requests")


def _is_weka(path: Path) -> bool:
    return any(path.glob("*.json")) if path.is_dir() else "requests" in _first_keys(path)


def _is_log(path: Path) -> bool:
    return path.is_dir() or {"version", "policy"} <= _first_keys(path)


def _is_mooncake(path: Path) -> bool:
    return bool({"hash_ids", "input_length"} & _first_keys(path))


def _read_openai(path: Path, options: ReadOptions) -> Trace:
    # Tokenizers are slow to import, and only this format needs them.
    from picker.analysis.traces.openai_requests import read_openai

    return read_openai(path, options)


# How to recognise each format, and how to read it. The first match wins. A format that is not
# JSON Lines goes at the top, since `_first_keys` refuses its files.
READERS: list[tuple[Callable[[Path], bool], Callable[[Path, ReadOptions], Trace]]] = [
    (_is_weka, read_weka),
    (_is_log, lambda path, _: read_log(path)),
    (_is_mooncake, lambda path, _: Trace(read_mooncake(path), [])),
    (lambda _: True, _read_openai),
]
