"""The one style of table that the calculators and the report print."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, figures: bool = True) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headers))
    for place, header in enumerate(headers):
        result.add_column(header, justify="right" if place and figures else "left", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result
