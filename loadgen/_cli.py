"""`picker-loadgen`."""

import resource
from contextlib import suppress

import click

from loadgen._demo import demo
from loadgen._run import run
from loadgen.bench._cli import bench
from loadgen.pod._cli import pod
from picker.cli._run import run_command


@click.group(
    commands=[bench, demo, pod, run],
    context_settings={"show_default": True, "max_content_width": 100},
)
def loadgen() -> None:
    """Simulated vLLM servers, and traffic to play at them or at real ones."""
    # Every open request is a socket, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def main() -> None:
    run_command(loadgen, "picker-loadgen")
