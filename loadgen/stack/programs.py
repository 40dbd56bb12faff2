"""Runs another project's program as a child that cannot outlive us."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from loadgen._stack import http_status, running_module, wait_until

# Nothing that a peer asks of a simulated pod should go to a proxy or a model hub.
_ENVIRONMENT = ("NO_PROXY=*", "no_proxy=*", "HF_HUB_OFFLINE=1")
# A peer is ready with its first pod. The others are registered and scraped just after.
_SETTLE_S = 1.0


@contextmanager
def running_program(
    name: str,
    command: Sequence[str],
    folder: Path,
    *,
    ready: tuple[int, str],
    settle_s: float = _SETTLE_S,
) -> Iterator[int]:
    """Yields its process id. `ready` is the port and path that answer 200 once it serves."""
    output = folder / f"{name}.out"
    tethered = ["picker.server._tether", str(os.getpid()), "/usr/bin/env", *_ENVIRONMENT, *command]
    with running_module(tethered, output) as process:
        wait_until(lambda: http_status(*ready) == 200, process, name, output)
        time.sleep(settle_s)
        yield process.pid
        process.kill()  # left to itself, it would wait for its connections to drain
