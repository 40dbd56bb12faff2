"""vLLM's event ports: its /kv_event_sources page, and its defaults.

Only ports are taken from a pod. The host is always its own.
"""

import ipaddress
from collections.abc import Sequence

import msgspec

from picker.engines.engine import MAX_RANKS, Source, Sources

DEFAULT_PORT = 5557


class _Publisher(msgspec.Struct):
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    endpoint: str | None = None
    replay_endpoint: str | None = None


def parse_sources(page: bytes, host: str) -> Sources | None:
    """A `/kv_event_sources` page by rank: empty if events are off, None if it is no such page."""
    try:
        publishers = msgspec.json.decode(page, type=dict[int, _Publisher | None])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return {
        rank: Source(own_port(found.endpoint, host), own_port(found.replay_endpoint, host))
        for rank, found in publishers.items()
        if 0 <= rank < MAX_RANKS
        and found is not None
        and found.enable_kv_cache_events
        and found.publisher != "null"
    }


def own_port(address: str | None, host: str) -> int | None:
    """The port of a ZeroMQ address, if it listens on this host."""
    if address is None or not address.startswith("tcp://"):
        return None
    named, _, port = address.removeprefix("tcp://").rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        return None
    named = {"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(named, named.strip("[]"))
    try:
        ip = ipaddress.ip_address(named)
    except ValueError:
        return None
    return int(port) if ip.is_unspecified or str(ip) == host else None


def plan_sources(
    listed: Sources | None, flag_port: int | None, ranks: Sequence[int] = (0,)
) -> Sources:
    """The flag's port, else the pod's own word, else vLLM's default."""
    if listed is None:
        base = flag_port or DEFAULT_PORT
        # Such a pod cannot say where replay is. vLLM's examples put it on the next port, which with
        # several ranks is another's.
        return {
            rank: Source(
                _valid(base + rank),
                _valid(base + rank + 1) if len(ranks) == 1 else None,
                advertised=False,
            )
            for rank in ranks
        }
    if flag_port is None:
        return listed
    return {
        rank: Source(_valid(flag_port + rank), source.replay_port, source.port == flag_port + rank)
        for rank, source in listed.items()
    }


def _valid(port: int) -> int | None:
    return port if port < 65536 else None
