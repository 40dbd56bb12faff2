"""The replicas that `--peers` lists."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Callable

from picker.discovery import HOST_AND_PORT, HOST_NAME, join_endpoint
from picker.errors import InputError
from picker.replicas.mesh import MAX_PEERS

_RESOLVE_S = 5.0

_log = logging.getLogger(__name__)


def parse_peers(text: str) -> list[tuple[str, int]]:
    peers = list(dict.fromkeys(map(_parse_peer, text.replace(",", " ").split())))
    if len(peers) > MAX_PEERS:
        raise InputError(f"--peers lists {len(peers)} replicas; the most is {MAX_PEERS}")
    return peers


def _parse_peer(text: str) -> tuple[str, int]:
    match = HOST_AND_PORT.fullmatch(text)
    if match and 0 < int(match["port"]) < 65536:
        host = match["ipv6"] or match["host"]
        if _is_address(host) or (match["host"] and HOST_NAME.fullmatch(host)):
            return host, int(match["port"])
    raise InputError(f"--peers: {text[:80]!r} is not ip:port, such as 10.0.0.4:9004 or [::1]:9004")


def _is_address(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def is_remote(host: str) -> bool:
    return not ipaddress.ip_address(host).is_loopback if _is_address(host) else host != "localhost"


async def follow_peers(peers: list[tuple[str, int]], on_change: Callable[[set[str]], None]) -> None:
    """A name stands for all of its addresses, as a headless Service's does, and they change."""
    found = {(host, port): {join_endpoint(host, port)} for host, port in peers if _is_address(host)}
    names = [peer for peer in peers if peer not in found]
    while True:
        for host, port in names:
            try:
                answers = await asyncio.get_running_loop().getaddrinfo(
                    host, None, type=socket.SOCK_STREAM
                )
                found[host, port] = {join_endpoint(str(each[4][0]), port) for each in answers}
            except (OSError, UnicodeError):
                if (host, port) not in found:
                    found[host, port] = set()
                    _log.warning("--peers: cannot resolve %s yet", host)
        on_change(set().union(*found.values()))
        if not names:
            return
        await asyncio.sleep(_RESOLVE_S)
