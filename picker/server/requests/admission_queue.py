"""Runs the core's admission queue on the event loop, with the settings in force."""

import asyncio
import math
import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.core import Admission, Limits, Router, Targets, Ticket
from picker.extproc import DROPPED_REASON, Refusal
from picker.faults import surviving
from picker.server.config import LiveConfig
from picker.server.settings import Settings

# Bodies that are held for cache or for pacing get this share of --max-buffered-mb, and so crowd out
# no others.
_HELD_BUFFER_SHARE = 0.5
_LONGEST_PACING = 3  # Times the target for the first token.
# The queue ends a wait at its next look, which can be this much later.
_LATE_SHARE, _LATE_S = 0.01, 1.0
_DRAIN_WAIT_SHARE = 0.25  # Of --drain-timeout. The rest is for the answer.

# Our word for it: the status, llm-d's word, and the message.
_REFUSALS = {
    "queue_full": (429, "rejected-saturated", "The pool is overloaded, and its queue is full."),
    "queue_timeout": (429, "rejected-ttl-expired", "The pool is overloaded: no pod had room."),
    "no_endpoints": (503, "rejected-no-endpoints", "No pod can take this request yet."),
}


class AdmissionQueue(Collector):
    """Gives `Admission` a clock, and wakes each request when its turn has come."""

    def __init__(self, config: LiveConfig, router: Router) -> None:
        self._config = config
        self._settings = config.settings
        self._is_draining = False
        self._limits = _limits_of(config.settings, is_draining=False)
        self._admission = Admission(router, self._limits)
        self._turns: dict[Ticket, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = math.inf
        self._shed = dict.fromkeys(_REFUSALS, 0)
        self._held_requests = {"cache": 0, "pacing": 0}
        self._held_s = {"cache": 0.0, "pacing": 0.0}

    @property
    def limits(self) -> Limits:
        if self._settings is not self._config.settings:
            self._renew_limits()
        return self._limits

    @property
    def longest_wait_s(self) -> float:
        limits = self.limits
        unplaced_s = max(limits.cache_wait_s, 0.0 if limits.budget_s is None else limits.timeout_s)
        paced_s = _LONGEST_PACING * limits.targets.ttft_s if limits.targets else 0.0
        return (unplaced_s + paced_s) * (1 + _LATE_SHARE) + _LATE_S

    @property
    def size(self) -> int:
        return len(self._admission)

    async def admit(self, ticket: Ticket) -> Refusal | None:
        """Waits for the request's turn. The ticket may have a reservation even if cancelled."""
        turn = self._turns[ticket] = asyncio.get_running_loop().create_future()
        self._admission.add(ticket)
        try:
            self._advance()
            if not turn.done():
                # The proxy waits only as long as it was told to, whatever a reload allows later.
                await asyncio.wait([turn], timeout=self.longest_wait_s)
        finally:
            del self._turns[ticket]
            self._admission.remove(ticket)
        for reason, held_s in (("cache", ticket.cache_wait_s), ("pacing", ticket.paced_s)):
            self._held_requests[reason] += held_s > 0
            self._held_s[reason] += held_s
        if ticket.refusal is None:
            return None
        self._shed[ticket.refusal] += 1
        # Those still in line have waited this long, and a retry would join them.
        since_s = self._admission.oldest_arrival_s or ticket.arrival_s
        return refusal(ticket.refusal, time.monotonic() - since_s)

    def drain(self) -> None:
        """Shortens the wait for cache, so that stopping cuts off no request that was held."""
        self._is_draining = True
        self._renew_limits()
        self._advance()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("picker_queue_size", "Requests held back.", self.size)
        for name, text, counts in (
            ("picker_shed", "Requests turned away.", self._shed),
            ("picker_held", "Requests sent after a hold.", self._held_requests),
            ("picker_held_seconds", "The length of those holds.", self._held_s),
        ):
            family = CounterMetricFamily(name, text, labels=["reason"])
            for reason, count in counts.items():
                family.add_metric([reason], count)
            yield family

    def _renew_limits(self) -> None:
        self._settings = self._config.settings
        self._limits = _limits_of(self._settings, is_draining=self._is_draining)
        self._admission.set_limits(self._limits)

    def _advance(self) -> None:
        _ = self.limits  # Takes up a reloaded config.
        now_s = time.monotonic()
        with surviving("serving the queue"):
            for ticket in self._admission.advance(now_s):
                self._wake(ticket)
            self._set_timer(now_s)
            return
        for ticket in self._turns:  # A fault must strand none. Each now picks its own pod.
            self._admission.remove(ticket)
            self._wake(ticket)

    def _wake(self, ticket: Ticket) -> None:
        if not self._turns[ticket].done():  # A fault can come after it was woken.
            self._turns[ticket].set_result(None)

    def _set_timer(self, now_s: float) -> None:
        if (wake_s := self._admission.wake_s) < self._timer_s:
            if self._timer:
                self._timer.cancel()
            self._timer_s = wake_s
            self._timer = asyncio.get_running_loop().call_later(wake_s - now_s, self._tick)

    def _tick(self) -> None:
        self._timer, self._timer_s = None, math.inf
        self._advance()


def _limits_of(settings: Settings, *, is_draining: bool) -> Limits:
    """The baseline policies are for comparison, so they get neither lever."""
    size = math.ceil(settings.queue_size / settings.workers)
    limits = Limits(settings.queue_budget, settings.queue_timeout, size)
    if settings.policy != "cost" or settings.shadow:
        return limits
    ttft_s, tpot_s = settings.ttft_slo, settings.tpot_slo
    buffer_bytes = (settings.max_buffered_mb << 20) / settings.workers
    drain_s = _DRAIN_WAIT_SHARE * settings.drain_timeout if is_draining else math.inf
    return limits._replace(
        cache_wait_s=min(settings.admission_wait, drain_s),
        held_bytes=_HELD_BUFFER_SHARE * buffer_bytes,
        targets=Targets(ttft_s, tpot_s) if ttft_s and tpot_s else None,
    )


def refusal(kind: str, retry_after_s: float, message: str | None = None) -> Refusal:
    status, reason, usual_message = _REFUSALS[kind]
    headers = {DROPPED_REASON: reason, "retry-after": str(max(1, math.ceil(retry_after_s)))}
    return Refusal(status, kind, message or usual_message, headers)
