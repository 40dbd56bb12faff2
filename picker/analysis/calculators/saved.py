"""The saved-assumptions file: YAML or JSON, with a version. Keys left out keep their defaults."""

import json
from collections.abc import Iterator
from typing import get_type_hints

import msgspec
import yaml

from picker.analysis.calculators.assumptions import (
    DEFAULTS,
    Assumptions,
    Note,
    edited,
    flattened,
    nested,
)
from picker.errors import InputError

VERSION = 1
_MAX_DEPTH = 3
_MAX_VALUES = 2000
# Nobody types this many defaults by hand. A whole table of them has been copied.
_COPIED_DEFAULTS = 5


def dump_assumptions(assumptions: Assumptions) -> str:
    lines = [
        "# Assumptions for picker's calculators. The defaults are illustrative: put in your own.",
        "# Load with --assumptions FILE. A key that is left out keeps its default.",
        f"version: {VERSION}",
    ]
    hints = get_type_hints(Assumptions, include_extras=True)
    for name, value in nested(assumptions).items():
        note = next(each for each in hints[name].__metadata__ if isinstance(each, Note))
        entry = yaml.safe_dump({name: value}, sort_keys=False, allow_unicode=True)
        lines += ["", f"# {note.text}", entry.rstrip("\n")]
    return "\n".join(lines) + "\n"


def parse_assumptions(content: bytes) -> Assumptions:
    edits: dict[str, str] = {}
    seen: set[str] = set()
    for key, text in _values(_document(content)):
        if key.casefold() in seen:
            raise InputError(f"{key[:80]} is given twice")
        if len(seen) == _MAX_VALUES:
            raise InputError(f"more than {_MAX_VALUES} values")
        seen.add(key.casefold())
        edits["version" if key.casefold() == "version" else key] = text
    version = edits.pop("version", str(VERSION))
    if version not in (str(VERSION), f"{VERSION}.0"):
        raise InputError(f"version {version[:20]!r} is not known; this release reads {VERSION}")
    return _without_copied_defaults(edited(DEFAULTS, edits))


def _without_copied_defaults(loaded: Assumptions) -> Assumptions:
    """A file that was written out lists every default, and the user chose none of those."""
    defaults, values = flattened(DEFAULTS), flattened(loaded)
    unchanged = {key for key in loaded.stated if values[key] == defaults.get(key)}
    if len(unchanged) < _COPIED_DEFAULTS:
        return loaded
    return msgspec.structs.replace(loaded, stated=loaded.stated - unchanged)


def _document(content: bytes) -> yaml.MappingNode:
    # Only comments and names can hold other than ASCII, so a legacy code page does no harm.
    text = content.decode(json.detect_encoding(content), errors="replace")
    try:
        # Scalars stay text, or YAML would read 010 as 8 and 1:30 as 90.
        root = yaml.compose(text.replace("\t", "  ").replace("\xa0", " "), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{line}not YAML or JSON ({error.problem})") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError("not YAML or JSON") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError("expected lines of `key: value`; --save-assumptions writes an example")
    return root


def _values(mapping: yaml.MappingNode, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    for name, node in mapping.value:
        line = name.start_mark.line + 1
        if not isinstance(name, yaml.ScalarNode):
            raise InputError(f"line {line}: a key must be a name")
        here = (*path, name.value.strip())
        if isinstance(node, yaml.ScalarNode):
            yield ".".join(here), node.value
        elif isinstance(node, yaml.MappingNode) and node.value and len(here) < _MAX_DEPTH:
            yield from _values(node, here)
        elif node.value or path:
            raise InputError(f"line {line}: {'.'.join(here)[:80]} must hold a number or named rows")
