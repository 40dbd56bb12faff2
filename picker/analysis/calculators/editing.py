"""Changing assumptions by dotted key, such as `workloads.chat.factor`."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from picker._errors import InputError
from picker.analysis.calculators.assumptions import Assumptions, Span
from picker.analysis.calculators.numbers import Allowed, choose, find

_MAX_NAME_LENGTH = 60


def edited(assumptions: Assumptions, edits: Mapping[str, str]) -> Assumptions:
    """A name that a table lacks adds a row, which then needs all of its columns."""
    values = msgspec.to_builtins(assumptions)
    for key, text in edits.items():
        _assign(values, Assumptions, key, key, text)
    result = _convert(values)
    for name, value in msgspec.structs.asdict(result).items():
        if isinstance(value, Span) and value.low > value.high:
            raise InputError(f"{name}.low must not be above {name}.high")
    return result


def flattened(assumptions: Assumptions) -> dict[str, float]:
    """Every value, under the key that edits it."""
    return dict(_leaves(msgspec.to_builtins(assumptions)))


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _convert(values: dict[str, Any]) -> Assumptions:
    for table, hint in get_type_hints(Assumptions).items():
        if get_origin(hint) is dict:
            columns = getattr(get_args(hint)[1], "__struct_fields__", ())
            for name, row in values[table].items():
                if missing := [column for column in columns if column not in row]:
                    raise InputError(f"{table}.{name} is new, so it also needs {missing[0]}")
    return msgspec.convert(values, Assumptions)


def _assign(values: dict[str, Any], shape: Any, path: str, key: str, text: str) -> None:
    if get_origin(shape) is dict:
        hint = get_args(shape)[1]
        # A row's name may hold a dot itself, as 1.5B does.
        has_columns = _allowed(hint) is None
        name, _, rest = path.rpartition(".") if has_columns and "." in path else (path, "", "")
        name = find(name, values) or _new_name(name, key)
    else:
        hints = get_type_hints(shape, include_extras=True)
        name, _, rest = path.partition(".")
        name = choose("assumption", name.replace("-", "_"), hints)
        hint = hints[name]
    if allowed := _allowed(hint):
        if rest:
            raise InputError(f"{name} is one number, so there is no {key[:80]!r}")
        values[name] = allowed.parse(key, text)
    elif rest:
        inner = getattr(hint, "__origin__", hint)
        _assign(values.setdefault(name, {}), inner, rest, key, text)
    else:
        parts = ", ".join(values.get(name, ())) or "its columns"
        raise InputError(f"{key[:80]} is not one number; name one of {parts}")


def _allowed(hint: Any) -> Allowed | None:
    return next((a for a in getattr(hint, "__metadata__", ()) if isinstance(a, Allowed)), None)


def _new_name(name: str, key: str) -> str:
    name = name.strip()
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise InputError(f"{key[:80]!r}: a name takes 1 to {_MAX_NAME_LENGTH} printable characters")
    return name
