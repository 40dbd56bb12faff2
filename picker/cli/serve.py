import os
from functools import partial
from typing import Any

import click

from picker.analysis.calculators import DEFAULTS, parse_assumptions
from picker.cli.help import Command
from picker.cli.options import read_file
from picker.cli.settings import CONFIG_PATH, SECTIONS, read_settings, settings_options
from picker.errors import InputError
from picker.server import Settings, start_logging

_ARGUMENTS = "picker.arguments"


class _RememberingCommand(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)


@click.command(
    cls=_RememberingCommand,
    example="picker serve --endpoints 10.0.0.4:8000,10.0.0.5:8000 --listen 127.0.0.1:8080\n"
    "picker serve --config picker.yaml",
    sections=SECTIONS,
)
@settings_options
@click.option(
    "--replace",
    is_flag=True,
    help="Take over from a running picker with the same --listen, refusing no connection.",
)
def serve(replace: bool, **options: Any) -> None:
    """Route requests, behind your gateway or with a built-in Envoy.

    A pod is one vLLM or SGLang server. Name the pods in one of the ways below. Without --listen,
    the picker is only an ext-proc service, which your gateway asks where to send each request.
    """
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
