"""Running as a systemd service of `Type=notify`, such as deploy/picker.service.

A restart begins the new main process only once the old one has exited, and a drain can take an
hour. So the main process is a stand-in that only passes signals on. At a restart, which the unit
announces with SIGUSR2, it exits at once. The supervisor serves on until its successor takes over.
"""

import contextlib
import os
import signal
import socket

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def leave_stand_in(*, can_hand_over: bool) -> int | None:
    """Under systemd, returns in a child, with a descriptor that ends when the stand-in does."""
    if "NOTIFY_SOCKET" not in os.environ:
        return None
    watched, held = os.pipe()
    if not (child := os.fork()):
        os.close(held)
        return watched
    for number in _PASSED_ON:
        signal.signal(number, lambda received, _: os.kill(child, received))
    signal.signal(
        signal.SIGUSR2, lambda *_: os._exit(0) if can_hand_over else os.kill(child, signal.SIGTERM)
    )
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


def notify_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
