from typing import Any

import click

from picker.cli.help import Command
from picker.cli.settings import SECTIONS, read_settings, settings_options
from picker.envoy import EnvoyFolder, check_api_keys, render_envoy_config, takers
from picker.errors import InputError
from picker.server import written_pool


@click.command(
    "envoy-config",
    cls=Command,
    example="picker envoy-config --endpoints 10.0.0.4:8000 --envoy-dir envoy > envoy.yaml",
    sections=SECTIONS,
)
@settings_options
def envoy_config(**options: Any) -> None:
    """Print the built-in Envoy's config, to run that Envoy yourself.

    It takes the flags of `serve`. Without --listen, Envoy listens on 127.0.0.1:8080. Give both
    commands the same --envoy-dir, and the picker keeps Envoy's pods, keys and certificate
    up to date.
    """
    settings = read_settings(options)
    if settings.workers > 1:
        raise InputError("--workers is for the Envoy that `serve --listen` runs itself")
    settings.require_tenants()
    check_api_keys(for_envoy := settings.for_envoy())
    listen = settings.listen_address or ("127.0.0.1", 8080)
    pods = takers(written_pool(settings) or {})
    folder = EnvoyFolder(settings.envoy_dir, for_envoy) if settings.envoy_dir else None
    click.echo(render_envoy_config(for_envoy, listen, pods, folder), nl=False)
