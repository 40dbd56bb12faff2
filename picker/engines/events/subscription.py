"""One dialled connection to a pod's event publisher, kept up for as long as it is wanted."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress

import zmq
from zmq.utils.monitor import parse_monitor_message

from picker.discovery import join_endpoint
from picker.engines.events.sockets import Sockets
from picker.engines.events.stream import EventStream

MUTE_S = 3.0
# The publisher learns of our subscription just after the handshake, and never confirms it.
_SUBSCRIBE_S = 0.05
_REDIAL_S = 0.25
_WATCHED = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED

_monitor_numbers = itertools.count()


class Subscription:
    """A SUB socket that feeds one stream, and is dialled again whenever it drops."""

    def __init__(
        self,
        sockets: Sockets,
        host: str,
        port: int,
        stream: EventStream,
        on_hang_up: Callable[[], None],
    ) -> None:
        self.port = port
        self.connected = False
        self.tried = False  # It has connected or been refused, at least once.
        self._sockets = sockets
        self._host = host
        self._stream = stream
        self._on_hang_up = on_hang_up
        self._changes: asyncio.Queue[int] = asyncio.Queue()

    def expect_message(self) -> None:
        """Dials again unless one comes soon: a relay can keep a dead connection open."""
        changes, messages = self._changes, self._stream.messages

        def hang_up_if_mute() -> None:
            if self._stream.messages == messages:
                changes.put_nowait(zmq.EVENT_DISCONNECTED)

        if self.connected:
            asyncio.get_running_loop().call_later(MUTE_S, hang_up_if_mute)

    async def run(self) -> None:
        # ZeroMQ would redial by itself, but not after a protocol error or an oversized frame.
        while True:
            try:
                with suppress(zmq.ZMQError):  # Out of file descriptors, for now.
                    await self._stay_connected()
            finally:
                self.connected, self.tried = False, True
            await asyncio.sleep(_REDIAL_S)

    async def _stay_connected(self) -> None:
        changes = self._changes = asyncio.Queue()
        monitor_address = f"inproc://monitor-{next(_monitor_numbers)}"
        monitor = None
        socket = self._sockets.open(zmq.SUB, self._stream.receive, ipv6=":" in self._host)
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
                    self._stream.catch_up()
                self.tried = True
            if self.connected:
                self.connected = False
                self._on_hang_up()
            while self._sockets.has_unread(socket):
                await asyncio.sleep(0.01)
        finally:
            # Reporting to a monitor that has gone would block ZeroMQ's only I/O thread.
            socket.disable_monitor()
            self._sockets.close(socket)
            if monitor is not None:
                self._sockets.close(monitor)
