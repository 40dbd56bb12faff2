"""Which pods a request may go to."""

import random
from collections.abc import Callable, Collection
from itertools import chain
from typing import TypeAlias

from picker.core import Decision, Pod, Router, address_of, cost_order
from picker.discovery import host_of
from picker.extproc import ATTEMPTS, Refusal
from picker.faults import surviving
from picker.prompts import ParsedRequest
from picker.server.requests.checks import CHECK_FAILED
from picker.server.requests.pod_search import PodSearch
from picker.server.requests.result import RequestResult

Subset: TypeAlias = tuple[str, ...] | None

_MAX_REMEMBERED = 256
_RUNNERS_UP = len(ATTEMPTS) - 1
_SALT_IGNORED = Refusal(
    503, "cannot_isolate", "Tenants are isolated, and no pod is known to take a salt on this route."
)


class Eligibility:
    """The filters before the cost: subset, model, cordons, ejection and fullness."""

    def __init__(
        self,
        router: Router,
        search: PodSearch,
        cordoned: Callable[[], Collection[str]] = frozenset,
        unfit: Callable[[], Collection[str]] = frozenset,
        full: Callable[[], frozenset[str]] = frozenset,
    ) -> None:
        self._router = router
        self._search = search
        self._cordoned = cordoned
        self._unfit = unfit
        self._full = full
        # Worked out once for each state of the pool, so that a pick has no loop over it.
        self._state: object = None
        self._listed: set[str] = set()
        self._answers: dict[tuple[str | None, Subset], frozenset[str]] = {}

    async def narrow(self, subset: Subset, result: RequestResult) -> Subset | Refusal:
        """Asks the pods what only they know, in the two rare cases that need it."""
        if response_id := result.parsed.response_id:
            with surviving("finding a stored response"):
                await self._search.find_stored_response(response_id, result.origin)
        if not (result.is_salted and self._router.pods):
            return subset
        with surviving("checking a request"):
            takers = await self._search.salt_takers(result.route, result.headers[":path"])
            if takers is None:
                return subset
            return tuple(_within(takers, subset)) if takers else _SALT_IGNORED
        return CHECK_FAILED

    def runners_up(
        self, decision: Decision, parsed: ParsedRequest, subset: Subset
    ) -> tuple[str, ...]:
        """The addresses to retry on: the next cheapest, then any fit pod, even a full one."""
        pods = self._router.pods
        chosen = pods[decision.chosen.pod]
        cheapest = (each.pod for each in sorted(decision.candidates, key=cost_order))
        others: dict[str, None] = {}
        for name in chain(cheapest, self._fit_pods(parsed, subset)):
            pod = pods[name]
            # A retry repeats the headers, so only a pod with the same rank will do.
            if pod is not chosen and pod.rank == chosen.rank and pod.role != "prefill":
                others[address_of(name)] = None
                if len(others) == _RUNNERS_UP:
                    break
        return tuple(others)

    def any_pod(self, eligible: Collection[str] | None, subset: Subset) -> Pod | None:
        """For after a fault. It is drawn at random, as no count shows such earlier requests."""
        names = _within(self._router.pods, subset) if eligible is None else eligible
        pods = [self._router.pods[name] for name in names]
        return (
            random.choice([pod for pod in pods if pod.role != "prefill"] or pods) if pods else None
        )

    def pods_for(self, parsed: ParsedRequest, subset: Subset) -> frozenset[str]:
        """The fit pods, less those that are full unless all are."""
        pods, full = self._fit_pods(parsed, subset), self._full()
        return (pods - full or pods) if full else pods

    def _fit_pods(self, parsed: ParsedRequest, subset: Subset) -> frozenset[str]:
        """The subset, the model and cordons bind. A pod's health never empties the set."""
        pool = self._router.pods
        holder = self._router.holder_of(parsed.response_id)
        if holder is not None and holder in pool and _within([holder], subset):
            return frozenset([holder])  # Cordoned or not, no other pod can answer.
        state = self._router.pool_version, frozenset(self._cordoned()), frozenset(self._unfit())
        if state != self._state or len(self._answers) >= _MAX_REMEMBERED:
            self._state, self._answers = state, {}
            self._listed = {name for pod in pool.values() for name in (*pod.models, *pod.adapters)}
        # A model that no pod lists goes to any: the engine judges it, and may load it.
        key = parsed.model if parsed.model in self._listed else None, subset
        if key not in self._answers:
            _, cordoned, unfit = state
            pods = _within(pool, subset)
            if key[0] is not None:
                pods = self._serving(key[0], pods) or pods
            pods = {pod for pod in pods if address_of(pod) not in cordoned}
            self._answers[key] = frozenset(pods - unfit or pods)
        return self._answers[key]

    def _serving(self, model: str, names: set[str]) -> set[str]:
        pool = self._router.pods
        # Where every pod has the same model, one that has listed nothing yet will have it too.
        is_common = all(model in pod.models for pod in pool.values() if pod.models)
        pods = (pool[name] for name in names)
        return {
            pod.name
            for pod in pods
            if model in pod.models or model in pod.adapters or (is_common and not pod.models)
        }


def _within(pool: Collection[str], subset: Subset) -> set[str]:
    """A hint with a port names one endpoint, and one without names all on that address."""
    if subset is None:
        return set(pool)
    hints = {hint.lower() for hint in subset}
    hosts = {hint.strip("[]") for hint in hints}
    return {pod for pod in pool if address_of(pod) in hints or host_of(address_of(pod)) in hosts}
