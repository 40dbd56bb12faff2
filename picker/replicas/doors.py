"""How a link reaches one worker of a replica that has several.

A worker opens no port. It has a door: a Unix datagram socket on which it is handed connections. A
worker on the same host hands in one end of a socket pair. Another replica dials `--peer-port` and
names a worker as TLS's server name, and the supervisor hands that connection in.

So an address is `ip:port`, `ip:port#2` for a later worker there, or the path of a door.
"""

import asyncio
import contextlib
import re
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path

from picker.discovery import host_of
from picker.sockets import readable

_WORKER_NAME = re.compile(rb"worker-(\d\d?)\.picker")
_GREETING_BYTES = 4096
_GREETING_S = 5.0


def is_door(address: str) -> bool:
    return address.startswith("/")


def worker_address(address: str, number: int) -> str:
    return f"{address}#{number}" if number else address


def open_door(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)
    door = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    door.bind(str(path))
    return door


async def accept(listener: socket.socket) -> socket.socket:
    """The next connection, from a port or a door."""
    if listener.type == socket.SOCK_STREAM:
        return (await asyncio.get_running_loop().sock_accept(listener))[0]
    while True:
        await readable(listener)
        if descriptors := socket.recv_fds(listener, 1, 1)[1]:
            connection = socket.socket(fileno=descriptors[0])
            connection.set_inheritable(False)
            return connection


async def connect(address: str, link: asyncio.Protocol, tls: ssl.SSLContext) -> None:
    loop = asyncio.get_running_loop()
    if is_door(address):
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            _hand_in(theirs, Path(address))
            on_failure.pop_all()
        await loop.create_connection(lambda: link, sock=ours, ssl=tls, server_hostname="picker")
    else:
        endpoint, _, number = address.partition("#")
        host, port = host_of(endpoint), int(endpoint.rpartition(":")[2])
        name = f"worker-{number or 0}.picker"
        await loop.create_connection(lambda: link, host, port, ssl=tls, server_hostname=name)


async def pass_to_worker(connection: socket.socket, doors: Sequence[Path]) -> None:
    """Hands a replica's connection to the worker that it names, or else to the first."""
    with connection, contextlib.suppress(OSError, IndexError):
        async with asyncio.timeout(_GREETING_S):
            await readable(connection)
        named = _WORKER_NAME.search(connection.recv(_GREETING_BYTES, socket.MSG_PEEK))
        _hand_in(connection, doors[int(named[1]) if named else 0])


def _hand_in(connection: socket.socket, door: Path) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.connect(str(door))
        socket.send_fds(sender, [b"."], [connection.fileno()])
