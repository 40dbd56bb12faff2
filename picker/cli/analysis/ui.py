"""`picker ui`."""

import os
import socket
from pathlib import Path
from typing import Any

import click
from aiohttp import web

from picker.analysis.pages import build_app
from picker.analysis.report import Options
from picker.cli.analysis.report import read_report, report
from picker.cli.options import PATH, assumption_options
from picker.errors import InputError

_LOOPBACK = "127.0.0.1"
_REPORT_FLAGS = ("baseline", "by", "ttft_slo_s", "tpot_slo_s", "gpu", "model_size", "workload")


@click.command(params=[each for each in report.params if each.name in _REPORT_FLAGS])
@click.argument("log_dir", type=PATH, required=False)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8765,
    show_default=True,
    help="On loopback. With 0, any free port.",
)
@assumption_options()
def ui(log_dir: Path | None, port: int, **flags: Any) -> None:
    """Serve the calculator and report pages on loopback.

    With LOG_DIR, the log is read once at the start, and its values stand beside the assumed ones.
    The flags that `picker report` has too apply to that log.
    """
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port} ({cause}); choose another --port") from None
    with listener:
        options = Options(**flags)
        result = read_report([log_dir], options) if log_dir else None
        greeting = f"Open http://{_LOOPBACK}:{listener.getsockname()[1]}/ (Ctrl-C stops it)"
        app = build_app(options.assumptions, result)
        web.run_app(app, sock=listener, access_log=None, print=lambda _: click.echo(greeting))
