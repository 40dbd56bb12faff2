"""Options that the calculators share: checked numbers and assumptions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from picker._errors import InputError
from picker._files import read_small_file
from picker.analysis.calculators.assumptions import DEFAULTS, Assumptions
from picker.analysis.calculators.editing import edited, flattened
from picker.analysis.calculators.numbers import Allowed, plain
from picker.analysis.calculators.saved import dump_assumptions, parse_assumptions

_Command = Callable[..., Any]
_Value = TypeVar("_Value")

PATH = click.Path(path_type=Path)


@dataclass(frozen=True, slots=True)
class Shortcut:
    """A flag for one assumption. Its key may name another option, as in `gpu_hourly_usd.{gpu}`."""

    flag: str
    key: str
    help: str

    @property
    def parameter(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")


def number_option(flag: str, allowed: Allowed, help: str, **settings: Any) -> Callable[..., Any]:
    def parse(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
        return None if text is None else allowed.parse(flag, text)

    shown = "default" in settings
    return click.option(
        flag, type=str, metavar="N", callback=parse, help=help, show_default=shown, **settings
    )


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
                _save(assumptions, save_to)
            return command(assumptions=assumptions, **given)

        decorated: _Command = run
        for option in reversed([*map(_shortcut_option, shortcuts), *_FILE_OPTIONS]):
            decorated = option(decorated)
        return decorated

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


def _save(assumptions: Assumptions, path: Path) -> None:
    try:
        path.write_text(dump_assumptions(assumptions), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"Wrote the assumptions to {path}", err=True)


def _shortcut_option(shortcut: Shortcut) -> Callable[..., Any]:
    default = flattened(DEFAULTS).get(shortcut.key)
    suffix = "" if default is None else f"  [default: {plain(default)}]"
    return click.option(shortcut.flag, metavar="N", help=shortcut.help + suffix)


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
