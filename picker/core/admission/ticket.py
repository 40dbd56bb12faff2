"""One request's way through the admission queue."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from picker.core.router import Reservation
from picker.core.scoring import Request

Refused: TypeAlias = Literal["queue_full", "queue_timeout", "no_endpoints"]


@dataclass(slots=True, eq=False)
class Ticket:
    """What the queue knows of a request. It comes back with a reservation, a refusal, or neither.

    With neither, the queue had no pod for it. A reservation that is still `held` is on a pod that
    left meanwhile: the caller ends it and picks again.
    """

    # These two are asked each time, as the pods that may serve it can change while it waits.
    request: Callable[[], Request]
    allowed: Callable[[], Collection[str] | None]
    arrival_s: float
    tokens: int
    priority: int = 0
    tenant: str | None = None
    destination: Hashable = None  # Stands for the pods that it may go to.
    body_bytes: int = 0

    reservation: Reservation | None = field(default=None, init=False)
    refusal: Refused | None = field(default=None, init=False)
    cache_wait_s: float = field(default=0.0, init=False)  # Held for room in the caches.
    paced_s: float = field(default=0.0, init=False)  # Held for the streams on its pod.
