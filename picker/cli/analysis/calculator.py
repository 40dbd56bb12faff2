"""What the three calculator commands share: reading a log, and printing a result."""

from collections.abc import Container, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from rich.console import Console, RenderableType
from rich.table import Table

from picker.analysis.calculators import DEFAULTS, Assumptions, flattened, plain
from picker.cli.analysis.tables import table
from picker.errors import InputError

if TYPE_CHECKING:
    from picker.analysis.report import Measured


def measure(
    log_dir: Path, assumptions: Assumptions, *, replay: bool = False, model: str | None = None
) -> "Measured":
    """What the log given to --log says of the calculators' inputs, for one model's fleet."""
    # Imported on use, so that a plain sum does not wait for the simulator to load.
    from picker.analysis.report import Measured, Options
    from picker.cli.analysis.report import read_report

    options = Options(assumptions=assumptions, models=() if model is None else (model,))
    report = read_report([log_dir], options if replay else replace(options, replay_requests=0))
    if report.models:
        report = report.models[0]
        click.echo(
            f"This is for {report.model!r}, the busiest of the log's models. "
            "--model picks another.",
            err=True,
        )
    return Measured(report)


def check_model(model: str | None, log_dir: Path | None) -> None:
    if model is not None and log_dir is None:
        raise InputError("--model picks one of a log's models, so it needs --log DIR")


def assumed(assumptions: Assumptions, *keys: str) -> dict[str, float]:
    """The values at or under these keys."""
    values = flattened(assumptions).items()
    return {name: v for key in keys for name, v in values if f"{name}.".startswith(f"{key}.")}


def show(
    result: object,
    as_json: bool,
    headline: str,
    parts: Iterable[RenderableType | None],
    used: dict[str, float] | None = None,
    measured: Container[str] = (),
) -> None:
    if as_json:
        extra = {"assumptions": used} if used else {}
        click.echo(msgspec.json.encode(msgspec.to_builtins(result) | extra))
        return
    # Users name their own GPUs and models, so nothing is read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(headline, style="bold")
    for part in filter(None, [*parts, _assumptions_table(used, measured) if used else None]):
        console.print()
        console.print(part)


def _assumptions_table(used: dict[str, float], measured: Container[str]) -> Table:
    defaults = flattened(DEFAULTS)

    def source(key: str) -> str:
        if key in measured:
            return "measured"
        return "illustrative" if defaults.get(key) == used[key] else "yours"

    rows = ((key, plain(value), source(key)) for key, value in used.items())
    return table(("Assumption (change with --set)", "Value", "Source"), rows)
