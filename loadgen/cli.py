"""`picker-loadgen`."""

import asyncio
import signal
import sys

import click

from picker.cli import lazy_group, run_command
from picker.sockets import raise_open_file_limit

_MODULES = {
    "bench": "loadgen.bench.cli",
    "demo": "loadgen.demo",
    "pod": "loadgen.pod",
    "run": "loadgen.run",
}


@click.group(
    cls=lazy_group(_MODULES),
    example="picker-loadgen demo",
    context_settings={"show_default": True, "max_content_width": 100},
)
def loadgen() -> None:
    """Runs simulated vLLM servers, and sends test traffic to them or to real ones."""
    raise_open_file_limit()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _leave)


def _leave(number: int, _: object) -> None:
    """By the path that stops the children. Raised inside a task, the exit would be logged."""
    try:
        asyncio.get_running_loop().call_soon_threadsafe(sys.exit, 128 + number)
    except RuntimeError:
        sys.exit(128 + number)


def main() -> None:
    run_command(loadgen, "picker-loadgen")
