"""`picker ui`."""

import os
import socket
from pathlib import Path
from typing import Any

import click
from aiohttp import web

from picker.analysis.pages import LiveReport, build_app
from picker.cli.analysis.report import REPORT_SECTIONS, options_from, read_report, report_options
from picker.cli.help import Command
from picker.cli.options import PATH
from picker.errors import InputError

_LOOPBACK = "127.0.0.1"


@click.command(
    cls=Command,
    example="picker ui log",
    sections=REPORT_SECTIONS,
)
@click.argument("log_dir", type=PATH, required=False)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8765,
    show_default=True,
    help="The port on 127.0.0.1. With 0, any free one.",
)
@report_options
def ui(log_dir: Path | None, port: int, **flags: Any) -> None:
    """Serve the calculators and a live report to a browser on this machine.

    With LOG_DIR, the pages follow the log as it grows, and its values stand beside the assumed
    ones. The flags of `picker report` apply to that log.
    """
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port} ({cause}); choose another --port") from None
    with listener:
        options = options_from(**flags)
        log = LiveReport(log_dir, options, first_read=read_report) if log_dir else None
        greeting = f"Open http://{_LOOPBACK}:{listener.getsockname()[1]}/ (Ctrl-C stops it)"
        app = build_app(options, log)
        web.run_app(app, sock=listener, access_log=None, print=lambda _: click.echo(greeting))
