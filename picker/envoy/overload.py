"""Bounds our own Envoy's connections and memory."""

from picker.envoy.settings import EnvoySettings
from picker.envoy.shapes import MAX_OPEN_REQUESTS, Config, extension

_HEAP = "envoy.resource_monitors.fixed_heap"
# Uploads that were let in can still grow. Only closing their connections stops them.
_HARD_LIMIT = 1.2


def overload_manager(settings: EnvoySettings) -> Config:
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
