"""Envoy as a child process, and the gateway: ext-proc over TLS, in full duplex both ways."""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from loadgen.stack.processes import HOST, free_ports, running_program
from picker.envoy import (
    Config,
    address,
    assignment,
    extension,
    find_envoy,
    render_envoy_config,
    typed,
)
from picker.extproc import DESTINATION
from picker.server import Settings

_ALIVE_PATH = "/gateway-alive"
_MAX_OPEN_REQUESTS = 40_000
_SUBSET_NAMESPACE = "envoy.lb.subset_hint"
# Takes the pod's address off the front of the path, and gives it to the picker as its only choice.
_PIN_TO_POD = f"""
function envoy_on_request(handle)
  local pod, path = handle:headers():get(":path"):match("^/([^/]+)(/.*)$")
  handle:headers():replace(":path", path)
  local metadata = handle:streamInfo():dynamicMetadata()
  metadata:set("{_SUBSET_NAMESPACE}", "x-gateway-destination-endpoint-subset", {{pod}})
end
"""


@dataclass(frozen=True, slots=True)
class Gateway:
    pid: int
    port: int
    pinning_port: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def url_pinned_to(self, pod: str) -> str:
        """A way in that leaves the picker no choice of pod, by the protocol's subset hint."""
        return f"http://{HOST}:{self.pinning_port}/{pod}"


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
    port, pinning_port = free_ports(2)
    config = json.dumps(_config(port, pinning_port, grpc_ports))
    with running_envoy("gateway", config, folder, ready=(port, _ALIVE_PATH)) as pid:
        yield Gateway(pid, port, pinning_port)


@contextmanager
def running_bare_envoy(pods: Sequence[str], folder: Path) -> Iterator[tuple[list[str], int]]:
    """Envoy with no filter and no picker. Yields a URL for each pod, and its process id."""
    ports = free_ports(len(pods))
    config = json.dumps(_bare_config(dict(zip(ports, pods, strict=True))))
    with running_envoy("envoy", config, folder, ready=(ports[-1], "/health")) as pid:
        yield [f"http://{HOST}:{port}" for port in ports], pid


def _bare_config(pod_by_port: dict[int, str]) -> Config:
    """The config of `picker serve --listen`, cut down, so that the two are tuned alike."""
    listeners, clusters = [], []
    for port, pod in pod_by_port.items():
        name = f"pod-{port}"
        ours = yaml.safe_load(render_envoy_config(Settings().for_envoy(), (HOST, port), [pod]))
        (listener,) = ours["static_resources"]["listeners"]
        manager = listener["filter_chains"][0]["filters"][0]["typed_config"]
        for key in ("upgrade_configs", "early_header_mutation_extensions", "local_reply_config"):
            manager.pop(key, None)
        del manager["http_filters"][:-1]  # the last is Envoy's router
        manager["route_config"] = _route_table(_route_to(name))
        listeners.append(listener | {"name": name})
        (pool,) = [each for each in ours["static_resources"]["clusters"] if each["name"] == "pods"]
        pool.pop("outlier_detection", None)
        clusters.append(pool | {"name": name})
    return {
        **ours,
        "static_resources": {"listeners": listeners, "clusters": clusters},
        # Nothing reads its stats, so it spends no time on them.
        "stats_config": {"stats_matcher": {"reject_all": True}},
        "stats_flush_on_admin": True,
    }


def _route_table(*routes: Config) -> Config:
    return {"virtual_hosts": [{"name": "pool", "domains": ["*"], "routes": routes}]}


def _route_to(cluster: str) -> Config:
    return {"match": {"prefix": "/"}, "route": {"cluster": cluster, "timeout": "0s"}}


def _config(port: int, pinning_port: int, grpc_ports: Sequence[int]) -> Config:
    listeners = [
        {
            "address": address(HOST, each),
            "filter_chains": [{"filters": [_connection_manager(pins=each == pinning_port)]}],
        }
        for each in (port, pinning_port)
    ]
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
    return {"static_resources": {"listeners": listeners, "clusters": [pickers, pods]}}


def _connection_manager(*, pins: bool) -> Config:
    ext_proc = "envoy.filters.http.ext_proc"
    routes = [
        {
            "match": {"path": _ALIVE_PATH},
            "direct_response": {"status": 200},
            "typed_per_filter_config": {
                ext_proc: typed("filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True)
            },
        },
        _route_to("pods"),
    ]
    pin = extension(
        "pin_to_pod", "filters.http.lua.v3.Lua", default_source_code={"inline_string": _PIN_TO_POD}
    )
    forwarding = {"metadata_options": {"forwarding_namespaces": {"untyped": [_SUBSET_NAMESPACE]}}}
    modes = {"header": "SEND", "body": "FULL_DUPLEX_STREAMED", "trailer": "SEND"}
    return extension(
        "envoy.filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="clients",
        route_config=_route_table(*routes),
        http_filters=[
            *([pin] if pins else []),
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
                **(forwarding if pins else {}),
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
