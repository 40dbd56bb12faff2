"""The config of the Envoy that we run in front of the picker."""

from collections.abc import Sequence
from typing import Any

import yaml

from picker._errors import InputError
from picker.extproc._names import (
    DESTINATION,
    GATEWAY_HEADERS,
    LB_NAMESPACE,
    ROUTING_HEADERS,
    UPSTREAM_ADDRESS,
)
from picker.fleet._endpoints import host_of
from picker.server._settings import Settings, dialable

# Inference only: not a pod's metrics, cache reset, adapter loading, profiling or sleep routes.
_INFERENCE_PATHS = (
    "/v1/(completions|chat/completions|embeddings|messages|messages/count_tokens|realtime)/?",
    "/v1/(responses|models|audio)(/.*)?",
    "(/v1|/v2)?/(rerank|score|embed|classify|pooling)",
    "/(tokenize|detokenize|invocations|health|ping|version)",
)
# Envoy's default of 1,024 would fail a fleet's worth of slow streams.
_MAX_OPEN_REQUESTS = 1_000_000
_NOT_FOUND = '{"error":{"message":"Not an inference route.","type":"not_found","code":404}}'
# Even in observability mode, Envoy would stall a large request while the picker is stuck. Without
# that, it holds each request's copy until a few seconds after the request has ended.
_NO_BACK_PRESSURE = {
    "layers": [
        {
            "name": "shadow",
            "static_layer": {"envoy.reloadable_features.grpc_side_stream_flow_control": False},
        }
    ]
}

_Config = dict[str, Any]


def render_envoy_config(
    settings: Settings, listen: tuple[str, int], pods: Sequence[str] = ()
) -> str:
    """Only shadow mode needs `pods`: there Envoy is the balancer."""
    return yaml.safe_dump(_envoy_config(settings, listen, pods), sort_keys=False, width=200)


def _envoy_config(settings: Settings, listen: tuple[str, int], pods: Sequence[str]) -> _Config:
    listener = {
        "name": "clients",
        "address": _address(*listen),
        # With reuse, a second Envoy would start without complaint and take half the clients.
        "enable_reuse_port": False,
        "filter_chains": [{"filters": [_connection_manager(settings)]}],
    }
    if listen[0] == "::":
        listener["address"] = {"socket_address": {**_socket(*listen), "ipv4_compat": True}}
    return {
        **({"layered_runtime": _NO_BACK_PRESSURE} if settings.shadow else {}),
        "static_resources": {
            "listeners": [listener],
            "clusters": [_picker_cluster(settings), _pods_cluster(settings, pods)],
        },
        "overload_manager": {
            "resource_monitors": [
                _extension(
                    "envoy.resource_monitors.global_downstream_max_connections",
                    "resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig",
                    max_active_downstream_connections=_MAX_OPEN_REQUESTS,
                )
            ]
        },
    }


def _connection_manager(settings: Settings) -> _Config:
    return _extension(
        "envoy.filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="clients",
        # Routes are matched on the path as a pod would read it.
        normalize_path=True,
        merge_slashes=True,
        path_with_escaped_slashes_action="UNESCAPE_AND_FORWARD",
        # Every client is external, so Envoy ignores the x-envoy-* headers that it sends.
        use_remote_address=True,
        preserve_external_request_id=True,
        http_protocol_options={
            # nginx speaks HTTP/1.0 to its upstreams unless told otherwise.
            "accept_http_10": True,
            "default_host_for_http_10": "picker",
            # Apache's Java client offers this upgrade unasked, and Envoy would answer 403.
            "ignore_http_11_upgrade": [{"prefix": "TLS/"}],
        },
        request_headers_timeout="60s",
        # An unstreamed answer is silent until it is whole.
        stream_idle_timeout="3600s",
        # After the default of 1 s, a client that paused and asked to close would lose the rest.
        delayed_close_timeout="60s",
        upgrade_configs=[{"upgrade_type": "websocket"}],
        early_header_mutation_extensions=[_header_removal(settings)],
        route_config={"virtual_hosts": [{"name": "pool", "domains": ["*"], "routes": _routes()}]},
        http_filters=[
            _watching_filter() if settings.shadow else _picker_filter(),
            _extension(
                "envoy.filters.http.router",
                "filters.http.router.v3.Router",
                suppress_envoy_headers=True,
            ),
        ],
    )


def _header_removal(settings: Settings) -> _Config:
    untrusted = () if settings.trust_client_headers else GATEWAY_HEADERS
    # With no other gateway in front, naming a tenant header can only mean that clients send it.
    kept = (settings.tenant_header or "").lower()
    removed = [*ROUTING_HEADERS, *(name for name in untrusted if name != kept)]
    return _extension(
        "envoy.http.early_header_mutation.header_mutation",
        "http.early_header_mutation.header_mutation.v3.HeaderMutation",
        mutations=[{"remove": name} for name in removed],
    )


def _routes() -> list[_Config]:
    inference = [
        {"match": {"safe_regex": {"regex": path}}, "route": {"cluster": "pods", "timeout": "0s"}}
        for path in _INFERENCE_PATHS
    ]
    anything_else = {
        "match": {"prefix": "/"},
        "direct_response": {"status": 404, "body": {"inline_string": _NOT_FOUND}},
        "typed_per_filter_config": {
            "envoy.filters.http.ext_proc": _typed(
                "filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True
            )
        },
    }
    return [*inference, anything_else]


def _picker_filter() -> _Config:
    return _extension(
        "envoy.filters.http.ext_proc",
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": "picker"}},
        processing_mode={
            "request_header_mode": "SEND",
            "request_body_mode": "FULL_DUPLEX_STREAMED",
            "request_trailer_mode": "SEND",
            "response_header_mode": "SEND",
            "response_body_mode": "FULL_DUPLEX_STREAMED",
            "response_trailer_mode": "SEND",
        },
        # The default of 200 ms would fail requests whenever the picker is briefly busy.
        message_timeout="60s",
        allow_content_length_header=True,
        status_on_error={"code": "ServiceUnavailable"},
        metadata_options={"receiving_namespaces": {"untyped": [LB_NAMESPACE]}},
    )


def _watching_filter() -> _Config:
    return _extension(
        "envoy.filters.http.ext_proc",
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": "picker"}},
        observability_mode=True,
        failure_mode_allow=True,
        processing_mode={
            "request_header_mode": "SEND",
            "request_body_mode": "STREAMED",
            "request_trailer_mode": "SEND",
            "response_header_mode": "SEND",
            "response_body_mode": "STREAMED",
            "response_trailer_mode": "SEND",
        },
        response_attributes=[UPSTREAM_ADDRESS],
    )


def _picker_cluster(settings: Settings) -> _Config:
    if settings.client_ca_file:
        raise InputError("--client-ca-file is for a gateway: our own Envoy has no certificate")
    cluster = _cluster("picker", "STATIC", explicit_http_config={"http2_protocol_options": {}})
    cluster |= _members("picker", [(dialable(settings.bind_host), settings.grpc_port)])
    return cluster | _tls(alpn_protocols=["h2"]) if settings.secure_serving else cluster


def _pods_cluster(settings: Settings, pods: Sequence[str]) -> _Config:
    cluster = _cluster(
        "pods",
        "STATIC" if settings.shadow else "ORIGINAL_DST",
        explicit_http_config={"http_protocol_options": {}},
        # vLLM closes an idle connection after 5 s, and a request sent just then would be lost.
        common_http_protocol_options={"idle_timeout": "4s"},
    )
    if settings.pod_ca_file:
        cluster |= _tls(validation_context={"trusted_ca": {"filename": str(settings.pod_ca_file)}})
    elif settings.pod_tls:
        cluster |= _tls()
    if settings.shadow:
        if not pods:
            raise InputError("with --shadow our Envoy is the balancer, and needs --endpoints")
        members = [(host_of(pod), int(pod.rpartition(":")[2])) for pod in pods]
        return cluster | {"lb_policy": "ROUND_ROBIN"} | _members("pods", members)
    return cluster | {
        "lb_policy": "CLUSTER_PROVIDED",
        "cleanup_interval": "3600s",
        # From metadata, which only the picker can write, and not from the header.
        "original_dst_lb_config": {
            "metadata_key": {"key": LB_NAMESPACE, "path": [{"key": DESTINATION}]}
        },
    }


def _members(cluster: str, addresses: list[tuple[str, int]]) -> _Config:
    members = [{"endpoint": {"address": _address(*each)}} for each in addresses]
    return {"load_assignment": {"cluster_name": cluster, "endpoints": [{"lb_endpoints": members}]}}


def _tls(**context: object) -> _Config:
    kind = "transport_sockets.tls.v3.UpstreamTlsContext"
    socket = _extension("envoy.transport_sockets.tls", kind, common_tls_context=context)
    return {"transport_socket": socket}


def _cluster(name: str, kind: str, **http_options: object) -> _Config:
    options = "upstreams.http.v3.HttpProtocolOptions"
    limits = ("max_connections", "max_pending_requests", "max_requests")
    return {
        "name": name,
        "type": kind,
        "connect_timeout": "5s",
        "circuit_breakers": {"thresholds": [dict.fromkeys(limits, _MAX_OPEN_REQUESTS)]},
        "typed_extension_protocol_options": {
            f"envoy.extensions.{options}": _typed(options, **http_options)
        },
    }


def _extension(name: str, kind: str, **fields: object) -> _Config:
    return {"name": name, "typed_config": _typed(kind, **fields)}


def _typed(kind: str, **fields: object) -> _Config:
    return {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **fields}


def _address(host: str, port: int) -> _Config:
    return {"socket_address": _socket(host, port)}


def _socket(host: str, port: int) -> _Config:
    return {"address": host, "port_value": port}
