"""A queue that serves by priority, then fairly among tenants, and sheds the lowest first."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import merge
from itertools import count
from typing import Generic, TypeAlias, TypeVar

# Output is unknown in advance, so a short prompt still has to weigh something.
REQUEST_TOKENS = 256

_Item = TypeVar("_Item")
_Owner: TypeAlias = tuple[int, str | None]  # A priority and a tenant.
_Place: TypeAlias = tuple[int, int, int]  # Sorts by priority, fair share and arrival.


@dataclass(slots=True, eq=False)
class Waiter(Generic[_Item]):
    """A request in the queue."""

    item: _Item
    priority: int
    tenant: str | None
    destination: Hashable  # Stands for the pods that it may go to.
    tokens: int
    number: int = field(default=0, init=False)

    @property
    def owner(self) -> _Owner:
        return self.priority, self.tenant


@dataclass(slots=True)
class _Account:
    served_tokens: int  # On its priority's clock.
    held: int = 0


class FairQueue(Generic[_Item]):
    """Self-clocked fair queueing, in prompt tokens, within each priority.

    A tenant is remembered only while it has a request here, so idleness earns no credit.
    """

    def __init__(self) -> None:
        self._arrivals: OrderedDict[Waiter[_Item], None] = OrderedDict()
        self._lines: dict[Hashable, dict[_Owner, OrderedDict[Waiter[_Item], None]]] = {}
        self._accounts: dict[_Owner, _Account] = {}
        self._clocks: dict[int, int] = {}
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._arrivals)

    def __iter__(self) -> Iterator[Waiter[_Item]]:
        """The requests as they arrived."""
        return iter(self._arrivals)

    @property
    def oldest(self) -> Waiter[_Item] | None:
        return next(iter(self._arrivals), None)

    def add(self, waiter: Waiter[_Item]) -> None:
        waiter.number = next(self._numbers)
        self._arrivals[waiter] = None
        lines = self._lines.setdefault(waiter.destination, {})
        lines.setdefault(waiter.owner, OrderedDict())[waiter] = None
        clock = self._clocks.setdefault(waiter.priority, 0)
        self._accounts.setdefault(waiter.owner, _Account(clock)).held += 1

    def remove(self, waiter: Waiter[_Item]) -> None:
        """Takes a request out of the queue, if it is still there."""
        if waiter not in self._arrivals:
            return
        owner, lines = waiter.owner, self._lines[waiter.destination]
        del self._arrivals[waiter], lines[owner][waiter]
        if not lines[owner]:
            del lines[owner]
        if not lines:
            del self._lines[waiter.destination]
        self._accounts[owner].held -= 1
        if not self._accounts[owner].held:
            del self._accounts[owner]
        if not self._arrivals:
            self._clocks.clear()

    def in_order(self, can_go: Callable[[_Item], bool] = lambda _: True) -> Iterator[Waiter[_Item]]:
        """The requests in the order to serve them. `can_go` is asked once for each destination.

        Any change to the queue ends the order's use.
        """
        ready = [
            line
            for lines in self._lines.values()
            if can_go(next(iter(next(iter(lines.values())))).item)
            for line in lines.values()
        ]
        if len(ready) == 1:
            return iter(ready[0])
        return (waiter for _, waiter in merge(*map(self._placed, ready)))

    def take(self, waiter: Waiter[_Item]) -> None:
        """Takes a request out to serve it, and charges its tenant."""
        account = self._accounts[waiter.owner]
        # A tenant whose pods were full has fallen behind the clock, and must not bank that.
        end = account.served_tokens + waiter.tokens + REQUEST_TOKENS
        account.served_tokens = self._clocks[waiter.priority] = max(
            self._clocks[waiter.priority], end
        )
        self.remove(waiter)

    def least_entitled(self) -> Waiter[_Item]:
        """The newest request of the tenant with the most queued, at the lowest priority."""
        newest = (next(reversed(line)) for lines in self._lines.values() for line in lines.values())
        accounts = self._accounts
        return max(newest, key=lambda w: (-w.priority, accounts[w.owner].held, w.number))

    def _placed(self, line: Iterable[Waiter[_Item]]) -> Iterator[tuple[_Place, Waiter[_Item]]]:
        """One tenant's requests, each with where it would end on its priority's clock."""
        tokens = 0
        for waiter in line:
            tokens += waiter.tokens + REQUEST_TOKENS
            end = self._accounts[waiter.owner].served_tokens + tokens
            yield (-waiter.priority, end, waiter.number), waiter
