"""The `picker` program, and how both it and `picker-loadgen` load and run a command."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import NoReturn

import click

from picker import __version__
from picker.cli.help import Group
from picker.errors import InputError

# Each command, in the order of --help, and the module that defines it.
_MODULES = {
    "serve": "picker.cli.serve",
    "doctor": "picker.cli.doctor",
    "envoy-config": "picker.cli.envoy_config",
    "explain": "picker.cli.explain",
    "report": "picker.cli.analysis.report",
    "simulate": "picker.cli.analysis.simulator",
    "sweep": "picker.cli.analysis.simulator",
    "savings": "picker.cli.analysis.savings",
    "affinity": "picker.cli.analysis.affinity",
    "budget": "picker.cli.analysis.budget",
    "ui": "picker.cli.analysis.ui",
}


def run_command(command: click.Command, name: str) -> NoReturn:
    """Runs a program. Wrong usage gets one line, exit status 2 and no traceback."""
    try:
        status = command.main(prog_name=name, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        _fail(name, f"a command is needed; see `{error.ctx.command_path} --help`")
    except click.ClickException as error:
        _fail(name, error.format_message())
    except InputError as error:
        _fail(name, str(error))
    except click.Abort:
        sys.exit(130)
    sys.exit(status if isinstance(status, int) else 0)


def _fail(name: str, message: str) -> NoReturn:
    click.echo(f"{name}: {' '.join(message.split())}", err=True)
    sys.exit(2)


def lazy_group(modules: Mapping[str, str]) -> type[Group]:
    """Loads a command from its module only on use, so that none pays for another's imports."""

    class LazyGroup(Group):
        def list_commands(self, ctx: click.Context) -> list[str]:
            return list(modules)

        def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
            if cmd_name not in modules:
                return None
            module = import_module(modules[cmd_name])
            command: click.Command = getattr(module, cmd_name.replace("-", "_"))
            return command

    return LazyGroup


@click.group(
    cls=lazy_group(_MODULES),
    example="picker serve --endpoints 10.0.0.4:8000,10.0.0.5:8000 --listen 127.0.0.1:8080",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def picker() -> None:
    """Routes each LLM request to the vLLM or SGLang server that has its prefix cached."""


def main() -> None:
    run_command(picker, "picker")
