"""A queue that serves by priority, then fairly among tenants, and sheds the lowest first."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeAlias, TypeVar

# Output is unknown in advance, so a short prompt still has to weigh something.
REQUEST_TOKENS = 256

_Item = TypeVar("_Item")
_Owner: TypeAlias = tuple[int, str | None]  # A priority and a tenant.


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

    def pop(self, can_go: Callable[[_Item], bool]) -> Waiter[_Item] | None:
        """Takes the next to serve. `can_go` is asked once for each destination."""
        waiter = min(self._ready_heads(can_go), key=self._place, default=None)
        if waiter:
            # A tenant whose pods were full has fallen behind the clock, and must not bank that.
            clock = max(self._clocks[waiter.priority], self._end(waiter))
            self._clocks[waiter.priority] = self._accounts[waiter.owner].served_tokens = clock
            self.remove(waiter)
        return waiter

    def shed(self) -> Waiter[_Item]:
        """Takes the newest request of the tenant with the most queued, at the lowest priority."""
        newest = (next(reversed(line)) for lines in self._lines.values() for line in lines.values())
        accounts = self._accounts
        waiter = max(newest, key=lambda w: (-w.priority, accounts[w.owner].held, w.number))
        self.remove(waiter)
        return waiter

    def _ready_heads(self, can_go: Callable[[_Item], bool]) -> Iterator[Waiter[_Item]]:
        for lines in self._lines.values():
            heads = (next(iter(line)) for line in lines.values())
            if can_go((first := next(heads)).item):
                yield first
                yield from heads

    def _end(self, waiter: Waiter[_Item]) -> int:
        return self._accounts[waiter.owner].served_tokens + waiter.tokens + REQUEST_TOKENS

    def _place(self, waiter: Waiter[_Item]) -> tuple[int, int, int]:
        return -waiter.priority, self._end(waiter), waiter.number
