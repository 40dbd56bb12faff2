import logging
import os
from typing import Any

import click

from picker.calculators._assumptions import DEFAULTS
from picker.calculators._saved import parse_assumptions
from picker.cli._calculator_options import read_file
from picker.cli._settings import read_settings, settings_options


@click.command()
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

    from picker.server._service import serve as run_service

    uvloop.run(run_service(settings, assumptions))
