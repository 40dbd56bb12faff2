"""Sets aside pods that fail fast or hang, and probes them back in with a request of our own."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

import aiohttp
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.core._health import Cause
from picker.core._names import address_of
from picker.core._pod import Pod
from picker.core._router import Router
from picker.extproc._names import RANK

_log = logging.getLogger(__name__)

_CHECK_S = 0.5
_SILENCE_S = 2.0
_PROBE_TIMEOUT_S = 3.0
# A pod with no metrics or events looks silent through every long answer.
_CLEARED_FOR_S = 10.0

_CAUSES: dict[Cause, str] = {
    "errors": "it answers with server errors",
    "unreachable": "requests cannot reach it",
    "hangs": "its requests make no progress",
}


async def generates(session: aiohttp.ClientSession, api_key: str | None, pod: Pod) -> bool:
    """Asks for one token. A refusal such as 401 shows only that it answers, which has to do."""
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    if pod.rank is not None:
        headers[RANK] = str(pod.rank)
    body = {"prompt": "ping", "max_tokens": 1} | ({"model": pod.models[0]} if pod.models else {})
    try:
        async with session.post(
            f"http://{address_of(pod.name)}/v1/completions",
            json=body,
            headers=headers,
            allow_redirects=False,
            raise_for_status=False,
            timeout=aiohttp.ClientTimeout(total=_PROBE_TIMEOUT_S),
        ) as response:
            return not is_server_fault(response.status)
    except (aiohttp.ClientError, OSError):
        return False


def is_server_fault(status: int) -> bool:
    return status >= 500 and status != 501


class SickPods(Collector):
    def __init__(
        self,
        router: Router,
        probe: Callable[[Pod], Awaitable[bool]],
        look_at: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`look_at` has the fleet check at once whether a pod takes connections, and its models."""
        self._router = router
        self._probe = probe
        self._look_at = look_at
        self._tended: dict[Pod, asyncio.Task[None]] = {}
        self.set_aside: frozenset[str] = frozenset()

    def erred(self, pod: Pod) -> None:
        self._look_at(pod.name)
        if pod.health.erred():
            self._put_aside(pod, "errors")

    def not_found(self, pod: Pod, model: str | None) -> None:
        """It may have unloaded what it listed. A name that a client made up causes no read."""
        if model in pod.models or model in pod.adapters:
            self._look_at(pod.name)

    def may_have_erred(self, pod: Pod) -> None:
        """A probe decides."""
        if self._router.pods.get(pod.name) is pod:
            self._tend(pod, "errors")

    def unreachable(self, pod: Pod) -> None:
        self._look_at(pod.name)
        self._put_aside(pod, "unreachable")

    def forget(self, name: str) -> None:
        self.set_aside -= {name}
        for pod in [pod for pod in self._tended if pod.name == name]:
            self._tended.pop(pod).cancel()

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_CHECK_S)
                now_s = time.monotonic()
                for pod in self._router.pods.values():
                    if pod.load.in_flight and _is_silent(pod, now_s):
                        self._tend(pod)
        finally:
            for task in self._tended.values():
                task.cancel()

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily("picker_pod_sick", "1 while set aside.", labels=["endpoint"])
        for name in self._router.pods:
            family.add_metric([name], name in self.set_aside)
        yield family

    def _put_aside(self, pod: Pod, cause: Cause) -> None:
        if pod.health.set_aside or self._router.pods.get(pod.name) is not pod:
            return
        pod.health.cause = cause
        self.set_aside |= {pod.name}
        _log.warning("pod %s is set aside until it passes a probe: %s", pod.name, _CAUSES[cause])
        self._tend(pod)

    def _tend(self, pod: Pod, suspicion: Cause = "hangs") -> None:
        if pod not in self._tended or self._tended[pod].done():
            self._tended[pod] = asyncio.create_task(self._examine(pod, suspicion))

    async def _examine(self, pod: Pod, suspicion: Cause) -> None:
        health = pod.health
        if not health.set_aside:
            if await self._is_alive(pod):
                health.excuse_silence(time.monotonic() + _CLEARED_FOR_S)
            else:
                self._put_aside(pod, suspicion)
        while health.set_aside:
            await asyncio.sleep(health.rest_s)
            health.rested()
            if await (self._is_alive if health.cause == "hangs" else self._probe)(pod):
                health.restore(time.monotonic())
                self.set_aside -= {pod.name}
                _log.info("pod %s passed a probe, and is back in use", pod.name)

    async def _is_alive(self, pod: Pod) -> bool:
        """On a busy pod the probe can wait in line, while other requests move."""
        progress_s = pod.health.progress_s
        return await self._probe(pod) or pod.health.progress_s > progress_s


def _is_silent(pod: Pod, now_s: float) -> bool:
    return pod.health.silence_s(now_s) > _SILENCE_S + 2 * pod.load.next_prefill_s()
