"""Our picker with no Envoy of its own, as one or more replicas behind the gateway."""

import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from loadgen._stack import HOST, free_ports
from loadgen.bench._gateway import Gateway, running_gateway
from loadgen.bench._peer_process import running_program


@dataclass(frozen=True, slots=True)
class Replica:
    pid: int
    log_dir: Path


@contextmanager
def running_behind_gateway(
    folder: Path, flags: Sequence[str], count: int = 1, environment: Sequence[str] = ()
) -> Iterator[tuple[Gateway, list[Replica]]]:
    """`flags` are those of `picker serve`, and must name the pool. `environment` has NAME=VALUE."""
    secret = folder / "secret"
    secret.touch(mode=0o600)
    secret.write_text(secrets.token_hex(32))
    ports = free_ports(4 * count)
    grpc, health, metrics, peer = (ports[start::4] for start in range(4))
    peers = ",".join(f"{HOST}:{port}" for port in peer)
    replicas = []
    with ExitStack() as running:
        for index in range(count):
            log_dir = folder / f"decisions-{index}"
            command = [
                *(*environment, sys.executable, "-P", "-m", "picker", "serve"),
                *(f"--grpc-port={grpc[index]}", f"--grpc-health-port={health[index]}"),
                *(f"--metrics-port={metrics[index]}", f"--secret-file={secret}"),
                *([f"--peer-port={peer[index]}", f"--peers={peers}"] if count > 1 else []),
                *(f"--decision-log={log_dir}", *flags),
            ]
            ready = (metrics[index], "/readyz")
            started = running_program(f"picker-{index}", command, folder, ready=ready, settle_s=0)
            replicas.append(Replica(running.enter_context(started), log_dir))
        yield running.enter_context(running_gateway(grpc, folder)), replicas
