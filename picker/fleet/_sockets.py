"""ZeroMQ sockets read from the event loop, in turns and under one time budget.

zmq.asyncio makes a future for every message and gives a busy socket no reason to yield.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeAlias, cast

import zmq

MAX_FRAME_BYTES = 16 << 20
MAX_QUEUED_MESSAGES = 32  # Per connection. Beyond it, batches wait in the pod's own queue.
_CONNECT_TIMEOUT_MS = 6000
_KEEPALIVE_S = 3
_KEEPALIVE_PROBES = 2
_TURN_S = 0.002
_LONGEST_TURN_S = 0.008
# Plain numbers, as arithmetic on pyzmq's enums costs more than the calls that take them.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)

Socket: TypeAlias = "zmq.Socket[bytes]"
OnMessage: TypeAlias = Callable[[list[bytes]], None]
Step: TypeAlias = Callable[[], bool]  # A little work; true if there may be more.


class Sockets:
    def __init__(self) -> None:
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._readers: dict[Socket, Step] = {}
        # A socket's descriptor signals only once, so its step stays here until it is read dry.
        self._steps: dict[Step, None] = {}
        self._turn_is_due = False
        self._asked_cpu_s = 0.0

    def open(self, kind: int, on_message: OnMessage, *, ipv6: bool = False) -> Socket:
        socket = self._context.socket(kind)
        socket.set(zmq.LINGER, 0)
        socket.set(zmq.IPV6, ipv6)
        socket.set(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        socket.set(zmq.RCVHWM, MAX_QUEUED_MESSAGES)
        if kind == zmq.SUB:
            # TCP's heartbeats and not ZeroMQ's: with a full queue, those abort the process.
            socket.set(zmq.TCP_KEEPALIVE, 1)
            socket.set(zmq.TCP_KEEPALIVE_IDLE, _KEEPALIVE_S)
            socket.set(zmq.TCP_KEEPALIVE_INTVL, _KEEPALIVE_S)
            socket.set(zmq.TCP_KEEPALIVE_CNT, _KEEPALIVE_PROBES)
            socket.set(zmq.HANDSHAKE_IVL, _CONNECT_TIMEOUT_MS)
            socket.set(zmq.CONNECT_TIMEOUT, _CONNECT_TIMEOUT_MS)
            socket.set(zmq.RECONNECT_IVL_MAX, 1000)
            socket.subscribe(b"")
        step = self._readers[socket] = partial(_receive, socket, on_message)
        asyncio.get_running_loop().add_reader(socket.fileno(), self.work_in_turns, step)
        # Connecting or sending can swallow the signal, so look once the caller has done that.
        self.work_in_turns(step)
        return socket

    def has_unread(self, socket: Socket) -> bool:
        return self._readers.get(socket) in self._steps

    def close(self, socket: Socket) -> None:
        if self._readers.pop(socket, None) is not None:
            asyncio.get_running_loop().remove_reader(socket.fileno())
            socket.close()

    def close_all(self) -> None:
        for socket in list(self._readers):
            self.close(socket)
        self._steps.clear()
        self._context.term()

    def work_in_turns(self, step: Step) -> None:
        self._steps[step] = None
        self._ask_for_turn()

    def _ask_for_turn(self) -> None:
        if self._steps and not self._turn_is_due:
            self._turn_is_due, self._asked_cpu_s = True, time.thread_time()
            asyncio.get_running_loop().call_soon(self._take_turn)

    def _take_turn(self) -> None:
        steps = self._steps
        # Events get as much as other work has just had, or a busy picker would fall ever further
        # behind its pods. In CPU time, so that a throttled process does not lose its turn.
        now_cpu_s = time.thread_time()
        deadline = now_cpu_s + min(max(_TURN_S, now_cpu_s - self._asked_cpu_s), _LONGEST_TURN_S)
        try:
            while steps and time.thread_time() < deadline:
                step = next(iter(steps))
                del steps[step]
                steps[step] = None  # To the back first, so that a fault does not strand a socket.
                if not step():
                    del steps[step]
        finally:
            self._turn_is_due = False
            self._ask_for_turn()


def _receive(socket: Socket, on_message: OnMessage) -> bool:
    if socket.closed or not cast(int, socket.get(_EVENTS)) & _POLLIN:
        return False
    frames = [socket.recv(_NOBLOCK, copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(_NOBLOCK, copy=False))
    on_message([frame.bytes for frame in frames])
    return True
