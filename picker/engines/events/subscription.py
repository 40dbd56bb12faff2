"""One dialled connection to a pod's event publisher, kept up for as long as it is wanted."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress

import zmq
from zmq.utils.monitor import parse_monitor_message

from picker.discovery import join_endpoint
from picker.engines.events.sockets import OnMessage, Sockets

MUTE_S = 3.0
# The publisher learns of our subscription just after the handshake, and never confirms it.
_SUBSCRIBE_S = 0.05
_REDIAL_S = 0.25
_WATCHED = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED

_monitor_numbers = itertools.count()


class Subscription:
    def __init__(
        self,
        sockets: Sockets,
        host: str,
        port: int,
        on_message: OnMessage,
        on_connected: Callable[[], None],
        on_hang_up: Callable[[], None],
    ) -> None:
        self.port = port
        self.connected = False
        self.tried = False  # It has connected or been refused, at least once.
        self._sockets = sockets
        self._host = host
        self._on_message = on_message
        self._on_connected = on_connected
        self._on_hang_up = on_hang_up
        self._changes: asyncio.Queue[int] = asyncio.Queue()
        self._giving_up: asyncio.TimerHandle | None = None

    def expect_message(self) -> None:
        """Dials again unless one comes soon: a relay can keep a dead connection open."""
        if self.connected and self._giving_up is None:
            self._giving_up = asyncio.get_running_loop().call_later(
                MUTE_S, self._changes.put_nowait, zmq.EVENT_DISCONNECTED
            )

    async def run(self) -> None:
        # ZeroMQ would redial by itself, but not after a protocol error or an oversized frame.
        while True:
            try:
                with suppress(zmq.ZMQError):  # Out of file descriptors, for now.
                    await self._stay_connected()
            finally:
                self.connected, self.tried = False, True
            await asyncio.sleep(_REDIAL_S)

    def _receive(self, frames: list[bytes]) -> None:
        self._stop_expecting()
        self._on_message(frames)

    def _stop_expecting(self) -> None:
        if self._giving_up:
            self._giving_up.cancel()
            self._giving_up = None

    async def _stay_connected(self) -> None:
        changes = self._changes = asyncio.Queue()
        monitor_address = f"inproc://monitor-{next(_monitor_numbers)}"
        monitor = None
        socket = self._sockets.open(zmq.SUB, self._receive, ipv6=":" in self._host)
        try:
            socket.monitor(monitor_address, _WATCHED)
            monitor = self._sockets.open(
                zmq.PAIR, lambda frames: changes.put_nowait(parse_monitor_message(frames)["event"])
            )
            monitor.connect(monitor_address)
            socket.connect(f"tcp://{join_endpoint(self._host, self.port)}")
            while (change := await changes.get()) != zmq.EVENT_DISCONNECTED:
                if change == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    await asyncio.sleep(_SUBSCRIBE_S)
                    self.connected = True
                    self._on_connected()
                self.tried = True
            if self.connected:
                self.connected = False
                self._on_hang_up()
            while self._sockets.has_unread(socket):
                await asyncio.sleep(0.01)
        finally:
            self._stop_expecting()
            # Reporting to a monitor that has gone would block ZeroMQ's only I/O thread.
            socket.disable_monitor()
            self._sockets.close(socket)
            if monitor is not None:
                self._sockets.close(monitor)
