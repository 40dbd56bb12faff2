"""Envoy as a child process, and the gateway: ext-proc over TLS, in full duplex both ways."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from loadgen.stack.processes import HOST, free_ports, running_program
from picker.envoy import Config, address, assignment, extension, find_envoy, typed
from picker.extproc import DESTINATION

_ALIVE_PATH = "/gateway-alive"
_MAX_OPEN_REQUESTS = 40_000


@dataclass(frozen=True, slots=True)
class Gateway:
    pid: int
    port: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


def running_envoy(
    name: str, config: str, folder: Path, *, ready: tuple[int, str], settle_s: float = 0
) -> AbstractContextManager[int]:
    """One worker thread on this configuration. The rest is as for `running_program`."""
    flags = ["--disable-hot-restart", "--concurrency", "1", "--log-level", "error"]
    command = [find_envoy(), *flags, "--config-yaml", config]
    return running_program(name, command, folder, ready=ready, settle_s=settle_s)


@contextmanager
def running_gateway(grpc_ports: Sequence[int], folder: Path) -> Iterator[Gateway]:
    """Envoy as inference gateways set it up. Requests go to the pickers on these ports in turn."""
    (port,) = free_ports(1)
    config = json.dumps(_config(port, grpc_ports))
    with running_envoy("gateway", config, folder, ready=(port, _ALIVE_PATH)) as pid:
        yield Gateway(pid, port)


def _config(port: int, grpc_ports: Sequence[int]) -> Config:
    listener = {
        "address": address(HOST, port),
        "filter_chains": [{"filters": [_connection_manager()]}],
    }
    pickers = _cluster("pickers", "STATIC", explicit_http_config={"http2_protocol_options": {}})
    pickers["load_assignment"] = assignment("pickers", [address(HOST, each) for each in grpc_ports])
    pickers["transport_socket"] = extension(
        "envoy.transport_sockets.tls",
        "transport_sockets.tls.v3.UpstreamTlsContext",
        common_tls_context={"alpn_protocols": ["h2"]},
    )
    pods = _cluster("pods", "ORIGINAL_DST", explicit_http_config={"http_protocol_options": {}})
    pods["lb_policy"] = "CLUSTER_PROVIDED"
    pods["cleanup_interval"] = "3600s"
    pods["original_dst_lb_config"] = {"use_http_header": True, "http_header_name": DESTINATION}
    return {"static_resources": {"listeners": [listener], "clusters": [pickers, pods]}}


def _connection_manager() -> Config:
    ext_proc = "envoy.filters.http.ext_proc"
    routes = [
        {
            "match": {"path": _ALIVE_PATH},
            "direct_response": {"status": 200},
            "typed_per_filter_config": {
                ext_proc: typed("filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True)
            },
        },
        {"match": {"prefix": "/"}, "route": {"cluster": "pods", "timeout": "0s"}},
    ]
    modes = {"header": "SEND", "body": "FULL_DUPLEX_STREAMED", "trailer": "SEND"}
    return extension(
        "envoy.filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="clients",
        route_config={"virtual_hosts": [{"name": "pool", "domains": ["*"], "routes": routes}]},
        http_filters=[
            extension(
                ext_proc,
                "filters.http.ext_proc.v3.ExternalProcessor",
                grpc_service={"envoy_grpc": {"cluster_name": "pickers"}},
                processing_mode={
                    f"{side}_{part}_mode": mode
                    for side in ("request", "response")
                    for part, mode in modes.items()
                },
                message_timeout="1000s",
            ),
            extension("envoy.filters.http.router", "filters.http.router.v3.Router"),
        ],
    )


def _cluster(name: str, kind: str, **http_options: object) -> Config:
    options = "upstreams.http.v3.HttpProtocolOptions"
    limits = ("max_connections", "max_pending_requests", "max_requests")
    return {
        "name": name,
        "type": kind,
        "circuit_breakers": {"thresholds": [dict.fromkeys(limits, _MAX_OPEN_REQUESTS)]},
        "typed_extension_protocol_options": {
            f"envoy.extensions.{options}": typed(options, **http_options)
        },
    }
