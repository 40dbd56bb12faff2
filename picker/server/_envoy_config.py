"""The config of the Envoy that we run in front of the picker."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from picker.extproc import _names as names
from picker.server._envoy_clusters import clusters
from picker.server._envoy_folder import EnvoyFolder
from picker.server._envoy_overload import overload_manager
from picker.server._envoy_parts import Config, address, extension, typed
from picker.server._envoy_replies import error_body, local_replies
from picker.server._settings import Settings

# Inference only: not a pod's metrics, cache reset, adapter loading, profiling or sleep routes.
_INFERENCE_PATHS = (
    "/v1/(completions|chat/completions|embeddings|messages|messages/count_tokens|realtime)/?",
    "/v1/(responses|models|audio)(/.*)?",
    "(/v1|/v2)?/(rerank|score|embed|classify|pooling)",
    "/(tokenize|detokenize|invocations|health|ping|version)",
)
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


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def render_envoy_config(
    settings: Settings,
    listen: tuple[str, int],
    pods: Sequence[str] = (),
    folder: EnvoyFolder | None = None,
    *,
    older: bool = False,
) -> str:
    """Envoy balances over `pods` in shadow mode, and otherwise while the picker is away.

    Given a folder that it shares with the picker, it finds the picker and those pods there.
    `older` is for an Envoy before 1.37, where every try goes to the picked pod.
    """
    config = _envoy_config(settings, listen, older)
    config["static_resources"]["clusters"] = clusters(settings, pods, folder, older=older)
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, width=200)


def _envoy_config(settings: Settings, listen: tuple[str, int], older: bool) -> Config:
    listener: Config = {
        "name": "clients",
        "address": address(*listen),
        # With reuse, a second Envoy would start without complaint and take half the clients.
        "enable_reuse_port": False,
        "filter_chains": [{"filters": [_connection_manager(settings, older)]}],
    }
    if listen[0] == "::":
        listener["address"]["socket_address"]["ipv4_compat"] = True
    return {
        **({"layered_runtime": _NO_BACK_PRESSURE} if settings.shadow else {}),
        "node": {"id": "picker", "cluster": "picker"},
        "static_resources": {"listeners": [listener]},
        "overload_manager": overload_manager(settings),
    }


def _connection_manager(settings: Settings, older: bool) -> Config:
    router = extension(
        "envoy.filters.http.router",
        "filters.http.router.v3.Router",
        suppress_envoy_headers=True,
        dynamic_stats=False,
    )
    if settings.shadow:
        filters = upgraded = [_watching_filter(), router]
    else:
        # A response passes the filters backwards, so the picker can wake the script.
        filters = [_notes_filter(), _picker_filter("BUFFERED"), router]
        if older:
            filters.insert(0, _buffer_filter(settings))
        upgraded = [_picker_filter("NONE"), router]  # A WebSocket's body has no end to wait for.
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
        request_headers_timeout="60s",
        # An unstreamed answer is silent until it is whole.
        stream_idle_timeout="3600s",
        # With a short delay, a client that paused and asked to close would lose the rest. With a
        # long one, a client that is still uploading would wait that long to read its 413.
        delayed_close_timeout="0s",
        upgrade_configs=[{"upgrade_type": "websocket", "filters": upgraded}],
        early_header_mutation_extensions=[_header_removal(settings)],
        route_config={
            "virtual_hosts": [{"name": "pool", "domains": ["*"], "routes": _routes(settings)}]
        },
        local_reply_config={} if settings.shadow else local_replies(settings),
        http_filters=filters,
    )


def _header_removal(settings: Settings) -> Config:
    untrusted = () if settings.trust_client_headers else names.GATEWAY_HEADERS
    # With no other gateway in front, naming a tenant header can only mean that clients send it.
    kept = (settings.tenant_header or "").lower()
    removed = [*names.ROUTING_HEADERS, *(name for name in untrusted if name != kept)]
    return extension(
        "envoy.http.early_header_mutation.header_mutation",
        "http.early_header_mutation.header_mutation.v3.HeaderMutation",
        mutations=[{"remove": name} for name in removed],
    )


def _routes(settings: Settings) -> list[Config]:
    def route(name: str, match: Config, cluster: str) -> Config:
        return {
            "name": name,
            "match": match,
            "route": {"cluster": cluster, "timeout": "0s"}
            | ({} if settings.shadow else {"retry_policy": _retries(cluster)}),
        } | ({} if settings.shadow else {"request_body_buffer_limit": settings.max_body_mb << 20})

    # Only the picker can write this metadata, and it sees only inference routes.
    has_pick = {
        "filter": names.OWN_NAMESPACE,
        "path": [{"key": names.ATTEMPTS[0]}],
        "value": {"present_match": True},
    }
    picked = route("picker.picked", {"prefix": "/", "dynamic_metadata": [has_pick]}, "picked")
    inference = [
        route(names.OWN_ROUTE, {"safe_regex": {"regex": path}}, "pods") for path in _INFERENCE_PATHS
    ]
    not_found = error_body(404, "not_found", "Not an inference route.")
    anything_else = {
        "match": {"prefix": "/"},
        "direct_response": {"status": 404, "body": {"inline_string": not_found}},
        "typed_per_filter_config": {
            "envoy.filters.http.ext_proc": typed(
                "filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True
            )
        },
    }
    return [*([] if settings.shadow else [picked]), *inference, anything_else]


def _retries(cluster: str) -> Config:
    policy: Config = {
        # Only what no pod can have begun to work on.
        "retry_on": "connect-failure,reset-before-request",
        "num_retries": len(names.ATTEMPTS) - 1,
        "retry_back_off": {"base_interval": "0.005s"},
    }
    if cluster == "picked":
        return policy
    not_again = extension(
        "envoy.retry_host_predicates.previous_hosts",
        "retry.host.previous_hosts.v3.PreviousHostsPredicate",
    )
    return policy | {"retry_host_predicate": [not_again], "host_selection_retry_max_attempts": 50}


def _buffer_filter(settings: Settings) -> Config:
    """Before 1.37 a route's limit does not reach the filters, which would refuse over 1 MiB."""
    return extension(
        "envoy.filters.http.buffer",
        "filters.http.buffer.v3.Buffer",
        max_request_bytes=settings.max_body_mb << 20,
    )


def _notes_filter() -> Config:
    script = Path(__file__).with_name("_envoy_notes.lua").read_text()
    return extension(
        "envoy.filters.http.lua",
        "filters.http.lua.v3.Lua",
        default_source_code={"inline_string": script},
    )


def _picker_filter(request_body_mode: str) -> Config:
    return extension(
        "envoy.filters.http.ext_proc",
        "filters.http.ext_proc.v3.ExternalProcessor",
        grpc_service={"envoy_grpc": {"cluster_name": "picker"}},
        # Envoy keeps both bodies, so it can go on without the picker at any moment.
        failure_mode_allow=True,
        processing_mode={
            "request_header_mode": "SEND",
            "request_body_mode": request_body_mode,
            "response_header_mode": "SEND",
            "response_body_mode": "NONE",
            # This keeps the stream open, so that its end tells of the request's end.
            "response_trailer_mode": "SEND",
        },
        allow_mode_override=True,
        # A request may queue in the picker for minutes. Pings find a picker that is stuck.
        message_timeout="3600s",
        request_attributes=[names.ROUTE_NAME],
        response_attributes=[names.UPSTREAM_ADDRESS, names.RESPONSE_CAUSE],
        metadata_options={"receiving_namespaces": {"untyped": [names.OWN_NAMESPACE]}},
    )


def _watching_filter() -> Config:
    return extension(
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
        response_attributes=[names.UPSTREAM_ADDRESS],
    )
