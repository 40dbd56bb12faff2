"""Keeps a conversation on its pod when its prompt cannot be read, by the name that it gives."""

from collections.abc import Collection

from xxhash import xxh3_64_intdigest

from picker.core import Router
from picker.extproc import first_of
from picker.server.requests.result import RequestResult

SESSION_HEADERS = ("x-session-id", "x-session-affinity", "session-id", "session_id")
# One name can stand for many users. Its pod is left past twice the idlest's requests, plus these.
_SPARE_REQUESTS = 8


class Sessions:
    """The pod that each session used last. A new one's is a hash, so that replicas agree on it.

    They are kept in the router's table of stored responses, which replicas and workers share.
    """

    def __init__(self, router: Router, seed: int) -> None:
        self._router = router
        self._seed = seed  # Secret, so that no client can choose its pod.

    def key_of(self, result: RequestResult) -> int | None:
        parsed = result.parsed
        if not (name := parsed.session or first_of(result.headers, SESSION_HEADERS)):
            return None
        return xxh3_64_intdigest(ascii((result.tenant, parsed.model, name)).encode(), self._seed)

    def pod_for(self, key: int, eligible: Collection[str]) -> str | None:
        """None if the request had better go by load."""
        pods = self._router.pods
        load = {name: pods[name].in_flight for name in eligible if pods[name].role != "prefill"}
        if not load:
            return None
        pod = self._router.pod_with_response(_name(key))
        if pod is None or pod not in load:
            pod = max(load, key=lambda name: xxh3_64_intdigest(name.encode(), key))
        limit = min(2 * min(load.values()) + _SPARE_REQUESTS, self._router.selector.max_requests)
        return pod if load[pod] < limit else None

    def remember(self, key: int, pod: str) -> None:
        if self._router.pod_with_response(_name(key)) != pod:
            self._router.response_stored(_name(key), pod)


def _name(key: int) -> str:
    return f"session {key:x}"
