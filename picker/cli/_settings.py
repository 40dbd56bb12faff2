"""Makes a flag, a `PICKER_*` variable and a config key of each setting, winning in that order."""

import difflib
import re
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
import yaml

from picker._errors import InputError
from picker.server._settings import Settings

_Command = TypeVar("_Command", bound=Callable[..., None])

_MAX_CONFIG_BYTES = 1 << 20
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m|h|)")
_UNIT_S = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600}


def settings_options(command: _Command) -> _Command:
    for field in reversed(msgspec.structs.fields(Settings)):
        command = _option(field)(command)
    return click.option(
        "--config",
        type=click.Path(path_type=Path),
        metavar="FILE",
        envvar="PICKER_CONFIG",
        is_eager=True,
        expose_value=False,
        callback=_use_config,
        help="YAML with any of these flags as keys. Each is also a PICKER_* variable.",
    )(command)


def _option(field: msgspec.structs.FieldInfo) -> Callable[[_Command], _Command]:
    kind, meta = typing.get_args(field.type)
    kind = next(iter(typing.get_args(kind)), kind)
    # A boolean comes bare or with a value, as in `--secure-serving=false`.
    optional_value: dict[str, Any] = {"is_flag": False, "flag_value": True} if kind is bool else {}
    return click.option(
        f"--{field.name.replace('_', '-')}",
        type=_click_type(kind, meta.extra),
        default=field.default,
        envvar=f"PICKER_{field.name.upper()}",
        metavar=meta.title,
        help=meta.description,
        show_default=field.default is not None,
        **optional_value,
    )


def _click_type(kind: type, limits: dict[str, Any]) -> Any:
    if "choices" in limits:
        return click.Choice(limits["choices"], case_sensitive=False)
    if "duration" in limits:
        return _seconds
    if kind is int:
        return click.IntRange(**limits)
    return click.Path(path_type=Path) if kind is Path else kind


def _seconds(value: object) -> float:
    match = _DURATION.fullmatch(str(value).strip())
    if match is None:
        raise ValueError(f"{value!r} is not a time such as 30, 30s or 2m")
    return float(match[1]) * _UNIT_S[match[2]]


def _use_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    options = {option.name: option for option in context.command.params if option.expose_value}
    context.default_map = {}
    for key, value in _read_pairs(path):
        name = key.strip().lstrip("-").lower().replace("-", "_")
        if name not in options:
            close = difflib.get_close_matches(name, [str(known) for known in options], n=1)
            hint = f"; did you mean {close[0].replace('_', '-')}?" if close else ""
            raise InputError(f"{path}: unknown key {key[:80]!r}{hint}")
        if name in context.default_map:
            raise InputError(f"{path}: {key} is set twice")
        if value is not None:
            try:
                context.default_map[name] = options[name].type.convert(value, None, context)
            except click.BadParameter as error:
                raise InputError(f"{path}: {key}: {error.message}") from None


def _read_pairs(path: Path) -> list[tuple[str, str | None]]:
    """Values stay text, as flags are: YAML would read `1:30` as 90 and `010` as 8."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_CONFIG_BYTES + 1)
        if len(content) > _MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over 1 MiB: is it a config file?")
        document = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"--config: cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is not YAML in UTF-8 or UTF-16") from None
    if document is None:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} must hold `key: value` lines")
    return [(_text(path, key) or "", _text(path, value)) for key, value in document.value]


def _text(path: Path, node: yaml.Node) -> str | None:
    if node.tag.endswith(":null"):
        return None
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise InputError(f"{path}, line {node.start_mark.line + 1}: expected a value or a list")
    return ",".join(item.value for item in items)
