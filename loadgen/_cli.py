"""`picker-loadgen`."""

import click

from loadgen.pod._cli import pod
from picker.cli._run import run_command


@click.group(commands=[pod], context_settings={"show_default": True, "max_content_width": 100})
def loadgen() -> None:
    """Simulated vLLM servers, and traffic to play at them or at real ones."""


def main() -> None:
    run_command(loadgen, "picker-loadgen")
