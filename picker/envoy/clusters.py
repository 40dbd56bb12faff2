"""Where our own Envoy sends things: to the picker, to the pod that it picked, or to any pod."""

from collections.abc import Sequence

from picker.envoy.folder import EnvoyFolder
from picker.envoy.settings import EnvoySettings
from picker.envoy.shapes import (
    MAX_OPEN_REQUESTS,
    Config,
    address,
    assignment,
    extension,
    pod_assignment,
    typed,
    watched,
)
from picker.errors import InputError
from picker.extproc import ATTEMPTS, OWN_ENVOY_HEALTH, OWN_NAMESPACE


def clusters(
    settings: EnvoySettings, pods: Sequence[str], folder: EnvoyFolder | None
) -> list[Config]:
    workers = range(settings.workers)
    if not settings.shadow:
        return [
            _picker(settings, folder, "picker", workers) | _health_check(settings),
            # With no health check, so that a picker that is behind still hears how requests ended.
            *(_picker(settings, folder, reports_cluster(each), [each]) for each in workers),
            _fallback(settings, pods, folder),
            *(_attempt(settings, name) for name in ATTEMPTS),
            _picked(),
            _any_address(settings, "key_check", use_http_header=True),
            # It has no members. A route with a fixed answer would cap bodies at 1 MiB.
            {"name": "nowhere", "type": "STATIC"},
        ]
    return [_picker(settings, folder, "picker", workers), _watched(settings, pods, folder)]


def reports_cluster(worker: int) -> str:
    """A report has to reach the worker that made the pick, so each has a cluster of its own."""
    return f"reports-{worker}" if worker else "reports"


def _picker(
    settings: EnvoySettings, folder: EnvoyFolder | None, name: str, workers: Sequence[int]
) -> Config:
    if settings.client_ca_file and not folder:
        raise InputError("--client-ca-file is for a gateway: our own Envoy has no certificate")
    cluster = _cluster(name, explicit_http_config={"http2_protocol_options": {}}) | {
        "type": "STATIC"
    }
    if folder:
        where = [{"pipe": {"path": str(folder.socket(each))}} for each in workers]
    else:
        where = [address(*settings.picker_address)]
        cluster |= _tls(alpn_protocols=["h2"]) if settings.secure_serving else {}
    return cluster | {"load_assignment": assignment(name, where)}


def _health_check(settings: EnvoySettings) -> Config:
    """While it fails, new requests do not wait for the picker at all."""
    check = {
        "grpc_health_check": {"service_name": OWN_ENVOY_HEALTH},
        "timeout": "3s" if settings.isolate_tenants else "1s",
        "interval": "1s",
        "no_traffic_interval": "1s",
        "unhealthy_interval": "0.2s",
        "unhealthy_threshold": 1,
        "healthy_threshold": 1,
    }
    never_panic = {"healthy_panic_threshold": {"value": 0}}
    balancing = never_panic | {"update_merge_window": "0s"}
    return {"health_checks": [check], "common_lb_config": balancing}


def _picked() -> Config:
    """Each try goes to the next of its clusters."""
    tries = extension(
        "envoy.clusters.composite",
        "clusters.composite.v3.ClusterConfig",
        clusters=[{"name": name} for name in ATTEMPTS],
    )
    cluster = _cluster("picked", explicit_http_config={"http_protocol_options": {}})
    return cluster | {"lb_policy": "CLUSTER_PROVIDED", "cluster_type": tries}


def _attempt(settings: EnvoySettings, name: str) -> Config:
    # From metadata, which only the picker can write, and not from a header.
    return _any_address(
        settings, name, metadata_key={"key": OWN_NAMESPACE, "path": [{"key": name}]}
    )


def _any_address(settings: EnvoySettings, name: str, **source: object) -> Config:
    """Dials whatever address it is given, so no list of pods can be out of date."""
    return _to_pods(settings, name) | {
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        # Envoy forgets an address after one or two intervals with no request or open connection.
        "cleanup_interval": "60s",
        "original_dst_lb_config": source,
    }


def _fallback(settings: EnvoySettings, pods: Sequence[str], folder: EnvoyFolder | None) -> Config:
    return _pool(settings, pods, folder) | {
        # The pod with the fewest requests, of five drawn at random.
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


def _watched(settings: EnvoySettings, pods: Sequence[str], folder: EnvoyFolder | None) -> Config:
    """Where requests go in shadow mode: to the user's balancer, or else to the pods in turn."""
    if balancer := settings.watched_balancer:
        return _to_pods(settings, "pods") | {
            "type": "STRICT_DNS",
            "dns_lookup_family": "V4_PREFERRED",
            "load_assignment": pod_assignment([balancer]),
            # A Service chooses a pod for each connection. If clients shared ours, they would be
            # spread otherwise than they are without us.
            "connection_pool_per_downstream_connection": True,
        }
    if not (pods or folder):
        raise InputError("with --shadow our Envoy needs --endpoints or --shadow-upstream")
    return _pool(settings, pods, folder) | {"lb_policy": "ROUND_ROBIN"}


def _pool(settings: EnvoySettings, pods: Sequence[str], folder: EnvoyFolder | None) -> Config:
    cluster = _to_pods(settings, "pods")
    if not folder:
        return cluster | {"type": "STATIC", "load_assignment": pod_assignment(pods)}
    return cluster | {
        "type": "EDS",
        "eds_cluster_config": {"eds_config": watched(folder.pods_file)},
    }


def _to_pods(settings: EnvoySettings, name: str) -> Config:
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
