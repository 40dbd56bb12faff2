"""Where our own Envoy sends things: to the picker, to the pod that it picked, or to any pod."""

from collections.abc import Sequence

from picker._errors import InputError
from picker.extproc._names import ATTEMPTS, OWN_NAMESPACE
from picker.server._envoy_folder import EnvoyFolder
from picker.server._envoy_parts import (
    MAX_OPEN_REQUESTS,
    Config,
    address,
    assignment,
    extension,
    pod_assignment,
    typed,
)
from picker.server._settings import Settings, dialable

_STUCK_AFTER = "3s"


def clusters(
    settings: Settings, pods: Sequence[str], folder: EnvoyFolder | None, *, older: bool
) -> list[Config]:
    picker = _picker(settings, folder)
    if not settings.shadow:
        attempts = [_attempt(settings, name) for name in ATTEMPTS]
        picked = [attempts[0] | {"name": "picked"}] if older else [*attempts, _picked()]
        return [picker, _fallback(settings, pods, folder), *picked]
    if not pods:
        raise InputError("with --shadow our Envoy is the balancer, and needs --endpoints")
    balanced = {
        "type": "STATIC",
        "lb_policy": "ROUND_ROBIN",
        "load_assignment": pod_assignment(pods),
    }
    return [picker, _to_pods(settings, "pods") | balanced]


def _picker(settings: Settings, folder: EnvoyFolder | None) -> Config:
    if settings.client_ca_file and not folder:
        raise InputError("--client-ca-file is for a gateway: our own Envoy has no certificate")
    # An unanswered ping closes the connection, which frees the requests that wait on it.
    pings = {"connection_keepalive": {"interval": "1s", "timeout": _STUCK_AFTER}}
    http2 = {"http2_protocol_options": {} if settings.shadow else pings}
    cluster = _cluster("picker", explicit_http_config=http2) | {"type": "STATIC"}
    if folder:
        where = {"pipe": {"path": str(folder.socket)}}
    else:
        where = address(dialable(settings.bind_host), settings.grpc_port)
        cluster |= _tls(alpn_protocols=["h2"]) if settings.secure_serving else {}
    cluster["load_assignment"] = assignment("picker", [where])
    if settings.shadow:
        return cluster
    # While this fails, new requests do not wait for the picker at all.
    check = {
        "grpc_health_check": {"service_name": "liveness"},
        "timeout": _STUCK_AFTER,
        "interval": "1s",
        "no_traffic_interval": "1s",
        "unhealthy_interval": "0.2s",
        "unhealthy_threshold": 1,
        "healthy_threshold": 1,
    }
    never_panic = {"healthy_panic_threshold": {"value": 0}}
    return cluster | {"health_checks": [check], "common_lb_config": never_panic}


def _picked() -> Config:
    """Each try goes to the next of its clusters."""
    tries = extension(
        "envoy.clusters.composite",
        "clusters.composite.v3.ClusterConfig",
        clusters=[{"name": name} for name in ATTEMPTS],
    )
    cluster = _cluster("picked", explicit_http_config={"http_protocol_options": {}})
    return cluster | {"lb_policy": "CLUSTER_PROVIDED", "cluster_type": tries}


def _attempt(settings: Settings, name: str) -> Config:
    """Dials whatever address the picker gave, so no list of pods can be out of date."""
    return _to_pods(settings, name) | {
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        "cleanup_interval": "3600s",
        # From metadata, which only the picker can write, and not from a header.
        "original_dst_lb_config": {"metadata_key": {"key": OWN_NAMESPACE, "path": [{"key": name}]}},
    }


def _fallback(settings: Settings, pods: Sequence[str], folder: EnvoyFolder | None) -> Config:
    cluster = _to_pods(settings, "pods") | {
        "lb_policy": "LEAST_REQUEST",
        "least_request_lb_config": {"choice_count": 5},
        # A dead pod has the fewest requests of all. A pod's own errors are not held against it.
        "outlier_detection": {
            "split_external_local_origin_errors": True,
            "consecutive_local_origin_failure": 2,
            "enforcing_consecutive_5xx": 0,
            "enforcing_success_rate": 0,
            "base_ejection_time": "10s",
            "max_ejection_percent": 50,
        },
    }
    if not folder:
        return cluster | {"type": "STATIC", "load_assignment": pod_assignment(pods)}
    source = {"path_config_source": {"path": str(folder.pods_file)}}
    return cluster | {"type": "EDS", "eds_cluster_config": {"eds_config": source}}


def _to_pods(settings: Settings, name: str) -> Config:
    cluster = _cluster(
        name,
        explicit_http_config={"http_protocol_options": {}},
        # vLLM closes an idle connection after 5 s, and a request sent just then would be lost.
        common_http_protocol_options={"idle_timeout": "4s"},
    )
    if ca_file := settings.pod_ca_file:
        return cluster | _tls(validation_context={"trusted_ca": {"filename": str(ca_file)}})
    return cluster | _tls() if settings.pod_tls else cluster


def _tls(**context: object) -> Config:
    kind = "transport_sockets.tls.v3.UpstreamTlsContext"
    socket = extension("envoy.transport_sockets.tls", kind, common_tls_context=context)
    return {"transport_socket": socket}


def _cluster(name: str, **http_options: object) -> Config:
    options = "upstreams.http.v3.HttpProtocolOptions"
    limits = ("max_connections", "max_pending_requests", "max_requests", "max_retries")
    return {
        "name": name,
        "connect_timeout": "5s",
        "circuit_breakers": {"thresholds": [dict.fromkeys(limits, MAX_OPEN_REQUESTS)]},
        "typed_extension_protocol_options": {
            f"envoy.extensions.{options}": typed(options, **http_options)
        },
    }
