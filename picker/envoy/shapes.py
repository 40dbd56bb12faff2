"""The small shapes that an Envoy config repeats."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from picker.core import address_of
from picker.discovery import host_of

Config = dict[str, Any]

# Envoy's default of 1,024 would fail a fleet's worth of slow streams.
MAX_OPEN_REQUESTS = 1_000_000


def extension(name: str, kind: str, **fields: object) -> Config:
    return {"name": name, "typed_config": typed(kind, **fields)}


def typed(kind: str, **fields: object) -> Config:
    return {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **fields}


def watched(path: Path) -> Config:
    """A file that Envoy reads again whenever another is moved into its place."""
    return {"path_config_source": {"path": str(path)}}


def address(host: str, port: int) -> Config:
    return {"socket_address": {"address": host, "port_value": port}}


def assignment(cluster: str, addresses: list[Config]) -> Config:
    members = [{"endpoint": {"address": each}} for each in addresses]
    return {"cluster_name": cluster, "endpoints": [{"lb_endpoints": members}]}


def pod_assignment(pods: Iterable[str]) -> Config:
    once_each = dict.fromkeys(map(address_of, pods))
    return assignment("pods", [address(host_of(p), int(p.rpartition(":")[2])) for p in once_each])
