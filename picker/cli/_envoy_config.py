from typing import Any

import click

from picker.cli._settings import read_settings, settings_options
from picker.server._envoy_config import render_envoy_config
from picker.server._membership import written_pool


@click.command("envoy-config")
@settings_options
def envoy_config(**options: Any) -> None:
    """Print the Envoy config that `serve --listen` runs.

    It takes the flags of `serve`. Without --listen, Envoy listens on 127.0.0.1:8080.
    """
    settings = read_settings(options)
    listen = settings.listen_address or ("127.0.0.1", 8080)
    pods = tuple(written_pool(settings) or ())
    click.echo(render_envoy_config(settings, listen, pods), nl=False)
