"""Ejects pods that fail or hang, passes over those that are full, and brings both back.

A failed request is only a suspicion, since a client, Envoy or our own lag can be its cause. The
evidence is a probe: a small request of our own, sent straight to the pod.

A pod is ejected when a probe cannot connect, when two probes fail, or when one fails after three
requests in a row have. It is back once a probe passes.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.core import Cause, Pod, Router
from picker.server.health.lag import LoopLag
from picker.server.health.pod_calls import Origin, ProbeResult
from picker.tasks import spawn

_log = logging.getLogger(__name__)

_CHECK_S = 0.5
_SILENCE_S = 2.0
# A pod with no metrics or events looks silent through every long answer.
_CLEARED_FOR_S = 10.0
# Between two probes of a pod that is in use or full, so that no client can have it probed faster.
_PROBE_GAP_S = 0.5

_CAUSES: dict[Cause, str] = {
    "errors": "it answers with server errors",
    "unreachable": "requests cannot reach it",
    "hangs": "its requests make no progress",
}


@dataclass(slots=True)
class _Suspicion:
    origin: Origin
    silent_since_s: float  # A client that gives up and retries does not move this.
    is_new: bool = True  # Something has happened since the last probe began.
    needs_errors: bool = True  # Whether a failed probe counts only after errors in a row.
    task: asyncio.Task[None] | None = None


class Ejector(Collector):
    """Hears how each request ended, and keeps the sets of ejected and of full pods."""

    def __init__(
        self,
        router: Router,
        probe: Callable[[Pod, Origin], Awaitable[ProbeResult]],
        lag: LoopLag,
        look_at: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`look_at` has the fleet check at once whether a pod takes connections, and its models."""
        self._router = router
        self._probe = probe
        self._lag = lag
        self._look_at = look_at
        self._suspects: dict[Pod, _Suspicion] = {}
        self.ejected: frozenset[str] = frozenset()
        self.full: frozenset[str] = frozenset()  # Healthy, and used only if all others are too.

    def progressed(self, pod: Pod, now_s: float) -> None:
        pod.health.progress_s = now_s

    def answered(self, pod: Pod) -> None:
        pod.health.answered()
        if pod.name in self.full:
            self.full -= {pod.name}  # That request's place is free.

    def erred(self, pod: Pod, origin: Origin) -> None:
        """It answered with a server error, before or inside the stream, or hung up."""
        self._look_at(pod.name)
        pod.health.errors += 1
        if pod.health.keeps_failing and pod.health.failed_probe:
            self._eject(pod, "errors")
        self._suspect(pod, origin, needs_errors=True)

    def may_be_unfit(self, pod: Pod, origin: Origin) -> None:
        """It may be full or down. A request can draw 503 from any pod, by asking too much."""
        self._look_at(pod.name)
        self._suspect(pod, origin)

    def passed_over(self, pod: Pod, origin: Origin, *, was_served: bool = True) -> None:
        """It would not take a request. If another pod then served it, this one is likely full."""
        if was_served and self._is_member(pod):
            self.full |= {pod.name}
        self.may_be_unfit(pod, origin)

    def not_found(self, pod: Pod, model: str | None) -> None:
        """It may have unloaded what it listed. A name that a client made up causes no read."""
        if model in pod.models or model in pod.adapters:
            self._look_at(pod.name)

    def forget(self, name: str) -> None:
        self.ejected -= {name}
        self.full -= {name}
        for pod in [pod for pod in self._suspects if pod.name == name]:
            if task := self._suspects.pop(pod).task:
                task.cancel()

    async def run(self) -> None:
        """Looks for pods that hang."""
        try:
            while True:
                await asyncio.sleep(_CHECK_S)
                now_s = time.monotonic()
                for pod in self._router.pods.values():
                    if pod.load.in_flight and pod not in self._suspects and _is_silent(pod, now_s):
                        self._suspect(pod, Origin())
        finally:
            for pod in list(self._suspects):
                self.forget(pod.name)

    def collect(self) -> Iterator[Metric]:
        for name, text, pods in (
            ("picker_pod_sick", "1 while ejected.", self.ejected),
            ("picker_pod_full", "1 while passed over for turning requests away.", self.full),
        ):
            family = GaugeMetricFamily(name, text, labels=["endpoint"])
            for pod in self._router.pods:
                family.add_metric([pod], pod in pods)
            yield family

    def _is_member(self, pod: Pod) -> bool:
        return self._router.pods.get(pod.name) is pod

    def _suspect(self, pod: Pod, origin: Origin, *, needs_errors: bool = False) -> None:
        if suspicion := self._suspects.get(pod):
            suspicion.is_new, suspicion.origin = True, origin
            suspicion.needs_errors &= needs_errors
        elif self._is_member(pod):
            now_s = time.monotonic()
            since_s = now_s - max(0.0, pod.health.silence_s(now_s)) if pod.in_flight else now_s
            suspicion = self._suspects[pod] = _Suspicion(origin, since_s, needs_errors=needs_errors)
            suspicion.task = spawn(self._examine(pod, suspicion))

    async def _examine(self, pod: Pod, suspicion: _Suspicion) -> None:
        """Probes the pod until nothing more stands against it."""
        health = pod.health
        try:
            while suspicion.is_new or health.is_ejected or pod.name in self.full:
                suspicion.is_new = False
                started_s, progress_s = time.monotonic(), health.progress_s
                result = await self._probe(pod, suspicion.origin)
                # On a busy pod the probe can wait in line, while other requests move.
                has_moved = health.progress_s > progress_s and health.cause in (None, "hangs")
                if result == "timed_out" and has_moved:
                    result = "passed"
                is_late = result == "timed_out" and self._lag.was_behind_since(started_s)
                if result == "timed_out" and _may_be_prefilling(pod, suspicion):
                    suspicion.is_new = True  # No verdict yet.
                elif result != "not_sent" and not is_late:
                    self._judge(pod, result, suspicion)
                must_rest = health.is_ejected or (health.keeps_failing and pod.name in self.full)
                await asyncio.sleep(health.rest_s if must_rest else _PROBE_GAP_S)
                if must_rest:
                    health.rested()
        finally:
            if self._suspects.get(pod) is suspicion:  # After a fault here, it is in use again.
                health.cause, suspicion.task = None, None
                self.forget(pod.name)

    def _judge(self, pod: Pod, result: ProbeResult, suspicion: _Suspicion) -> None:
        health = pod.health
        health.failed_probe = result in ("failed", "unreachable", "timed_out")
        # A pod that will not be probed is spared traffic for a while, but never ejected.
        is_doubted = result == "declined" and health.keeps_failing and pod.name not in self.full
        is_full = result == "full" or is_doubted
        self.full = self.full | {pod.name} if is_full else self.full - {pod.name}
        if result == "unreachable":
            self._eject(pod, "unreachable")
        elif health.failed_probe:
            if health.keeps_failing or not suspicion.needs_errors:
                self._eject(pod, "hangs" if result == "timed_out" else "errors")
            else:  # Other requests still succeed there, so it takes a second failed probe.
                suspicion.is_new, suspicion.needs_errors = True, False
        elif health.is_ejected:
            health.restore(time.monotonic())
            self.ejected -= {pod.name}
            _log.info("pod %s passed a probe, and is back in use", pod.name)
        elif not suspicion.needs_errors:
            health.excuse_silence(time.monotonic() + _CLEARED_FOR_S)

    def _eject(self, pod: Pod, cause: Cause) -> None:
        if not pod.health.is_ejected and self._is_member(pod):
            pod.health.cause = cause
            self.ejected |= {pod.name}
            _log.warning("pod %s is ejected until it passes a probe: %s", pod.name, _CAUSES[cause])


def _is_silent(pod: Pod, now_s: float) -> bool:
    return pod.health.silence_s(now_s) > _SILENCE_S + 2 * pod.load.next_prefill_s()


def _may_be_prefilling(pod: Pod, suspicion: _Suspicion) -> bool:
    """A prefill can be one step of the engine, in which it shows nothing and answers no probe."""
    silence_s = time.monotonic() - max(suspicion.silent_since_s, pod.health.progress_s)
    return not pod.health.is_ejected and silence_s < pod.load.longest_prefill_s()
