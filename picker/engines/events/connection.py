"""One TCP connection to a pod's ZeroMQ socket."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeAlias

from picker.engines.engine import Frames
from picker.engines.events import zmtp

_CONNECT_TIMEOUT_S = 6.0  # And as long again for the handshake.
# What we have not read waits in the kernel, and then in the pod, which drops it past its `hwm`.
_READ_BYTES = 16 << 10  # About 60 small batches. The rest of a larger frame is read at once.
_KEEPALIVE_S = 3
_KEEPALIVE_PROBES = 2
# Keepalives reveal a pod that has vanished. macOS calls TCP_KEEPIDLE by another name.
_TCP_OPTIONS = {
    getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", 0): _KEEPALIVE_S,
    socket.TCP_KEEPINTVL: _KEEPALIVE_S,
    socket.TCP_KEEPCNT: _KEEPALIVE_PROBES,
    socket.TCP_NODELAY: 1,
}

OnMessage: TypeAlias = Callable[[Frames], None]


class Connection:
    """A socket and its decoder. `Sockets` decides when it is read, once `open` has returned."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.decoder = zmtp.Decoder()
        self.ended = asyncio.Event()  # Set it to hang up.
        # Those that came with the handshake. A publisher that dials again sends its queue at once.
        self.early_messages: list[Frames] = []

    async def open(self, kind: zmtp.SocketType, first_message: Frames) -> None:
        """Shakes hands, then sends a subscription or a request. Any failure is an OSError."""
        loop, decoder = asyncio.get_running_loop(), self.decoder
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_OPTIONS.items():
            self.socket.setsockopt(socket.IPPROTO_TCP, option, value)
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            await loop.sock_sendall(self.socket, zmtp.opening(kind))
            while not decoder.is_ready:
                data = await loop.sock_recv(self.socket, _READ_BYTES)
                self.early_messages = decoder.feed(data)
                if not data or decoder.is_broken:
                    raise ConnectionError("the peer is no ZeroMQ socket that we can talk to")
            await loop.sock_sendall(self.socket, zmtp.encode(first_message))

    def read(self, on_message: OnMessage) -> bool:
        """Hands over the messages of one read. True if more may be waiting."""
        if self.ended.is_set():
            return False
        if self.early_messages:
            messages, self.early_messages = self.early_messages, []
            for message in messages:
                on_message(message)
            return True
        decoder = self.decoder
        wanted = max(_READ_BYTES, decoder.missing_bytes)
        try:
            data = self.socket.recv(wanted)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        messages = decoder.feed(data)
        if not data or decoder.is_broken:
            self.ended.set()
        elif decoder.reply:
            reply, decoder.reply = decoder.reply, b""
            with suppress(OSError):
                self.socket.send(reply)
        for message in messages:
            on_message(message)
        return len(data) == wanted

    def has_unread(self) -> bool:
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False


@asynccontextmanager
async def dial(
    host: str, port: int, kind: zmtp.SocketType, first_message: Frames
) -> AsyncIterator[Connection]:
    """An open connection. Any failure is an OSError."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as dialled:
        dialled.setblocking(False)
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            await asyncio.get_running_loop().sock_connect(dialled, (host, port))
        connection = Connection(dialled)
        await connection.open(kind, first_message)
        yield connection
