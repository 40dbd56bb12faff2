"""What all commands' output has in common."""

import click
from rich.console import Console
from rich.progress import Progress, ProgressColumn

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def progress_bar(*columns: ProgressColumn) -> Progress:
    """On a terminal's standard error only. It redraws seldom, so that benchmarks do not feel it."""
    console = Console(stderr=True)
    hidden = not console.is_terminal
    return Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=hidden)
