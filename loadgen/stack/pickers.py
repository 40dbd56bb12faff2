"""`picker serve` as child processes: one with its own Envoy, or several replicas."""

import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from loadgen.stack.envoy import Gateway, running_gateway
from loadgen.stack.pods import Pods, running_pods
from loadgen.stack.processes import (
    HOST,
    free_ports,
    http_status,
    running_module,
    running_program,
    running_together,
    scratch_folder,
    wait_until,
)


class Slot(NamedTuple):
    """One replica's ports."""

    listen: int
    grpc: int
    health: int
    metrics: int
    peer: int


class ReplicaSlots:
    """The ports, secret and decision log with which replicas run on one machine."""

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

    def command(self, slot: Slot, envoy_flags: Sequence[str] | None = None) -> list[str]:
        """A replica's module and flags. By default it runs its own Envoy."""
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
        return ["picker", "serve", *flags, *self._flags]

    def running(
        self, slot: Slot, envoy_flags: Sequence[str] | None = None
    ) -> AbstractContextManager[subprocess.Popen[bytes]]:
        """Starts a replica, and does not wait for it."""
        return running_module(self.command(slot, envoy_flags), self.output(slot))

    def wait_until_ready(self, slot: Slot, process: subprocess.Popen[bytes]) -> None:
        def is_ready() -> bool:
            return http_status(slot.metrics, "/readyz") == 200

        wait_until(is_ready, process, "the picker", self.output(slot))

    def output(self, slot: Slot) -> Path:
        return self._folder / f"picker-{slot.listen}.out"


@dataclass(frozen=True, slots=True)
class Picker:
    pid: int
    url: str  # Envoy's
    metrics_url: str
    log_dir: Path  # the decision log
    output: Path  # what the picker and Envoy print


@contextmanager
def running_stack(
    pods: int, pod_flags: Sequence[str] = (), picker_flags: Sequence[str] = ()
) -> Iterator[tuple[Pods, Picker]]:
    """Pods, and one picker before them. Everything that they write is deleted on the way out."""
    with (
        scratch_folder() as folder,
        running_pods(folder, pods, pod_flags) as fleet,
        running_picker(folder, [*fleet.picker_flags, *picker_flags]) as picker,
    ):
        yield fleet, picker


@contextmanager
def running_picker(folder: Path, flags: Sequence[str]) -> Iterator[Picker]:
    """One picker with its own Envoy. `flags` are those of `picker serve`, and name the pool."""
    slots = ReplicaSlots(folder, 1, flags, linked=False)
    (slot,) = slots.slots
    with slots.running(slot) as process:
        slots.wait_until_ready(slot, process)
        url, metrics_url = f"http://{HOST}:{slot.listen}", f"http://{HOST}:{slot.metrics}/metrics"
        yield Picker(process.pid, url, metrics_url, slots.log_dir, slots.output(slot))


@contextmanager
def running_behind_gateway(
    slots: ReplicaSlots, folder: Path, environment: Sequence[str] = ()
) -> Iterator[tuple[Gateway, list[int]]]:
    """A replica in each slot, with no Envoy of its own. Also yields their process ids.

    `environment` has NAME=VALUE. With PYTHONPATH, it can choose another checkout's picker.
    """

    def replica(slot: Slot) -> AbstractContextManager[int]:
        command = [*environment, sys.executable, "-P", "-m", *slots.command(slot, [])]
        name, ready = f"picker-{slot.listen}", (slot.metrics, "/readyz")
        return running_program(name, command, folder, ready=ready, settle_s=0)

    with (
        running_together([replica(slot) for slot in slots.slots]) as pids,
        running_gateway([slot.grpc for slot in slots.slots], folder) as gateway,
    ):
        yield gateway, pids
