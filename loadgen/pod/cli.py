"""`picker-loadgen pod`."""

import asyncio
import json
import signal
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click
import uvloop

from loadgen import options
from loadgen.pod.api import write_tokenizer
from loadgen.pod.server import SimulatedPod
from loadgen.pod.settings import PodSettings, Release
from picker.analysis.calculators import PROFILES
from picker.cli import Command, json_option
from picker.errors import InputError

_DEFAULTS = PodSettings()
_PORT = click.IntRange(0, 65535)
_SIZE = click.IntRange(0, 65536)


@click.command(
    cls=Command,
    example="picker-loadgen pod --pods 2 --port 8000",
    sections={
        "Servers": "--pods --host --port --api-key --ranks --port-per-rank --allow-prefiller",
        "The model": "--model --max-model-len --media-tokens --tokenizer --write-tokenizer",
        "LoRA adapters": "--adapter --max-loras --adapter-load",
        "Speed": "--profile --time-scale --max-num-queued-reqs",
        "The cache": "--cache-tokens --block-size --offload-tokens --sliding-window "
        "--window-block-size",
        "KV events": "--events --events-port --events-to --replay-batches --release --hash-seed "
        "--byte-hashes",
        "Answers": "--chunk-tokens --token-details --force-usage --digests",
    },
)
@click.option("--pods", type=options.POD_COUNT, default=1, help="Pods to run in this process.")
@click.option("--host", default=_DEFAULTS.host, help="Address to listen on.")
@click.option("--port", type=_PORT, default=8000, help="First pod's port; 0 takes free ones.")
@click.option(
    "--model",
    "models",
    multiple=True,
    default=[_DEFAULTS.model],
    help="Name of the served model. Given several times, pods take the names in turn.",
)
@click.option("--api-key", help="Guards /v1, /v2, /inference and /cohere, as in vLLM.")
@click.option(
    "--max-num-queued-reqs",
    type=click.IntRange(0),
    help="Answer 503 past this many unfinished requests.",
)
@click.option("--ranks", type=click.IntRange(1, 64), default=1, help="Engines behind each port.")
@click.option("--port-per-rank", is_flag=True, help="Number the pods as one server's ranks.")
@click.option("--adapter", "adapters", multiple=True, help="A LoRA adapter's name. Repeatable.")
@click.option("--max-loras", type=options.COUNT, help="Adapters on the GPU at once; default all.")
@click.option(
    "--adapter-load",
    "adapter_load_s",
    type=options.POSITIVE,
    default=_DEFAULTS.adapter_load_s,
    help="Seconds to bring an adapter onto the GPU.",
)
@click.option("--media-tokens", type=_SIZE, default=0, help="Tokens for each image or sound.")
@click.option(
    "--allow-prefiller",
    "prefillers",
    multiple=True,
    metavar="HOST:PORT",
    help="A prefill pod that requests may name, besides those on loopback. Repeatable.",
)
@options.tokenizer_option
@click.option(
    "--write-tokenizer",
    "tokenizer_folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the tokenizer and chat template here, for `picker serve --tokenizer`.",
)
@options.profile_option
@options.cache_option
@options.block_option
@click.option("--offload-tokens", type=click.IntRange(0), default=0, help="Size of a CPU cache.")
@click.option("--sliding-window", type=_SIZE, default=0, help="Be a hybrid model with this window.")
@click.option("--window-block-size", type=options.COUNT, help="A multiple of --block-size.")
@click.option(
    "--max-model-len", type=options.COUNT, default=_DEFAULTS.max_model_len, help="Context limit."
)
@click.option(
    "--time-scale", type=options.POSITIVE, default=1.0, help="Times faster than the profile."
)
@click.option("--chunk-tokens", type=options.COUNT, default=1, help="Tokens per streamed chunk.")
@click.option("--events/--no-events", default=True, help="Publish KV events.")
@click.option(
    "--events-port", type=_PORT, default=0, help="First pod's port for events; 0 takes free ones."
)
@click.option("--events-to", metavar="tcp://HOST:PORT", help="Dial this instead of listening.")
@click.option(
    "--replay-batches",
    type=click.IntRange(0, 1_000_000),
    default=_DEFAULTS.replay_batches,
    help="Event batches kept for replay; 0 for no replay socket.",
)
@click.option(
    "--release",
    type=click.Choice(get_args(Release)),
    default=_DEFAULTS.release,
    help="The vLLM release whose event format to send.",
)
@click.option("--hash-seed", type=int, default=0, help="First pod's seed for block hashes.")
@click.option("--byte-hashes", is_flag=True, help="Send hashes as 32 bytes, not as integers.")
@click.option("--token-details/--no-token-details", default=True, help="Report cached tokens.")
@click.option("--force-usage", is_flag=True, help="End every stream with its usage.")
@click.option("--digests", is_flag=True, help="Send the SHA-256 of each request and answer.")
@json_option
def pod(
    pods: int,
    models: tuple[str, ...],
    port_per_rank: bool,
    profile: str,
    tokenizer_folder: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run simulated vLLM servers until interrupted. Further pods take the next ports and seeds."""
    first = PodSettings(profile=PROFILES[profile], **flags)
    if flags["cache_tokens"] < first.block_size:
        raise InputError("--cache-tokens is less than one block")
    if (first.window_block_size or 0) % first.block_size:
        raise InputError("--window-block-size must be a multiple of --block-size")
    if max(first.port + pods, first.events_port + pods * first.ranks) - 1 > 65535:
        raise InputError("the last pod's port would be above 65535")
    if tokenizer_folder:
        write_tokenizer(tokenizer_folder, first.tokenizer)
    fleet = [
        replace(
            first,
            port=first.port and first.port + index,
            events_port=first.events_port and first.events_port + index * first.ranks,
            model=models[index % len(models)],
            first_rank=index * first.ranks if port_per_rank else 0,
            hash_seed=first.hash_seed + index,
        )
        for index in range(pods)
    ]
    uvloop.run(_serve(fleet, as_json))


async def _serve(fleet: list[PodSettings], as_json: bool) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with AsyncExitStack() as running:
        endpoints = [(await running.enter_async_context(SimulatedPod(s))).endpoint for s in fleet]
        if as_json:
            click.echo(json.dumps({"endpoints": endpoints, "model": fleet[0].model}))
        else:
            click.echo(f"Simulated pods serve `{fleet[0].model}` at {','.join(endpoints)}")
        await stopping.wait()
