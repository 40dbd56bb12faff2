"""`picker`."""

import click

from picker import __version__
from picker.cli.run import lazy_group, run_command

_LIVE = ("serve", "doctor", "envoy-config", "explain")
_OFFLINE = ("report", "simulate", "sweep", "savings", "affinity", "budget", "ui")
_MODULES = {name: f"picker.cli.{name.replace('-', '_')}" for name in _LIVE}
_MODULES |= {name: f"picker.cli.analysis.{name}" for name in _OFFLINE}


@click.group(cls=lazy_group(_MODULES), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def picker() -> None:
    """Routes each LLM request to the vLLM pod that already holds its prefix."""


def main() -> None:
    run_command(picker, "picker")
