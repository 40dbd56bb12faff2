"""A queue that serves by priority, then fairly among tenants, and sheds the lowest first."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeAlias, TypeVar

_MAX_TENANTS = 10_000
# Output is unknown in advance, so a short prompt still has to weigh something.
_REQUEST_TOKENS = 256

_Item = TypeVar("_Item")
_Share: TypeAlias = tuple[int, str | None]  # A priority and a tenant.


@dataclass(slots=True, eq=False)
class Waiter(Generic[_Item]):
    item: _Item
    priority: int
    tenant: str | None
    lane: Hashable  # Requests of one lane can go to the same pods.
    tokens: int
    number: int = 0

    @property
    def share(self) -> _Share:
        return self.priority, self.tenant


class FairQueue(Generic[_Item]):
    """Start-time fair queueing, in prompt tokens, within each priority."""

    def __init__(self) -> None:
        self._flows: dict[tuple[_Share, Hashable], dict[Waiter[_Item], None]] = {}
        self._held: Counter[_Share] = Counter()
        self._numbers = count()
        # Virtual time: where each priority has got to, and how far each tenant has been served.
        self._clock: dict[int, int] = {}
        self._served: OrderedDict[_Share, int] = OrderedDict()

    def __len__(self) -> int:
        return self._held.total()

    def __bool__(self) -> bool:
        return bool(self._flows)

    def __iter__(self) -> Iterator[Waiter[_Item]]:
        return (waiter for flow in self._flows.values() for waiter in flow)

    def add(self, waiter: Waiter[_Item]) -> None:
        waiter.number = next(self._numbers)
        self._flows.setdefault((waiter.share, waiter.lane), {})[waiter] = None
        self._held[waiter.share] += 1

    def remove(self, waiter: Waiter[_Item]) -> None:
        """Does nothing if it has left."""
        key = waiter.share, waiter.lane
        if waiter not in self._flows.get(key, ()):
            return
        del self._flows[key][waiter]
        if not self._flows[key]:
            del self._flows[key]
        self._held[waiter.share] -= 1
        if not self._held[waiter.share]:
            del self._held[waiter.share]

    def oldest(self) -> list[Waiter[_Item]]:
        """The first of each flow."""
        return [next(iter(flow)) for flow in self._flows.values()]

    def pop(self, can_go: Callable[[_Item], bool]) -> Waiter[_Item] | None:
        """The next to serve. A lane that is blocked holds up no other."""
        blocked = set()
        for waiter in sorted(self.oldest(), key=self._place):
            if waiter.lane not in blocked and can_go(waiter.item):
                self._charge(waiter)
                self.remove(waiter)
                return waiter
            blocked.add(waiter.lane)
        return None

    def shed(self) -> Waiter[_Item]:
        """The newest request of the tenant with the most queued, at the lowest priority."""
        newest = (next(reversed(flow)) for flow in self._flows.values())
        waiter = max(newest, key=lambda each: (-each.priority, self._held[each.share], each.number))
        self.remove(waiter)
        return waiter

    def _start(self, waiter: Waiter[_Item]) -> int:
        return max(self._clock.get(waiter.priority, 0), self._served.get(waiter.share, 0))

    def _place(self, waiter: Waiter[_Item]) -> tuple[int, int, int]:
        return -waiter.priority, self._start(waiter), waiter.number

    def _charge(self, waiter: Waiter[_Item]) -> None:
        start = self._clock[waiter.priority] = self._start(waiter)
        self._served[waiter.share] = start + waiter.tokens + _REQUEST_TOKENS
        self._served.move_to_end(waiter.share)
        if len(self._served) > _MAX_TENANTS:
            self._served.popitem(last=False)
