"""Subscriptions to pods' event publishers: those that we dial, and those that dial us."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from picker.engines.events.connection import Connection, OnMessage, dial
from picker.engines.events.sockets import Sockets
from picker.engines.events.stream import EventStream
from picker.engines.events.zmtp import SUBSCRIBE_TO_ALL
from picker.faults import surviving

MUTE_S = 3.0
MAX_PUBLISHERS = 16_384  # That have dialled us. Any more are hung up on.
# The publisher learns of our subscription just after the handshake, and never confirms it.
_SUBSCRIBE_S = 0.05
_FIRST_REDIAL_S = 0.125
_LONGEST_REDIAL_S = 1.0


class Subscription:
    """A connection that feeds one stream, and is dialled again whenever it drops."""

    def __init__(
        self,
        sockets: Sockets,
        host: str,
        port: int,
        stream: EventStream,
        on_hang_up: Callable[[], None],
    ) -> None:
        self.port = port
        self.tried = False  # It has connected or been refused, at least once.
        self._sockets = sockets
        self._host = host
        self._stream = stream
        self._on_hang_up = on_hang_up
        self._connection: Connection | None = None

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def has_unread(self) -> bool:
        return self._connection is not None and self._connection.has_unread()

    def expect_message(self) -> None:
        """Dials again unless one comes soon: a relay can keep a dead connection open."""
        connection, messages = self._connection, self._stream.messages

        def hang_up_if_mute(mute: Connection) -> None:
            if self._stream.messages == messages and not mute.has_unread():
                mute.ended.set()

        if connection is not None:
            asyncio.get_running_loop().call_later(MUTE_S, hang_up_if_mute, connection)

    async def run(self) -> None:
        wait_s = _FIRST_REDIAL_S
        while True:
            try:
                with suppress(OSError):
                    await self._stay_connected()
                    wait_s = 2 * _FIRST_REDIAL_S
            finally:
                self._connection, self.tried = None, True
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, _LONGEST_REDIAL_S)

    async def _stay_connected(self) -> None:
        async with dial(self._host, self.port, b"SUB", SUBSCRIBE_TO_ALL) as connection:
            await asyncio.sleep(_SUBSCRIBE_S)
            self._connection, self.tried = connection, True
            self._stream.catch_up()
            await self._sockets.read_gathered(connection, self._stream.receive)
        self._on_hang_up()


async def accept_publishers(
    listener: socket.socket, sockets: Sockets, on_message: OnMessage
) -> None:
    """Subscribes to each publisher that dials the listener, until cancelled."""
    subscribed: set[asyncio.Task[None]] = set()

    async def subscribe(accepted: socket.socket) -> None:
        with accepted, surviving("subscribing to a pod that dialled us"), suppress(OSError):
            connection = Connection(accepted)
            await connection.open(b"SUB", SUBSCRIBE_TO_ALL)
            await sockets.read_gathered(connection, on_message)

    listener.setblocking(False)
    async with asyncio.TaskGroup() as publishers:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Out of file descriptors, for now.
                await asyncio.sleep(_FIRST_REDIAL_S)
                continue
            sockets.wake()  # If a pod is dialling again, its old connection is read first.
            if len(subscribed) >= MAX_PUBLISHERS:
                accepted.close()
                continue
            subscribed.add(task := publishers.create_task(subscribe(accepted)))
            task.add_done_callback(subscribed.discard)
