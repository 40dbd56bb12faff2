"""llm-d's endpoint picker, behind the gateway."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loadgen.peers.network import is_isolated
from loadgen.stack import Gateway, free_ports, running_gateway, running_program
from picker.errors import InputError

# The plugins that schedule, with their weights. Every parameter keeps llm-d's default.
SETUPS: dict[str, dict[str, int | None]] = {
    # What its chart installs.
    "llm-d": {"queue-scorer": 2, "kv-cache-utilization-scorer": 2, "prefix-cache-scorer": 3},
    # What its "optimized baseline" guide recommends.
    "llm-d-tokens": {"prefix-cache-affinity-filter": None, "token-load-scorer": None},
}
_PRODUCERS = {
    "llm-d": [],
    "llm-d-tokens": ["approx-prefix-cache-producer", "inflight-load-producer"],
}
# Its default periods. On a slower clock, it must not be charged for more scrapes in each request.
_TIMERS_S = {"refresh-metrics-interval": 0.05, "metrics-staleness-threshold": 2.0}


@contextmanager
def running_llm_d(
    program: Path, setup: str, endpoints: Sequence[str], folder: Path, slowdown: float = 1.0
) -> Iterator[tuple[Gateway, int]]:
    """Also yields the picker's process id. `slowdown` multiplies its timers' periods."""
    if not is_isolated():
        raise InputError("llm-d's picker listens on every interface: it needs a network namespace")
    pool_file, config_file = folder / "endpoints.json", folder / "llm-d.json"
    pool_file.write_text(json.dumps(_pool(endpoints)))
    config_file.write_text(json.dumps(_config(setup, pool_file)))
    grpc_port, health_port, metrics_port = free_ports(3)
    command = [
        str(program),
        *("--pool-name=epp", f"--config-file={config_file}"),
        *(f"--grpc-port={grpc_port}", f"--grpc-health-port={health_port}"),
        *(f"--metrics-port={metrics_port}", "--metrics-endpoint-auth=false"),
        *("--tracing=false", "--enable-pprof=false", "--v=0"),
        *(f"--{flag}={default_s * slowdown:f}s" for flag, default_s in _TIMERS_S.items()),
    ]
    with (
        running_gateway([grpc_port], folder) as gateway,
        # Asked through Envoy: its other ports answer seconds before it has made its TLS key.
        running_program(setup, command, folder, ready=(gateway.port, "/v1/models")) as pid,
    ):
        yield gateway, pid


def _pool(endpoints: Sequence[str]) -> dict[str, Any]:
    addresses = [endpoint.split(":") for endpoint in endpoints]
    pods = [
        {"name": f"pod-{number}", "address": host, "port": port}
        for number, (host, port) in enumerate(addresses)
    ]
    return {"endpoints": pods}


def _config(setup: str, pool_file: Path) -> dict[str, Any]:
    discovery = {"type": "file-discovery", "parameters": {"path": str(pool_file)}}
    profile = [
        {"pluginRef": plugin} | ({"weight": weight} if weight else {})
        for plugin, weight in SETUPS[setup].items()
    ]
    return {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": [discovery, *({"type": name} for name in [*_PRODUCERS[setup], *SETUPS[setup]])],
        "schedulingProfiles": [{"name": "default", "plugins": profile}],
        "dataLayer": {"discovery": {"pluginRef": "file-discovery"}},
    }
