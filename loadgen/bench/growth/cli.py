"""`picker-loadgen bench growth`."""

import resource
from collections.abc import Callable
from functools import partial

import click
import msgspec
import uvloop
from rich.console import Console
from rich.table import Table

from loadgen.bench.growth.pods import SHAPE, by_pods
from loadgen.bench.growth.tokens import QUESTION_TOKENS, by_tokens
from loadgen.bench.growth.verdicts import TOLERANCE, Series
from loadgen.client import ClientSettings, client_session
from loadgen.pod import PodSettings
from loadgen.stack import require_linux
from picker.cli import json_option, progress_bar
from picker.envoy import find_envoy
from picker.errors import InputError
from picker.sockets import raise_open_file_limit

_FILES_A_POD = 14
_TIME_SCALE = 10_000
_SMALL_CACHE_TOKENS = 100_000


class Growth(msgspec.Struct, frozen=True, kw_only=True):
    simulated: bool = True
    ok: bool
    pods: Series
    tokens: Series


def _sizes(least: int, most: int, _: object, __: object, text: str) -> list[int]:
    sizes = sorted({click.IntRange(least, most)(size) for size in text.split(",")})
    if len(sizes) < 2:
        raise click.BadParameter("give two or more sizes, with commas between them")
    return sizes


@click.command()
@click.option(
    "--pods", default="10,100,1000", callback=partial(_sizes, 1, 5000), help="Sizes of the pool."
)
@click.option(
    "--tokens",
    default="10000,100000,1000000",
    callback=partial(_sizes, 2 * QUESTION_TOKENS, 1_000_000),
    help="Lengths of the prompt.",
)
@click.option("--rounds", type=click.IntRange(1, 100), default=3, help="Turns for each size.")
@click.option("--tokenizer", help="A folder, or a model on huggingface.co. Default: a made-up one.")
@json_option
def growth(
    pods: list[int], tokens: list[int], rounds: int, tokenizer: str | None, as_json: bool
) -> None:
    """The picker's CPU and memory as pools and prompts grow. Exits 1 if one grows too fast."""
    require_linux()
    find_envoy()  # say that it is missing before starting anything
    raise_open_file_limit()
    if (files := _FILES_A_POD * sum(pods)) > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        raise InputError(
            f"these pods need {files:,} open files: raise `ulimit -n`, or lower --pods"
        )
    settings = PodSettings(
        tokenizer=tokenizer, time_scale=_TIME_SCALE, cache_tokens=_SMALL_CACHE_TOKENS
    )
    with progress_bar() as progress:
        task = progress.add_task("Measuring", total=len(pods) + len(tokens) + 2 * rounds)
        advance = partial(progress.advance, task)
        result = uvloop.run(_measure(pods, tokens, settings, rounds, advance))
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        _show(result)
    click.get_current_context().exit(0 if result.ok else 1)


async def _measure(
    pods: list[int],
    tokens: list[int],
    settings: PodSettings,
    rounds: int,
    advance: Callable[[], None],
) -> Growth:
    async with client_session(ClientSettings()) as session:
        by_pool = await by_pods(session, pods, settings, rounds, advance)
        by_prompt = await by_tokens(session, tokens, settings, rounds, advance)
    return Growth(ok=by_pool.ok and by_prompt.ok, pods=by_pool, tokens=by_prompt)


def _show(result: Growth) -> None:
    console = Console(highlight=False)
    request = f"A request has {SHAPE.shared_tokens:,} tokens that every pod holds, and"
    known = f"A known prefix is all but the last {QUESTION_TOKENS} tokens."
    for series, unit, caption in (
        (result.pods, "Simulated pods", f"{request} {SHAPE.new_tokens} new."),
        (result.tokens, "Prompt tokens", f"{known} Memory is above rest."),
    ):
        console.print(_table(series, unit, caption))
        if not series.did_whole_job:
            share = f"{series.tokenised_share:.0%}"
            console.print(f"A picker tokenised only {share} of its requests, so these are too low.")
    claim = f"No step grows over {TOLERANCE} times as much as the job needs"
    console.print(f"{claim}: {'holds' if result.ok else 'FAILS'}")


def _table(series: Series, unit: str, caption: str) -> Table:
    table = Table(unit, caption=caption)
    for size in series.sizes:
        table.add_column(f"{size:,}", justify="right")
    table.add_column("Need")
    table.add_column("")
    for figure in series.figures:
        cells = ("" if v is None else f"{v:,.{2 if v < 10 else 0}f}" for v in figure.values)
        table.add_row(figure.name, *cells, figure.need, "holds" if figure.ok else "FAILS")
    return table
