"""Picker replicas, each with its Envoy, behind one more Envoy that stands for their Service."""

import json
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from loadgen._stack import HOST, Pods, free_ports, http_status, running_module, wait_until
from picker.server._envoy import find_envoy

_CHECK_S = 0.1
_DRAIN_S = 60
_TYPES = "type.googleapis.com/envoy.extensions.filters"


class _Slot(NamedTuple):
    """One replica's ports."""

    listen: int
    grpc: int
    health: int
    metrics: int
    peer: int


class ReplicaSet:
    def __init__(
        self, folder: Path, pods: Pods, count: int, linked: bool, running: ExitStack
    ) -> None:
        self._folder, self._pods, self._linked, self._running = folder, pods, linked, running
        self._secret = folder / "secret"
        self._secret.touch(mode=0o600)
        self._secret.write_text(secrets.token_hex(32))
        width = len(_Slot._fields)
        # One slot is spare, for the replica that a roll starts before it stops an old one.
        port, *ports = free_ports(1 + width * (count + 1))
        self._slots = [_Slot(*ports[i : i + width]) for i in range(0, len(ports), width)]
        self._live = {slot: self._start(slot) for slot in self._slots[:count]}
        for slot in self._live:
            self._wait_for(slot)
        running.enter_context(_running_balancer(folder, port, self._slots))
        self.url = f"http://{HOST}:{port}"

    def replace_oldest(self) -> None:
        """As a Deployment does: the new replica is Ready before the old one gets SIGTERM."""
        (spare,) = set(self._slots) - set(self._live)
        self._live[spare] = self._start(spare)
        self._wait_for(spare)
        time.sleep(3 * _CHECK_S)
        old = self._live.pop(next(iter(self._live)))
        old.terminate()
        old.wait(_DRAIN_S)

    def _start(self, slot: _Slot) -> subprocess.Popen[bytes]:
        flags = [
            f"--endpoints={','.join(self._pods.endpoints)}",
            f"--tokenizer={self._pods.tokenizer_dir}",
            f"--listen={HOST}:{slot.listen}",
            f"--grpc-port={slot.grpc}",
            f"--grpc-health-port={slot.health}",
            f"--metrics-port={slot.metrics}",
            f"--secret-file={self._secret}",
            f"--decision-log={self._folder / 'decisions'}",
        ]
        if self._linked:
            peers = ",".join(f"{HOST}:{each.peer}" for each in self._slots)
            flags += [f"--peer-port={slot.peer}", f"--peers={peers}"]
        replica = running_module(["picker", "serve", *flags], self._output(slot))
        return self._running.enter_context(replica)

    def _wait_for(self, slot: _Slot) -> None:
        def is_ready() -> bool:
            return http_status(slot.metrics, "/readyz") == 200

        wait_until(is_ready, self._live[slot], "a replica", self._output(slot))

    def _output(self, slot: _Slot) -> Path:
        return self._folder / f"picker-{slot.listen}.out"


@contextmanager
def _running_balancer(folder: Path, port: int, slots: list[_Slot]) -> Iterator[None]:
    config, output = folder / "balancer.json", folder / "balancer.out"
    config.write_text(json.dumps(_balancer_config(port, slots)))
    command = [find_envoy(), "-c", config, "--concurrency", "1", "--disable-hot-restart"]
    with output.open("wb") as file:
        process = subprocess.Popen([*map(str, command), "-l", "error"], stdout=file, stderr=file)
    try:
        wait_until(lambda: http_status(port, "/v1/models") == 200, process, "Envoy", output)
        yield
    finally:
        process.kill()
        process.wait()


def _balancer_config(port: int, slots: list[_Slot]) -> dict[str, Any]:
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
