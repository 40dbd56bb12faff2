"""`picker-loadgen`."""

import resource
from contextlib import suppress
from importlib import import_module

import click

from picker.cli._run import run_command

_MODULES = {
    "bench": "loadgen.bench._cli",
    "demo": "loadgen._demo",
    "pod": "loadgen.pod._cli",
    "run": "loadgen._run",
}


class _LazyGroup(click.Group):
    """Imports only the command that runs: tests and benchmarks start `pod` many times."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(_MODULES[cmd_name]), cmd_name)
        return command


@click.group(cls=_LazyGroup, context_settings={"show_default": True, "max_content_width": 100})
def loadgen() -> None:
    """Simulated vLLM servers, and traffic to play at them or at real ones."""
    # Every open request is a socket, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def main() -> None:
    run_command(loadgen, "picker-loadgen")
