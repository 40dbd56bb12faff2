"""The config of the Envoy that we run in front of the picker."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from picker.engines import PRIORITY_HEADERS, STEERING_FIELDS
from picker.envoy.clusters import clusters
from picker.envoy.folder import EnvoyFolder, certificate
from picker.envoy.port import SHARED_PORT
from picker.envoy.replies import local_replies
from picker.envoy.routes import (
    API_KEY_FILTER,
    PICKER_FILTER,
    POD_KEY_FILTER,
    REPORTS_FILTER,
    route_table,
)
from picker.envoy.settings import EnvoySettings
from picker.envoy.shapes import MAX_OPEN_REQUESTS, Config, address, extension, watched
from picker.extproc import (
    CLIENT,
    GATEWAY_HEADERS,
    MAX_WAIT_S,
    OWN_NAMESPACE,
    REPORT_PATH,
    ROUTE_NAME,
    ROUTING_HEADERS,
    UPSTREAM_ADDRESS,
)

# How long a request waits for each of the picker's two answers, unless the picker asks for more.
_PICK_TIMEOUT = "0.7s"
_ISOLATED_PICK_TIMEOUT = "3s"  # Giving up then means refusing the request.
# Envoy's default of 100 would fail requests that it had let in, once it and we have added ours.
_MAX_HEADERS = 1000
_HEAP = "envoy.resource_monitors.fixed_heap"
# Uploads that were let in can still grow. Only closing their connections stops them.
_HARD_LIMIT = 1.2
_RUNTIME = {
    # Otherwise a picker that reads slowly would pause the requests and responses that it is shown.
    "envoy.reloadable_features.grpc_side_stream_flow_control": False,
    "re2.max_program_size.error_level": 1000,
}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def render_envoy_config(
    settings: EnvoySettings,
    listen: tuple[str, int],
    pods: Sequence[str] = (),
    folder: EnvoyFolder | None = None,
    *,
    shares_port: bool = False,
) -> str:
    """Envoy balances over `pods` while the picker is away, and by default in shadow mode.

    Given a folder that it shares with the picker, it finds there the picker, those pods, its routes
    and its certificate, and follows their changes. With `shares_port`, a successor can listen too.
    """
    config = {
        "layered_runtime": {"layers": [{"name": "picker", "static_layer": _RUNTIME}]},
        "node": {"id": "picker", "cluster": "picker"},
        "static_resources": {
            "listeners": [
                _listener(settings, listen, folder) | (SHARED_PORT if shares_port else {})
            ],
            "clusters": clusters(settings, pods, folder),
        },
        "overload_manager": _overload_manager(settings),
    }
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, width=200)


def _listener(
    settings: EnvoySettings, listen: tuple[str, int], folder: EnvoyFolder | None
) -> Config:
    chain: Config = {"filters": [_connection_manager(settings, folder)]}
    if settings.listen_cert_path:
        chain["transport_socket"] = _tls(settings.listen_cert_path, folder)
    listener: Config = {
        "name": "clients",
        "address": address(*listen),
        # With reuse, a second Envoy would start without complaint and take half the clients.
        "enable_reuse_port": False,
        "filter_chains": [chain],
    }
    if listen[0] == "::":
        listener["address"]["socket_address"]["ipv4_compat"] = True
    return listener


def _tls(cert_path: Path, folder: EnvoyFolder | None) -> Config:
    context: Config = {"alpn_protocols": ["h2", "http/1.1"]}
    if folder:
        secret = {"name": "clients", "sds_config": watched(folder.certificate_file)}
        context["tls_certificate_sds_secret_configs"] = [secret]
    else:
        context["tls_certificates"] = [certificate(cert_path)]
    kind = "transport_sockets.tls.v3.DownstreamTlsContext"
    return extension("envoy.transport_sockets.tls", kind, common_tls_context=context)


def _connection_manager(settings: EnvoySettings, folder: EnvoyFolder | None) -> Config:
    router = extension(
        "envoy.filters.http.router",
        "filters.http.router.v3.Router",
        suppress_envoy_headers=True,
        dynamic_stats=False,
    )
    # The route table turns these two on, where they apply.
    api_key = extension(API_KEY_FILTER, "filters.http.api_key_auth.v3.ApiKeyAuth")
    # Made with keys, it lets nobody in if a picker without them writes the route table.
    api_key["disabled"] = settings.api_keys_file is None
    pod_key = _script(POD_KEY_FILTER, "refuse", "pod_key") | {"disabled": True}
    if settings.shadow:
        filters = upgraded = [api_key, pod_key, _watching_filter(), router]
    else:
        checks = () if settings.trust_client_headers else ("refuse", "unpicked")
        reports = _script(REPORTS_FILTER, *checks, "model_name", "reports")
        filters = [api_key, _picker_filter(settings, "BUFFERED"), pod_key, reports, router]
        # A WebSocket's body has no end to wait for.
        upgraded = [api_key, _picker_filter(settings, "NONE"), reports, router]
    routes: Config = (
        {"rds": {"route_config_name": "routes", "config_source": watched(folder.routes_file)}}
        if folder
        else {"route_config": route_table(settings)}
    )
    return extension(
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
        common_http_protocol_options={"max_headers_count": _MAX_HEADERS},
        request_headers_timeout="60s",
        # An unstreamed answer is silent until it is whole.
        stream_idle_timeout="3600s",
        # With a short delay, a client that paused and asked to close would lose the rest. With a
        # long one, a client that is still uploading would wait that long to read its 413.
        delayed_close_timeout="0s",
        upgrade_configs=[{"upgrade_type": "websocket", "filters": upgraded, "enabled": False}],
        early_header_mutation_extensions=[_header_removal(settings)],
        **routes,
        local_reply_config=local_replies(settings),
        http_filters=filters,
    )


def _header_removal(settings: EnvoySettings) -> Config:
    untrusted = () if settings.trust_client_headers else (*GATEWAY_HEADERS, *PRIORITY_HEADERS)
    # With no other gateway in front, naming a tenant header can only mean that clients send it.
    kept = (settings.tenant_header or "").lower()
    removed = [CLIENT, *ROUTING_HEADERS, *(name for name in untrusted if name != kept)]
    return extension(
        "envoy.http.early_header_mutation.header_mutation",
        "http.early_header_mutation.header_mutation.v3.HeaderMutation",
        mutations=[{"remove": name} for name in removed],
    )


def _script(name: str, *files: str) -> Config:
    """A Lua filter made of these files in lua/, each of which can use those before it."""
    folder = Path(__file__).with_name("lua")
    source = "\n".join((folder / f"{file}.lua").read_text() for file in files)
    for name_in_lua, names in (
        ("STEERING_FIELDS", STEERING_FIELDS),
        ("PRIORITY_HEADERS", PRIORITY_HEADERS),
        ("REPORT_PATH", [REPORT_PATH]),
    ):
        source = source.replace(f"--[[{name_in_lua}]]", ", ".join(map(repr, names)))
    return extension(
        name,
        "filters.http.lua.v3.Lua",
        default_source_code={"inline_string": source},
        clear_route_cache=False,
    )


def _picker_filter(settings: EnvoySettings, request_body_mode: str) -> Config:
    service: Config = {"envoy_grpc": {"cluster_name": "picker"}}
    if settings.workers > 1:
        # Until a health check finds that a worker has died, its share goes to the next one.
        service["retry_policy"] = {
            "retry_on": "connect-failure",
            "num_retries": settings.workers + 2,
            "retry_back_off": {"base_interval": "0.001s"},
        }
    return extension(
        PICKER_FILTER,
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service=service,
        # Envoy keeps both bodies, so it can go on without the picker at any moment.
        failure_mode_allow=True,
        processing_mode={
            "request_header_mode": "SEND",
            "request_body_mode": request_body_mode,
            "response_header_mode": "SKIP",
            "response_body_mode": "NONE",
            # This keeps the stream open, so that its end tells of the request's end.
            "response_trailer_mode": "SEND",
        },
        message_timeout=_ISOLATED_PICK_TIMEOUT if settings.isolate_tenants else _PICK_TIMEOUT,
        max_message_timeout=f"{MAX_WAIT_S}s",
        request_attributes=[ROUTE_NAME],
        metadata_options={"receiving_namespaces": {"untyped": [OWN_NAMESPACE]}},
    )


def _watching_filter() -> Config:
    return extension(
        PICKER_FILTER,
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
        request_attributes=[ROUTE_NAME],
        response_attributes=[UPSTREAM_ADDRESS],
    )


def _overload_manager(settings: EnvoySettings) -> Config:
    """Bounds Envoy's connections and memory."""
    connections = extension(
        "envoy.resource_monitors.global_downstream_max_connections",
        "resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig",
        max_active_downstream_connections=MAX_OPEN_REQUESTS,
    )
    if settings.shadow:
        return {"resource_monitors": [connections]}
    heap = extension(
        _HEAP,
        "resource_monitors.fixed_heap.v3.FixedHeapConfig",
        max_heap_size_bytes=int(_HARD_LIMIT * (settings.envoy_memory_mb << 20)),
    )
    return {
        "refresh_interval": "0.1s",
        "resource_monitors": [connections, heap],
        "actions": [_at(1 / _HARD_LIMIT, "envoy.overload_actions.stop_accepting_requests")],
        "loadshed_points": [_at(1, "envoy.load_shed_points.http1_server_abort_dispatch")],
    }


def _at(share: float, name: str) -> Config:
    return {"name": name, "triggers": [{"name": _HEAP, "threshold": {"value": round(share, 3)}}]}
