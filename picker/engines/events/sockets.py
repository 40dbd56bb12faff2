"""When the event connections are read: together, in turns, and under one time budget.

A pod announces each block of each answer, and waking for one costs more than applying it. So
messages gather in the kernel between reads:

    nothing came in the last wait           the next message is read at once
    a look-up lately, or a prefill open     every `GATHER_S`
    neither ("dozing")                      ever more seldom, until `wake` is called

A look-up calls `wake` first. So what it sees is at most `GATHER_S` old, unless more has gathered
than one turn can apply.
"""

import asyncio
import selectors
import time
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from picker.engines.events.connection import Connection, OnMessage
from picker.faults import surviving

# The router remembers its own picks, so it can hear of them this much later.
GATHER_S = 0.025
LONGEST_GATHER_S = 0.5  # Well under the time after which a stream counts as quiet.
_TURN_S = 0.002
_LONGEST_TURN_S = 0.008

Step: TypeAlias = Callable[[], bool]  # A little work; true if there may be more.


class Sockets:
    """The event connections that are being read, and the queue of deferred work that reads them.

    It is the index's `EventFeed`.
    """

    def __init__(self) -> None:
        # Whether an event may end a prefill, so that it must not wait long.
        self.is_awaited: Callable[[], bool] = lambda: True
        self._steps: dict[Step, float] = {}  # Since when each has had work.
        self._turn_is_due = False
        self._asked_cpu_s = 0.0
        self._subscribers = selectors.DefaultSelector()
        self._gathering: asyncio.TimerHandle | None = None  # With none, a message wakes us.
        self._is_dozing = False  # Whether that timer is set for longer than `GATHER_S`.
        self._woken_at = self._gathered_at = 0.0

    async def read(self, connection: Connection, on_message: OnMessage) -> None:
        """Hands over each message as it comes, until the connection ends."""
        loop, descriptor = asyncio.get_running_loop(), connection.socket.fileno()
        loop.add_reader(descriptor, self.work_in_turns, partial(connection.read, on_message))
        try:
            await connection.ended.wait()
        finally:
            connection.ended.set()
            loop.remove_reader(descriptor)

    async def read_gathered(self, connection: Connection, on_message: OnMessage) -> None:
        """As `read`, but messages wait to be read with others."""

        def step() -> bool:
            if connection.read(on_message):
                return True
            if connection.decoder.is_mid_message and not connection.ended.is_set():
                self._wake_on_arrival()  # A large batch must not wait once for each TCP window.
            return False

        self._subscribers.register(connection.socket, selectors.EVENT_READ, step)
        try:
            if connection.early_messages:
                self.work_in_turns(step)
            if self._gathering is None:
                self._wake_on_arrival()
            await connection.ended.wait()
        finally:
            connection.ended.set()
            self._subscribers.unregister(connection.socket)

    def wake(self) -> None:
        """Ends any doze: applies what has gathered, and reads every `GATHER_S` for a while."""
        self._woken_at = time.monotonic()
        if self._is_dozing:
            self._gather(_LONGEST_TURN_S)

    def now_s(self) -> float:
        return time.monotonic()

    def has_applied_until(self, moment_s: float) -> bool:
        """Whether all that pods sent by then is applied. It may take `GATHER_S` to reach us."""
        read_s = time.monotonic() if self._gathering is None else self._gathered_at
        return min([read_s, *self._steps.values()]) > moment_s + GATHER_S

    def close(self) -> None:
        """Stops all timers and deferred work. Every read must have ended first."""
        self._steps.clear()
        self._stop_waiting()
        self._subscribers.close()

    def work_in_turns(self, step: Step) -> None:
        """Defers work: `step` is called in turn with the others until it returns false."""
        self._steps.setdefault(step, time.monotonic())
        self._ask_for_turn()

    def behind_s(self) -> float:
        """How long the busiest socket has gone without being read dry."""
        return time.monotonic() - min(self._steps.values()) if self._steps else 0.0

    def _gather(self, budget_s: float = _TURN_S) -> None:
        """Reads the subscribers that have messages, and sets when to look again."""
        if not (ready := self._subscribers.select(0)):
            self._wake_on_arrival()
            return
        now_s = self._gathered_at = time.monotonic()
        for key, _ in ready:
            self._steps.setdefault(key.data, now_s)
        # The longer that no look-up has come, the longer the next is likely to take.
        wait_s = 0.0 if self.is_awaited() else min((now_s - self._woken_at) / 2, LONGEST_GATHER_S)
        self._stop_waiting()
        self._is_dozing = wait_s > GATHER_S
        self._gathering = asyncio.get_running_loop().call_later(max(wait_s, GATHER_S), self._gather)
        self._work(budget_s)

    def _wake_on_arrival(self) -> None:
        self._stop_waiting()
        asyncio.get_running_loop().add_reader(self._subscribers.fileno(), self._gather)

    def _stop_waiting(self) -> None:
        if self._gathering is None:
            asyncio.get_running_loop().remove_reader(self._subscribers.fileno())
        else:
            self._gathering.cancel()
        self._gathering, self._is_dozing = None, False

    def _ask_for_turn(self) -> None:
        if self._steps and not self._turn_is_due:
            self._turn_is_due, self._asked_cpu_s = True, time.thread_time()
            asyncio.get_running_loop().call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._turn_is_due = False
        # Events get as much as other work has just had, or a busy picker would fall ever further
        # behind its pods.
        self._work(min(max(_TURN_S, time.thread_time() - self._asked_cpu_s), _LONGEST_TURN_S))

    def _work(self, budget_s: float) -> None:
        """Runs steps for this much CPU time. On the wall clock, throttling would end the turn."""
        steps, deadline = self._steps, time.thread_time() + budget_s
        # A step that is added meanwhile runs in this turn, and must not ask for another.
        was_due, self._turn_is_due = self._turn_is_due, True
        with surviving("reading KV events"):
            while steps and time.thread_time() < deadline:
                step = next(iter(steps))
                # To the back first, so that a fault does not strand a socket.
                steps[step] = steps.pop(step)
                if not step():
                    del steps[step]
        self._turn_is_due = was_due
        self._ask_for_turn()
