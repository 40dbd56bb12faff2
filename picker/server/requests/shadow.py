"""A request that the user's own balancer routes. We note what we would have done, and no more.

If a shadow picker is attached in line by mistake, it passes everything straight on, but Envoy then
waits for it.
"""

import asyncio
import time

from picker.core import Reservation
from picker.extproc import RequestRead, Route
from picker.faults import surviving
from picker.server.requests.request import RoutedRequest

# How long after a response we wait for the KV events that name the pod behind a Service.
EVENT_GRACE_S = 0.5


class ShadowRequest(RoutedRequest):
    """A request that we score and record, but do not route."""

    _held_before: frozenset[str] = frozenset()

    async def pick(self, request: RequestRead) -> Route:
        """Returns no destination: a watching exchange has no use for one."""
        self._checker.identify(request, self._result)
        await self._read(request.body)
        router, result = self._router, self._result
        with surviving("picking a pod"):
            self._request = self._routing_request(self._eligibility.pods_for(result.parsed, None))
            result.decision = router.preview(self._request, time.monotonic())
            if result.decision:
                result.would_pick = result.decision.chosen.pod
            if result.prompt:
                self._held_before = router.pods_confirming(result.prompt)
        return Route("")

    def _follow(self, served_by: str) -> None:
        """A Service is no member, and an address does not say which of its ranks served."""
        pod = self._router.pods.get(served_by)
        if pod is not None and pod.rank is None:
            self._served_on(served_by)

    def _served_on(self, name: str) -> None:
        """Only what was really served enters the index and the load."""
        result = self._result
        if result.pod is None and (
            reservation := self._router.place(self._request, name, time.monotonic())
        ):
            self._reservation = reservation
            result.sent_to(reservation.pod)
            result.candidate = result.candidate_at_pick(name)
            self._recorder.sent(name)

    def _judge_health(self, reservation: Reservation) -> None:
        """Their balancer decides which pods are fit."""

    def _on_first_token(self, now_s: float) -> None:
        self._find_by_events()
        super()._on_first_token(now_s)

    def _finish(self, ended_s: float) -> None:
        self._find_by_events()
        result = self._result
        if result.pod is None and result.prompt and result.status == 200:
            asyncio.get_running_loop().call_later(EVENT_GRACE_S, self._finish_late, ended_s)
        else:
            super()._finish(ended_s)

    def _finish_late(self, ended_s: float) -> None:
        self._find_by_events()
        super()._finish(ended_s)

    def _find_by_events(self) -> None:
        """The pod that served is the only one to have gained the prompt since it arrived."""
        if self._result.pod is None and (prompt := self._result.prompt):
            with surviving("finding the pod that served"):
                gained = self._router.pods_confirming(prompt) - self._held_before
                if len(gained) == 1:
                    self._served_on(*gained)
