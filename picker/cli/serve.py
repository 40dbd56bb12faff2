import os
from functools import partial
from typing import Any

import click

from picker.analysis.calculators import DEFAULTS, parse_assumptions
from picker.cli.options import read_file
from picker.cli.settings import CONFIG_PATH, read_settings, settings_options
from picker.errors import InputError
from picker.server import Settings, start_logging

_ARGUMENTS = "picker.arguments"


class _RememberingCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)


@click.command(cls=_RememberingCommand)
@settings_options
@click.option(
    "--replace", is_flag=True, help="Take over from the picker that has this --listen, if any."
)
def serve(replace: bool, **options: Any) -> None:
    """Run the picker and, with --listen, Envoy in front of it."""
    start_logging()
    settings = read_settings(options)
    if replace and not settings.listen:
        raise InputError("--replace needs --listen")
    saved = settings.assumptions
    assumptions = read_file(saved, parse_assumptions) if saved else DEFAULTS
    # Read as gRPC loads. Our children only ever exec, so its fork handlers would just be noise.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

    import uvloop

    from picker.server import ConfigFile, LiveConfig, serve_with_workers
    from picker.server import serve as run_service

    meta = click.get_current_context().meta
    reread = partial(_reread, meta[_ARGUMENTS])
    file = ConfigFile(meta[CONFIG_PATH], reread) if CONFIG_PATH in meta else None
    if settings.listen:
        serve_with_workers(settings, file, assumptions, replace=replace)
    else:
        uvloop.run(run_service(LiveConfig(settings, file), assumptions))


def _reread(arguments: list[str]) -> Settings:
    try:
        with serve.make_context("serve", list(arguments)) as context:
            del context.params["replace"]
            return read_settings(context.params)
    except click.ClickException as error:
        raise InputError(error.format_message()) from None
