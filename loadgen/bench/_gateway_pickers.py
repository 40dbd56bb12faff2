"""Our picker with no Envoy of its own, as one or more replicas behind the gateway."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from loadgen._stack import free_ports, http_status, running_module, wait_until
from loadgen.bench._gateway import Gateway, running_gateway


@dataclass(frozen=True, slots=True)
class Replica:
    pid: int
    log_dir: Path


@contextmanager
def running_behind_gateway(
    folder: Path, flags: Sequence[str], count: int = 1
) -> Iterator[tuple[Gateway, list[Replica]]]:
    """`flags` are those of `picker serve`, and must name the pool."""
    secret = folder / "secret"
    secret.touch(mode=0o600)
    secret.write_text(secrets.token_hex(32))
    ports = free_ports(3 * count)
    grpc, health, metrics = (ports[start::3] for start in range(3))
    replicas = []
    with ExitStack() as running:
        for index in range(count):
            output, log_dir = folder / f"picker-{index}.out", folder / f"decisions-{index}"
            command = [
                *("picker", "serve", f"--grpc-port={grpc[index]}"),
                *(f"--grpc-health-port={health[index]}", f"--metrics-port={metrics[index]}"),
                *(f"--secret-file={secret}", f"--decision-log={log_dir}", *flags),
            ]
            process = running.enter_context(running_module(command, output))
            wait_until(partial(_is_ready, metrics[index]), process, "the picker", output)
            replicas.append(Replica(process.pid, log_dir))
        yield running.enter_context(running_gateway(grpc, folder)), replicas


def _is_ready(metrics_port: int) -> bool:
    return http_status(metrics_port, "/readyz") == 200
