"""Picker replicas, each with its Envoy, behind one more Envoy that stands for their Service."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from loadgen.stack import HOST, Pods, ReplicaSlots, Slot, free_ports, running_envoy

_CHECK_S = 0.1
_TYPES = "type.googleapis.com/envoy.extensions.filters"


class ReplicaSet:
    def __init__(
        self, folder: Path, pods: Pods, count: int, linked: bool, running: ExitStack
    ) -> None:
        # Half are spare, for the replicas that a roll starts while the old ones drain.
        self._slots = slots = ReplicaSlots(folder, 2 * count, pods.picker_flags, linked=linked)
        self._running, self._spare = running, slots.slots[count:]
        self._live = {
            slot: running.enter_context(slots.running(slot)) for slot in slots.slots[:count]
        }
        for slot, process in self._live.items():
            slots.wait_until_ready(slot, process)
        taken = {port for slot in slots.slots for port in slot}
        port = min(set(free_ports(len(taken) + 1)) - taken)
        config = json.dumps(_balancer_config(port, slots.slots))
        running.enter_context(running_envoy("balancer", config, folder, ready=(port, "/v1/models")))
        self.url = f"http://{HOST}:{port}"

    def replace_oldest(self) -> None:
        """As a Deployment does: the new replica is Ready before the old one gets SIGTERM."""
        spare = self._spare.pop()
        self._live[spare] = self._running.enter_context(self._slots.running(spare))
        self._slots.wait_until_ready(spare, self._live[spare])
        time.sleep(3 * _CHECK_S)
        self._live.pop(next(iter(self._live))).terminate()


def _balancer_config(port: int, slots: list[Slot]) -> dict[str, Any]:
    """Each request goes to the next Ready replica, and none is retried."""
    route = {"match": {"prefix": "/"}, "route": {"cluster": "replicas", "timeout": "0s"}}
    manager = {
        "@type": f"{_TYPES}.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "replicas",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": [
            {"name": "router", "typed_config": {"@type": f"{_TYPES}.http.router.v3.Router"}}
        ],
    }
    endpoints = [
        {"endpoint": _at(slot.listen) | {"health_check_config": {"port_value": slot.metrics}}}
        for slot in slots
    ]
    check = {
        "http_health_check": {"path": "/readyz"},
        "timeout": "5s",
        "interval": f"{_CHECK_S}s",
        "no_traffic_interval": f"{_CHECK_S}s",
        "healthy_threshold": 1,
        "unhealthy_threshold": 1,
    }
    limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests"), 100_000)
    cluster = {
        "name": "replicas",
        "load_assignment": {"cluster_name": "replicas", "endpoints": [{"lb_endpoints": endpoints}]},
        "health_checks": [check],
        "common_lb_config": {"healthy_panic_threshold": {"value": 0}, "update_merge_window": "0s"},
        "circuit_breakers": {"thresholds": [limits]},
    }
    chain = {"filters": [{"name": "http", "typed_config": manager}]}
    listener = _at(port) | {"filter_chains": [chain]}
    return {"static_resources": {"listeners": [listener], "clusters": [cluster]}}


def _at(port: int) -> dict[str, Any]:
    return {"address": {"socket_address": {"address": HOST, "port_value": port}}}
