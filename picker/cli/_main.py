"""The command group. Commands load on use, so that none pays for another's imports."""

import importlib

import click

from picker import __version__
from picker.cli._run import run_command

# Each lives in `_<name>.py`, under its own name.
_COMMANDS = (
    "serve",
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


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"picker.cli._{name}"), name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def picker() -> None:
    """Routes each LLM request to the vLLM pod that already holds its prefix."""


def main() -> None:
    run_command(picker, "picker")
