import logging
import os
from functools import partial
from typing import Any

import click

from picker.analysis.calculators import DEFAULTS, parse_assumptions
from picker.cli.options import read_file
from picker.cli.settings import CONFIG_PATH, read_settings, settings_options
from picker.errors import InputError
from picker.server import Settings

_ARGUMENTS = "picker.arguments"


class _RememberingCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)


@click.command(cls=_RememberingCommand)
@settings_options
def serve(**options: Any) -> None:
    """Run the picker and, with --listen, Envoy in front of it."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("picker").setLevel(logging.INFO)
    settings = read_settings(options)
    saved = settings.assumptions
    assumptions = read_file(saved, parse_assumptions) if saved else DEFAULTS
    # Read as gRPC loads. Our children only ever exec, so its fork handlers would just be noise.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

    import uvloop

    from picker.server import ConfigFile, LiveConfig
    from picker.server import serve as run_service

    meta = click.get_current_context().meta
    reread = partial(_reread, meta[_ARGUMENTS])
    file = ConfigFile(meta[CONFIG_PATH], reread) if CONFIG_PATH in meta else None
    uvloop.run(run_service(LiveConfig(settings, file), assumptions))


def _reread(arguments: list[str]) -> Settings:
    try:
        with serve.make_context("serve", list(arguments)) as context:
            return read_settings(context.params)
    except click.ClickException as error:
        raise InputError(error.format_message()) from None
