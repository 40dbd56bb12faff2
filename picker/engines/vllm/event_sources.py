"""Which ports carry a pod's events. Only ports are taken from a pod: the host is always its own."""

import ipaddress
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec

DEFAULT_PORT = 5557
MAX_RANKS = 1024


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
    listed: Mapping[int, Source] | None, flag_port: int | None, ranks: Sequence[int] = (0,)
) -> dict[int, Source]:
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
        return dict(listed)
    return {
        rank: Source(_valid(flag_port + rank), source.replay_port, source.port == flag_port + rank)
        for rank, source in listed.items()
    }


def _valid(port: int) -> int | None:
    return port if port < 65536 else None


class Claims:
    """The event ports that the pods of one host lay claim to. None is a pod not yet asked."""

    def __init__(self, plans: Iterable[Mapping[int, Source] | None]) -> None:
        self.complete = True
        self._claims: Counter[tuple[int | None, bool]] = Counter()
        for plan in plans:
            self.complete &= plan is not None
            self._claims.update({(each.port, each.advertised) for each in (plan or {}).values()})

    def is_contested(self, source: Source) -> bool:
        """Whether the socket may be another pod's. An advertised port beats a guessed one."""
        advertising = self._claims[source.port, True]
        if source.advertised:
            return advertising > 1
        return not self.complete or advertising + self._claims[source.port, False] > 1
