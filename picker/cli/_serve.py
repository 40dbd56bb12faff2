import logging
import os
from typing import Any

import click

from picker.cli._settings import settings_options
from picker.server._settings import Settings


@click.command()
@settings_options
def serve(**options: Any) -> None:
    """Run the picker and, with --listen, Envoy in front of it."""
    settings = Settings(**options)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("picker").setLevel(logging.INFO)
    # Read as gRPC loads. Our children only ever exec, so its fork handlers would just be noise.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

    import uvloop

    from picker.server._service import serve as run_service

    uvloop.run(run_service(settings))
