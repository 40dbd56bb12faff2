"""Which pods a request may go to."""

from collections.abc import Callable, Collection
from typing import TypeAlias

from picker.core import Router, address_of
from picker.discovery import host_of
from picker.prompts import ParsedRequest

Subset: TypeAlias = tuple[str, ...] | None

_MAX_REMEMBERED = 256


class Eligibility:
    def __init__(
        self,
        router: Router,
        cordoned: Callable[[], Collection[str]] = frozenset,
        unfit: Callable[[], Collection[str]] = frozenset,
        full: Callable[[], frozenset[str]] = frozenset,
    ) -> None:
        self._router = router
        self._cordoned = cordoned
        self._unfit = unfit
        self._full = full
        # Worked out once for each state of the pool, so that a pick has no loop over it.
        self._state: object = None
        self._listed: set[str] = set()
        self._answers: dict[tuple[str | None, Subset], frozenset[str]] = {}

    def pods_for(self, reading: ParsedRequest, subset: Subset) -> frozenset[str]:
        """The fit pods, less those that are full unless all are."""
        pods, full = self.fit_pods(reading, subset), self._full()
        return (pods - full or pods) if full else pods

    def fit_pods(self, reading: ParsedRequest, subset: Subset) -> frozenset[str]:
        """The subset, the model and cordons bind. A pod's health never empties the set."""
        pool = self._router.pods
        holder = self._router.holder_of(reading.response_id)
        if holder is not None and holder in pool and within([holder], subset):
            return frozenset([holder])  # Cordoned or not, no other pod can answer.
        state = self._router.pool_version, frozenset(self._cordoned()), frozenset(self._unfit())
        if state != self._state or len(self._answers) >= _MAX_REMEMBERED:
            self._state, self._answers = state, {}
            self._listed = {name for pod in pool.values() for name in (*pod.models, *pod.adapters)}
        # A model that no pod lists goes to any: the engine judges it, and may load it.
        key = reading.model if reading.model in self._listed else None, subset
        if key not in self._answers:
            _, cordoned, unfit = state
            pods = within(pool, subset)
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


def within(pool: Collection[str], subset: Subset) -> set[str]:
    """A hint with a port names one endpoint, and one without names all on that address."""
    if subset is None:
        return set(pool)
    hints = {hint.lower() for hint in subset}
    hosts = {hint.strip("[]") for hint in hints}
    return {pod for pod in pool if address_of(pod) in hints or host_of(address_of(pod)) in hosts}
