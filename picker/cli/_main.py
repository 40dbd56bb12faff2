"""`picker`."""

import click

from picker import __version__
from picker.cli._run import lazy_group, run_command

_COMMANDS = (
    "serve",
    "doctor",
    "envoy-config",
    "explain",
    "report",
    "simulate",
    "sweep",
    "savings",
    "affinity",
    "budget",
    "ui",
)

_MODULES = {name: f"picker.cli._{name.replace('-', '_')}" for name in _COMMANDS}


@click.group(cls=lazy_group(_MODULES), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def picker() -> None:
    """Routes each LLM request to the vLLM pod that already holds its prefix."""


def main() -> None:
    run_command(picker, "picker")
