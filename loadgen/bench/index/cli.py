"""`picker-loadgen bench index`."""

from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import TYPE_CHECKING

import click
import msgspec
from rich.console import Console
from rich.table import Table

from loadgen.stack import require_linux
from picker.cli import json_option, progress_bar

if TYPE_CHECKING:
    from loadgen.bench.index.picks import Picks
    from loadgen.bench.index.scale import Filled


@click.command()
@click.option(
    "--blocks",
    type=click.IntRange(1, 100_000_000),
    default=10_000_000,
    show_default=True,
    help="Blocks to index, over all pods.",
)
@click.option(
    "--picks",
    type=click.IntRange(1, 1000),
    default=100,
    show_default=True,
    help="Picks in each timed round.",
)
@json_option
def index(blocks: int, picks: int, as_json: bool) -> None:
    """The prefix index's memory and pauses when full, and a pick's cost as the pool grows."""
    from loadgen.bench.index.events import LAYOUTS
    from loadgen.bench.index.picks import SHAPES, measure_picks
    from loadgen.bench.index.scale import fill

    require_linux()
    # A new process for each, so that none reuses memory that another has freed.
    with progress_bar() as progress, ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        fills = [
            processes.submit(fill, layout, blocks).result()
            for layout in progress.track(LAYOUTS, description="Filling")
        ]
        costs = [
            measure_picks(shape, picks) for shape in progress.track(SHAPES, description="Picking")
        ]
    if as_json:
        click.echo(msgspec.json.encode({"fills": fills, "picks": costs}))
    else:
        Console().print(_fills_table(fills), _picks_table(costs))


def _fills_table(fills: "list[Filled]") -> Table:
    table = Table("", *(each.layout for each in fills), title="A full index, from made-up events")
    rows = {
        "Pods": [f"{each.pods:,}" for each in fills],
        "Blocks offered": [f"{each.offered_blocks:,}" for each in fills],
        "Blocks held": [f"{each.held_blocks:,}" for each in fills],
        "Memory, MiB": [f"{each.memory_mib:,.0f}" for each in fills],
        "Bytes a block": [f"{each.memory_mib * 2**20 / each.held_blocks:,.0f}" for each in fills],
        "µs a block stored": [f"{each.store_us_per_block:.2f}" for each in fills],
        "µs a block replaced": [f"{each.replace_us_per_block:.2f}" for each in fills],
    }
    for kind in fills[0].longest_cpu_ms:
        rows[f"Longest {kind}, CPU ms"] = [f"{each.longest_cpu_ms[kind]:.1f}" for each in fills]
    rows["Longest of all, wall ms"] = [f"{each.longest_wall_ms:.1f}" for each in fills]
    for name, cells in rows.items():
        table.add_row(name, *cells)
    return table


def _picks_table(costs: "list[Picks]") -> Table:
    sizes = (f"{size:,} pods" for size in costs[0].cpu_us)
    table = Table("Shared + new tokens", *sizes, "Steps", title="CPU of a pick, µs")
    for each in costs:
        shape = f"{each.shared_tokens:,} + {each.new_tokens:,}{', ragged' if each.ragged else ''}"
        steps = (f"{after / before:.2f}" for before, after in pairwise(each.cpu_us.values()))
        table.add_row(shape, *(f"{us:,.0f}" for us in each.cpu_us.values()), ", ".join(steps))
    return table
