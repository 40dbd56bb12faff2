"""How both commands report wrong usage: one line, exit status 2, no traceback."""

import sys
from typing import NoReturn

import click

from picker._errors import InputError


def run_command(command: click.Command, name: str) -> NoReturn:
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
