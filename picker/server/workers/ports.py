"""The ext-proc, health and peer ports, which the supervisor holds and the workers serve."""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from picker.tasks import spawn

MAX_CONNECTIONS = 1024  # On each port.
_CHUNK_BYTES = 256 << 10
_KEEPALIVE_IDLE_S = 60


async def accept_forever(
    listener: socket.socket, serve: Callable[[socket.socket], Awaitable[None]]
) -> None:
    """Cancelling it leaves open connections open."""

    async def run(connection: socket.socket) -> None:
        await serve(connection)

    listener.setblocking(False)
    serving: set[asyncio.Task[None]] = set()
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # Out of file descriptors, for now.
            await asyncio.sleep(1)
            continue
        if len(serving) >= MAX_CONNECTIONS:
            connection.close()
        else:
            serving.add(task := spawn(run(connection)))
            task.add_done_callback(serving.discard)
        await asyncio.sleep(0)  # Accepting need not suspend.


class Relay:
    """Joins each connection to the next worker that is alive. TLS passes through unread."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = list(paths)
        self._turns = itertools.cycle(range(len(paths)))

    async def __call__(self, connection: socket.socket) -> None:
        turn = next(self._turns)
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            outer_reader, outer = await asyncio.open_connection(sock=connection)
            cleanup.callback(outer.close)
            # Keep-alive frees the streams of a gateway that vanishes.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_S)
            for path in self._paths[turn:] + self._paths[:turn]:
                with contextlib.suppress(OSError):
                    inner_reader, inner = await asyncio.open_unix_connection(path)
                    break
            else:
                return
            await asyncio.gather(_copy(outer_reader, inner), _copy(inner_reader, outer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while (data := await reader.read(_CHUNK_BYTES)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
