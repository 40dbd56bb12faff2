"""What the server needs from a gRPC transport."""

import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from picker.errors import InputError
from picker.extproc.names import OWN_ENVOY_HEALTH, SERVICE
from picker.extproc.tls import CertificateFiles

READINESS_NAMES = ("", "readiness", "inference-extension", SERVICE)
LIVENESS_NAMES = ("liveness", OWN_ENVOY_HEALTH)
LOCAL_SOCKET_MODE = 0o666


class Transport(Protocol):
    @property
    def open_streams(self) -> int: ...

    @property
    def idle_s(self) -> float: ...

    async def start(
        self, address: str, health_address: str, certificates: CertificateFiles | None
    ) -> None: ...

    async def listen_locally(self, path: Path) -> None:
        """Also serves, without TLS and throughout a drain, on a Unix socket."""

    async def set_health(self, names: Iterable[str], serving: bool) -> None:
        """What gRPC health checks of these service names are answered."""

    async def refuse_new_streams(self, grace_s: float) -> None:
        """Returns once the open ones have ended, or have had this long."""

    async def stop(self) -> None: ...


def local_socket(path: Path) -> socket.socket:
    """Bound in place of a stale one, and open to all: its folder guards it."""
    bound = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        bound.bind(str(path))
        path.chmod(LOCAL_SOCKET_MODE)
    except OSError as error:
        bound.close()
        raise InputError(f"cannot listen on {path}: {error.strerror or error}") from None
    return bound
