"""The small shapes that an Envoy config repeats."""

from typing import Any

Config = dict[str, Any]

# Envoy's default of 1,024 would fail a fleet's worth of slow streams.
MAX_OPEN_REQUESTS = 1_000_000


def extension(name: str, kind: str, **fields: object) -> Config:
    return {"name": name, "typed_config": typed(kind, **fields)}


def typed(kind: str, **fields: object) -> Config:
    return {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **fields}


def address(host: str, port: int) -> Config:
    return {"socket_address": {"address": host, "port_value": port}}
