"""What all commands' output has in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from picker.errors import InputError

# Rich is imported on use, since `picker serve` loads this module and draws nothing.
if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def progress_bar(*columns: "ProgressColumn") -> "Progress":
    """A bar on a terminal's standard error. It redraws seldom, so benchmarks do not feel it."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not console.is_terminal
    return Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=hidden)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    # A narrow terminal should wrap a line, and never cut a figure short.
    Console(highlight=False, markup=False, width=400).print(table)


def print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        click.echo(f"Note: {note}.")


def write_file(path: Path, text: str, *, error_prefix: str = "") -> None:
    try:
        path.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"{error_prefix}cannot write {path}: {error.strerror}") from None
