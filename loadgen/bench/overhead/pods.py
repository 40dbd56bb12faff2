"""Simulated pods whose every step takes the same time, however a router spreads the load.

Each router then meets the same flow of chunks, and its own delay is not lost in the pods'.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from loadgen.pod import write_tokenizer
from loadgen.stack import Pods, running_module, wait_until


class SteadyPods(msgspec.Struct, frozen=True):
    count: int
    step_s: float
    cache_tokens: int
    tokenizer: str | None
    own_addresses: bool = False  # a loopback address each, as llm-d tells pods apart by address


@contextmanager
def running_steady_pods(wanted: SteadyPods, folder: Path) -> Iterator[Pods]:
    output, listing = folder / "pods.out", folder / "pods.txt"
    tokenizer_dir = write_tokenizer(folder / "tokenizer", wanted.tokenizer)
    command = [f"{__package__}.pod_server", msgspec.json.encode(wanted).decode(), str(listing)]
    with running_module(command, output) as process:
        wait_until(listing.exists, process, "the simulated pods", output)
        yield Pods(process.pid, listing.read_text().split(), tokenizer_dir)
