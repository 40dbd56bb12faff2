"""Holds requests back while every pod that could serve them has too long a queue of its own."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.core import FairQueue, Waiter
from picker.extproc import DROPPED_REASON, Refusal, Route
from picker.faults import surviving
from picker.server.config import LiveConfig

_TICK_S = 0.005
# With no pod at all, only discovery can end the wait.
_EMPTY_TICK_S = 0.05

# Our word for it: the status, llm-d's word, and the message.
_REFUSALS = {
    "queue_full": (429, "rejected-saturated", "The pool is overloaded, and its queue is full."),
    "queue_timeout": (429, "rejected-ttl-expired", "The pool is overloaded: no pod had room."),
    "no_endpoints": (503, "rejected-no-endpoints", "No pod can take this request yet."),
}

# Whether some pod's wait is within this many seconds; None if there is no pod.
_HasRoom: TypeAlias = Callable[[float], bool | None]


@dataclass(slots=True)
class _Held:
    has_room: _HasRoom
    send: Callable[[], Route | Refusal]
    since_s: float
    verdict: "asyncio.Future[Route | Refusal]"


class AdmissionQueue(Collector):
    """Gives the core's fair queue a clock, and sends or refuses each request in its turn."""

    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self._queue: FairQueue[_Held] = FairQueue()
        self._timer: asyncio.TimerHandle | None = None
        self._shed = dict.fromkeys(_REFUSALS, 0)

    @property
    def is_on(self) -> bool:
        return self.budget_s is not None

    @property
    def budget_s(self) -> float | None:
        return self._config.settings.queue_budget

    @property
    def timeout_s(self) -> float:
        return self._config.settings.queue_timeout

    @property
    def size(self) -> int:
        return len(self._queue)

    async def admit(
        self,
        has_room: _HasRoom,
        send: Callable[[], Route | Refusal],
        *,
        priority: int,
        tenant: str | None,
        destination: Hashable,
        tokens: int,
    ) -> Route | Refusal:
        """Neither function may raise.

        The queue calls `send` itself, so that the next request sees this one's reservation.
        """
        held = _Held(has_room, send, time.monotonic(), asyncio.get_running_loop().create_future())
        waiter = Waiter(held, priority, tenant, destination, tokens)
        self._queue.add(waiter)
        self._serve()
        try:
            return await held.verdict
        finally:
            self._queue.remove(waiter)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("picker_queue_size", "Requests held back.", self.size)
        shed = CounterMetricFamily("picker_shed", "Requests turned away.", labels=["reason"])
        for kind, requests in self._shed.items():
            shed.add_metric([kind], requests)
        yield shed

    def _serve(self) -> None:
        settings, queue = self._config.settings, self._queue
        budget_s = math.inf if settings.queue_budget is None else settings.queue_budget
        tick_s = _EMPTY_TICK_S

        def can_go(held: _Held) -> bool:
            nonlocal tick_s
            if (has_room := held.has_room(budget_s)) is not None:
                tick_s = _TICK_S
            return bool(has_room)

        while waiter := queue.pop(can_go):
            if not waiter.item.verdict.done():  # Its client can have left a moment ago.
                waiter.item.verdict.set_result(waiter.item.send())
        too_old_s = time.monotonic() - settings.queue_timeout
        while (waiter := queue.oldest) and waiter.item.since_s <= too_old_s:
            queue.remove(waiter)
            self._refuse(waiter.item, "queue_timeout")
        for _ in range(len(queue) - math.ceil(settings.queue_size / settings.workers)):
            self._refuse(queue.shed().item, "queue_full")
        if queue and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(tick_s, self._tick)

    def _tick(self) -> None:
        self._timer = None
        with surviving("serving the queue"):
            self._serve()
        if self._queue and self._timer is None:  # After a fault, or its requests would be stranded.
            self._timer = asyncio.get_running_loop().call_later(_EMPTY_TICK_S, self._tick)

    def _refuse(self, held: _Held, kind: str) -> None:
        if held.verdict.done():
            return
        kind = "no_endpoints" if held.has_room(0) is None else kind
        self._shed[kind] += 1
        # Those still in line have waited this long, and a retry would join them.
        oldest = self._queue.oldest
        since_s = oldest.item.since_s if oldest else held.since_s
        held.verdict.set_result(refusal(kind, time.monotonic() - since_s))


def refusal(kind: str, retry_after_s: float, message: str | None = None) -> Refusal:
    status, reason, usual_message = _REFUSALS[kind]
    headers = {DROPPED_REASON: reason, "retry-after": str(max(1, math.ceil(retry_after_s)))}
    return Refusal(status, kind, message or usual_message, headers)
