"""Which pods a request may go to."""

from collections.abc import Callable, Collection

from picker.core._router import Router
from picker.fleet._endpoints import host_of
from picker.prompts._reading import Reading


class Eligibility:
    def __init__(
        self,
        router: Router,
        cordoned: Callable[[], Collection[str]] = frozenset,
        refusing: Callable[[], Collection[str]] = frozenset,
    ) -> None:
        self._router = router
        self._cordoned = cordoned
        self._refusing = refusing

    def pods_for(self, reading: Reading, subset: tuple[str, ...] | None) -> set[str]:
        """The gateway's subset and cordons bind. What we only believe never empties the set."""
        pool = self._router.pods
        pods = set(pool) if subset is None else _within(pool, subset)
        holder = self._router.holder_of(reading.response_id)
        if holder is not None and holder in pods:
            return {holder}  # Cordoned or not, no other pod can answer.
        pods.difference_update(self._cordoned())
        pods = pods.difference(self._refusing()) or pods
        if model := reading.model:
            listing = {
                pod for pod in pods if model in pool[pod].models or model in pool[pod].adapters
            }
            if 0 < len(listing) < len(pods):
                # A pod that has listed nothing yet may serve it too.
                return listing | {pod for pod in pods if not pool[pod].models}
        return pods


def _within(pool: Collection[str], subset: tuple[str, ...]) -> set[str]:
    """A hint with a port names one endpoint, and one without names all on that address."""
    hints = {hint.lower() for hint in subset}
    hosts = {hint.strip("[]") for hint in hints}
    return {pod for pod in pool if pod in hints or host_of(pod) in hosts}
