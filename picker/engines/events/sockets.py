"""ZeroMQ sockets read from the event loop, in turns and under one time budget.

zmq.asyncio makes a future for every message and gives a busy socket no reason to yield.
"""

import asyncio
import selectors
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
# A stream stores a block at a time, and waking for each costs more than applying it. The router
# remembers its own picks, so it can hear of them this much later.
GATHER_S = 0.025
_TURN_S = 0.002
_LONGEST_TURN_S = 0.008
_NOBLOCK = int(zmq.NOBLOCK)  # Converting pyzmq's enum costs more than the call that takes it.

Socket: TypeAlias = "zmq.Socket[bytes]"
OnMessage: TypeAlias = Callable[[list[bytes]], None]
Step: TypeAlias = Callable[[], bool]  # A little work; true if there may be more.


class Sockets:
    """All of the picker's ZeroMQ sockets, and the queue of deferred work that reads them."""

    def __init__(self) -> None:
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._readers: dict[Socket, Step] = {}
        # A socket's descriptor signals only once, so its step stays here until it is read dry.
        self._steps: dict[Step, float] = {}  # Since when each has had work.
        self._turn_is_due = False
        self._asked_cpu_s = 0.0
        self._subscribers = selectors.DefaultSelector()
        self._gathering: asyncio.TimerHandle | None = None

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
        if kind == zmq.SUB:
            self._subscribers.register(socket.fileno(), selectors.EVENT_READ, step)
            if self._gathering is None:
                self._gather()
        else:
            asyncio.get_running_loop().add_reader(socket.fileno(), self.work_in_turns, step)
        # Connecting or sending can swallow the signal, so look once the caller has done that.
        self.work_in_turns(step)
        return socket

    def has_unread(self, socket: Socket) -> bool:
        self.work_in_turns(self._readers[socket])  # Asking can swallow the signal.
        return bool(cast(int, socket.get(zmq.EVENTS)) & zmq.POLLIN)

    def close(self, socket: Socket) -> None:
        if self._readers.pop(socket, None) is not None:
            if socket.fileno() in self._subscribers.get_map():
                self._subscribers.unregister(socket.fileno())
            else:
                asyncio.get_running_loop().remove_reader(socket.fileno())
            socket.close()

    def close_all(self) -> None:
        for socket in list(self._readers):
            self.close(socket)
        self._steps.clear()
        if self._gathering is not None:
            self._gathering.cancel()
        asyncio.get_running_loop().remove_reader(self._subscribers.fileno())
        self._subscribers.close()
        self._context.term()

    def work_in_turns(self, step: Step) -> None:
        """Defers work: `step` is called in turn with the others until it returns false."""
        self._steps.setdefault(step, time.monotonic())
        self._ask_for_turn()

    def behind_s(self) -> float:
        """How long the busiest socket has gone without being read dry."""
        return time.monotonic() - min(self._steps.values()) if self._steps else 0.0

    def _gather(self) -> None:
        """Subscribers are read at once after a quiet spell, and then on a timer until the next."""
        loop, ready = asyncio.get_running_loop(), self._subscribers.select(0)
        for key, _ in ready:
            self.work_in_turns(key.data)
        if not ready:
            self._gathering = None
            loop.add_reader(self._subscribers.fileno(), self._gather)
            return
        if self._gathering is None:
            loop.remove_reader(self._subscribers.fileno())
        self._gathering = loop.call_later(GATHER_S, self._gather)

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
                # To the back first, so that a fault does not strand a socket.
                steps[step] = steps.pop(step)
                if not step():
                    del steps[step]
        finally:
            self._turn_is_due = False
            self._ask_for_turn()


def _receive(socket: Socket, on_message: OnMessage) -> bool:
    """Reads one message. For a KV event, `on_message` is `EventStream.receive`."""
    if socket.closed:
        return False
    try:
        frames = [socket.recv(_NOBLOCK, copy=False)]
    except zmq.Again:
        return False
    while frames[-1].more:
        frames.append(socket.recv(_NOBLOCK, copy=False))
    on_message([frame.bytes for frame in frames])
    return True
