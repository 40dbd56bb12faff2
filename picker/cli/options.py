"""Options that several commands share: checked numbers, files and assumptions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from picker.analysis.calculators import (
    DEFAULTS,
    Allowed,
    dump_assumptions,
    edited,
    flattened,
    parse_assumptions,
    plain,
)
from picker.cli.output import write_file
from picker.errors import InputError
from picker.files import read_small_file

_Command = Callable[..., Any]
_Value = TypeVar("_Value")

PATH = click.Path(path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


@dataclass(frozen=True, slots=True)
class Shortcut:
    """A flag for one assumption. Its key may name another option, as in `gpu_hourly_usd.{gpu}`."""

    flag: str
    key: str
    help: str

    @property
    def parameter(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")


def stacked(*options: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    """One decorator for several options, which `--help` lists in this order."""
    return lambda command: functools.reduce(lambda inner, add: add(inner), options[::-1], command)


def number_option(
    flag: str, allowed: Allowed, help: str, name: str = "", **settings: Any
) -> _Command:
    """A flag for a checked number. `name` is its parameter, if that differs from the flag."""

    def parse(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
        return None if text is None else allowed.parse(flag, text)

    names = (flag, name) if name else (flag,)
    settings["show_default"] = "default" in settings
    return click.option(*names, type=str, metavar="N", callback=parse, help=help, **settings)


def assumption_options(*shortcuts: Shortcut) -> Callable[[_Command], _Command]:
    """Gives the command `assumptions`: the defaults, then a file, then --set, then shortcuts."""

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def run(saved: Path | None, changes: list[str], save_to: Path | None, **given: Any) -> Any:
            edits = dict(map(_split_change, changes))
            for shortcut in shortcuts:
                if (text := given.pop(shortcut.parameter)) is not None:
                    edits[shortcut.key.format(**given)] = text
            assumptions = edited(read_file(saved, parse_assumptions) if saved else DEFAULTS, edits)
            if save_to:
                write_file(save_to, dump_assumptions(assumptions))
                click.echo(f"Wrote the assumptions to {save_to}", err=True)
            return command(assumptions=assumptions, **given)

        return stacked(*map(_shortcut_option, shortcuts), *_FILE_OPTIONS)(run)

    return decorate


def read_file(path: Path, parse: Callable[[bytes], _Value]) -> _Value:
    content = read_small_file(path)
    try:
        return parse(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _split_change(change: str) -> tuple[str, str]:
    key, equals, value = change.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as headroom=1.2, not {change[:60]!r}")
    return key.strip(), value


def _shortcut_option(shortcut: Shortcut) -> Callable[..., Any]:
    default = flattened(DEFAULTS).get(shortcut.key)
    suffix = "" if default is None else f"  [default: {plain(default)}]"
    return click.option(shortcut.flag, metavar="N", help=shortcut.help + suffix)


ASSUMPTIONS_SECTION = {"Assumptions files": "--assumptions --set --save-assumptions"}

_FILE_OPTIONS = (
    click.option("--assumptions", "saved", type=PATH, help="Load assumptions from a saved file."),
    click.option(
        "--set",
        "changes",
        multiple=True,
        metavar="KEY=VALUE",
        help="Change any assumption, by its key in the saved file. Can be repeated.",
    ),
    click.option(
        "--save-assumptions", "save_to", type=PATH, help="Write the assumptions in force to a file."
    ),
)
