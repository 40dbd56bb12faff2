"""`picker-loadgen run`."""

from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console

from loadgen import options
from loadgen.client import (
    PATHS,
    Api,
    ClientSettings,
    choose_traffic,
    concurrency_option,
    play_and_summarise,
    summary_table,
    timing_notes,
    traffic_options,
    workload_ceilings,
)
from picker.analysis.traces import WORKLOADS
from picker.cli import Command, json_option
from picker.files import read_api_key


@click.command(
    cls=Command,
    example="picker-loadgen run http://127.0.0.1:8080 --workload agents --rate 2 --duration 60",
    sections=options.TRAFFIC_SECTIONS
    | {"Requests": "--model --api --stream --api-key-file --tokenizer"},
)
@click.argument("url")
@traffic_options(list(WORKLOADS))
@concurrency_option
@click.option(
    "--time-scale",
    type=options.POSITIVE,
    default=1.0,
    help="Times faster than real time, as the pods' own --time-scale.",
)
@click.option("--model", help="Model to ask for.  [default: the first that URL lists]")
@click.option("--api", type=click.Choice(list(PATHS)), default="completions", help="Route to call.")
@click.option(
    "--stream/--no-stream", default=True, help="Streaming is needed to time first tokens."
)
@click.option(
    "--api-key-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file with the API key to send.",
)
@options.tokenizer_option
@options.cache_option
@options.block_option
@json_option
def run(
    url: str,
    time_scale: float,
    model: str | None,
    api: Api,
    stream: bool,
    api_key_file: Path | None,
    tokenizer: str | None,
    cache_tokens: int,
    block_size: int,
    as_json: bool,
    **traffic_flags: Any,
) -> int:
    """Send a workload or a trace to an OpenAI-compatible URL.

    --pods, --cache-tokens and --block-size describe the fleet behind URL, so that its best
    possible hit rate can be shown. Exits 1 if any request fails.
    """
    traffic = choose_traffic(**traffic_flags)
    client = ClientSettings(
        model=model,
        api=api,
        streamed=stream,
        time_scale=time_scale,
        tokenizer=tokenizer,
        seed=traffic_flags["seed"],
        api_key=read_api_key(api_key_file) if api_key_file else None,
    )
    summary = play_and_summarise(url, traffic, client, traffic.name)
    ceiling = workload_ceilings(traffic, cache_tokens=cache_tokens, block_size=block_size)
    if as_json:
        head = {"workload": traffic.name, "time_scale": time_scale, "ceiling": ceiling._asdict()}
        click.echo(msgspec.json.encode(head | msgspec.structs.asdict(summary)))
    else:
        console = Console(highlight=False)
        column = "simulated" if summary.simulated else "measured"
        console.print(summary_table(f"`{traffic.name}`", {column: summary}, ceiling))
        for note in timing_notes(time_scale, [summary]):
            console.print(note)
        if summary.scored and summary.hit_rate is None:
            console.print("For a hit rate, start vLLM with --enable-prompt-tokens-details.")
    return 1 if summary.errors else 0
