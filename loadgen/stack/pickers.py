"""The ports and the secret with which several picker replicas run on one machine."""

import secrets
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from loadgen._stack import HOST, free_ports, http_status, running_module, wait_until


class Slot(NamedTuple):
    """One replica's ports."""

    listen: int
    grpc: int
    health: int
    metrics: int
    peer: int


class ReplicaSlots:
    def __init__(self, folder: Path, count: int, flags: Sequence[str], *, linked: bool) -> None:
        """`flags` are those of `picker serve`, and must name the pool."""
        width = len(Slot._fields)
        ports = free_ports(width * count)
        self.slots = [Slot(*ports[i : i + width]) for i in range(0, len(ports), width)]
        self.log_dir = folder / "decisions"
        self._folder, self._flags, self._linked = folder, flags, linked
        self._secret = folder / "secret"
        self._secret.touch(mode=0o600)
        self._secret.write_text(secrets.token_hex(32))

    def running(
        self, slot: Slot, envoy_flags: Sequence[str] | None = None
    ) -> AbstractContextManager[subprocess.Popen[bytes]]:
        """Starts a replica, and does not wait for it. By default it runs its own Envoy."""
        flags = [
            f"--grpc-port={slot.grpc}",
            f"--grpc-health-port={slot.health}",
            f"--metrics-port={slot.metrics}",
            f"--secret-file={self._secret}",
            f"--decision-log={self.log_dir}",
        ]
        flags += [f"--listen={HOST}:{slot.listen}"] if envoy_flags is None else envoy_flags
        if self._linked:
            peers = ",".join(f"{HOST}:{each.peer}" for each in self.slots)
            flags += [f"--peer-port={slot.peer}", f"--peers={peers}"]
        return running_module(["picker", "serve", *flags, *self._flags], self.output(slot))

    def wait_until_ready(self, slot: Slot, process: subprocess.Popen[bytes]) -> None:
        def is_ready() -> bool:
            return http_status(slot.metrics, "/readyz") == 200

        wait_until(is_ready, process, "a replica", self.output(slot))

    def output(self, slot: Slot) -> Path:
        return self._folder / f"picker-{slot.listen}.out"
