"""Which ports carry a pod's events. Only ports are taken from a pod: the host is always its own."""

import ipaddress
from collections.abc import Iterable, Mapping

import msgspec

DEFAULT_PORT = 5557
MAX_RANKS = 64


class Source(msgspec.Struct, frozen=True):
    """The sockets of one data-parallel rank."""

    port: int | None  # None if it does not listen on the pod's address.
    replay_port: int | None
    advertised: bool = True  # False if the port is a flag's or the default.


class _Publisher(msgspec.Struct):
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    endpoint: str | None = None
    replay_endpoint: str | None = None


def parse_sources(page: bytes, host: str) -> dict[int, Source] | None:
    """A `/kv_event_sources` page by rank: empty if events are off, None if it is no such page."""
    try:
        publishers = msgspec.json.decode(page, type=dict[int, _Publisher | None])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return {
        rank: Source(_own_port(found.endpoint, host), _own_port(found.replay_endpoint, host))
        for rank, found in publishers.items()
        if 0 <= rank < MAX_RANKS
        and found is not None
        and found.enable_kv_cache_events
        and found.publisher != "null"
    }


def _own_port(address: str | None, host: str) -> int | None:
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
    listed: Mapping[int, Source] | None, flag_port: int | None, own_rank: int = 0
) -> dict[int, Source]:
    """The flag's port, else the pod's own word, else vLLM's default."""
    if listed is None:
        port = (flag_port or DEFAULT_PORT) + own_rank
        # Such a pod cannot say where replay is. vLLM's examples put it on the next port.
        return {own_rank: Source(_valid(port), _valid(port + 1), advertised=False)}
    if flag_port is None:
        return dict(listed)
    return {
        rank: Source(_valid(flag_port + rank), source.replay_port, source.port == flag_port + rank)
        for rank, source in listed.items()
    }


def _valid(port: int) -> int | None:
    return port if port < 65536 else None


def is_contested(source: Source, neighbours: Iterable[Mapping[int, Source] | None]) -> bool:
    """Whether the socket may be that of another pod on the host. None is one not yet asked."""
    for plan in neighbours:
        if plan is None:
            if not source.advertised:
                return True
        elif any(
            other.port == source.port and (other.advertised or not source.advertised)
            for other in plan.values()
        ):
            return True
    return False
