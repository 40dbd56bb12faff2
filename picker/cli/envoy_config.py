from typing import Any

import click

from picker.cli.settings import read_settings, settings_options
from picker.envoy.config import render_envoy_config
from picker.envoy.folder import EnvoyFolder, takers
from picker.envoy.routes import check_api_keys
from picker.server.membership import written_pool


@click.command("envoy-config")
@settings_options
def envoy_config(**options: Any) -> None:
    """Print the Envoy config that `serve --listen` runs.

    It takes the flags of `serve`. Without --listen, Envoy listens on 127.0.0.1:8080. Give both
    commands the same --envoy-dir, and the picker keeps Envoy's pods, keys and certificate
    up to date.
    """
    settings = read_settings(options)
    settings.require_tenants()
    check_api_keys(settings)
    listen = settings.listen_address or ("127.0.0.1", 8080)
    pods = takers(written_pool(settings) or {})
    folder = EnvoyFolder(settings.envoy_dir, settings) if settings.envoy_dir else None
    click.echo(render_envoy_config(settings, listen, pods, folder), nl=False)
