"""Listening sockets, and room for many open ones."""

import asyncio
import contextlib
import resource
import socket

from picker.errors import InputError


def bound_socket(flag: str, host: str, port: int) -> socket.socket:
    """If the port is taken, the error names the flag that moves it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        cause = (error.strerror or "").partition(" (")[0]
        raise InputError(f"{flag}: cannot listen on {address}: {cause}") from None


def raise_open_file_limit() -> None:
    """Every open request takes a socket or two, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def readable(source: socket.socket | int) -> None:
    """Returns once the socket or descriptor has something to read, or has ended."""
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    descriptor = source if isinstance(source, int) else source.fileno()
    loop.add_reader(descriptor, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(descriptor)
