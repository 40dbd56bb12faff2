"""ZeroMQ sockets read from the event loop, in turns and under one time budget.

zmq.asyncio makes a future for every message and gives a busy socket no reason to yield.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TypeAlias

import zmq

MAX_FRAME_BYTES = 16 << 20
MAX_QUEUED_MESSAGES = 256  # Per connection. Beyond it, batches wait in the pod's own queue.
HEARTBEAT_MS = 2000
HEARTBEAT_TIMEOUT_MS = 6000
_TURN_S = 0.002

Socket: TypeAlias = "zmq.Socket[bytes]"
OnMessage: TypeAlias = Callable[[list[bytes]], None]


class Sockets:
    def __init__(self) -> None:
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._handlers: dict[Socket, OnMessage] = {}
        # A socket's descriptor signals only once, so it stays here until it has been read dry.
        self._unread: dict[Socket, OnMessage] = {}
        self._turn_is_due = False

    def open(self, kind: int, on_message: OnMessage, *, ipv6: bool = False) -> Socket:
        socket = self._context.socket(kind)
        socket.set(zmq.LINGER, 0)
        socket.set(zmq.IPV6, ipv6)
        socket.set(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        socket.set(zmq.RCVHWM, MAX_QUEUED_MESSAGES)
        if kind == zmq.SUB:
            socket.set(zmq.HEARTBEAT_IVL, HEARTBEAT_MS)
            socket.set(zmq.HEARTBEAT_TIMEOUT, HEARTBEAT_TIMEOUT_MS)
            socket.set(zmq.HANDSHAKE_IVL, HEARTBEAT_TIMEOUT_MS)
            socket.set(zmq.CONNECT_TIMEOUT, HEARTBEAT_TIMEOUT_MS)
            socket.set(zmq.RECONNECT_IVL_MAX, 1000)
            socket.subscribe(b"")
        self._handlers[socket] = on_message
        asyncio.get_running_loop().add_reader(socket.fileno(), self._mark_unread, socket)
        # Connecting or sending can swallow the signal, so look once the caller has done that.
        self._mark_unread(socket)
        return socket

    def has_unread(self, socket: Socket) -> bool:
        return socket in self._unread

    def close(self, socket: Socket) -> None:
        if self._handlers.pop(socket, None) is not None:
            self._unread.pop(socket, None)
            asyncio.get_running_loop().remove_reader(socket.fileno())
            socket.close()

    def close_all(self) -> None:
        for socket in list(self._handlers):
            self.close(socket)
        self._context.term()

    def _mark_unread(self, socket: Socket) -> None:
        if socket in self._handlers:
            self._unread[socket] = self._handlers[socket]
            self._ask_for_turn()

    def _ask_for_turn(self) -> None:
        if self._unread and not self._turn_is_due:
            self._turn_is_due = True
            asyncio.get_running_loop().call_soon(self._take_turn)

    def _take_turn(self) -> None:
        unread = self._unread
        deadline = time.monotonic() + _TURN_S
        try:
            while unread and time.monotonic() < deadline:
                socket = next(iter(unread))
                on_message = unread.pop(socket)
                if frames := _receive(socket):
                    unread[socket] = on_message
                    on_message(frames)
        finally:
            self._turn_is_due = False
            self._ask_for_turn()


def _receive(socket: Socket) -> list[bytes] | None:
    try:
        return socket.recv_multipart(zmq.NOBLOCK)
    except zmq.Again:
        return None
