"""The ways in which other routers keep track of one pod's blocks."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Container


def _leading_blocks(held: Container[int], keys: list[int]) -> int:
    """Tails leave before heads, so what is held of a prompt is a prefix of it."""
    if not keys or keys[0] not in held:
        return 0
    return bisect_left(keys, True, 1, key=lambda key: key not in held)


class History:
    """What was routed to the pod, least recently used out first."""

    def __init__(self, capacity_blocks: int) -> None:
        self._capacity_blocks = capacity_blocks
        self._order: OrderedDict[int, None] = OrderedDict()

    def depth(self, keys: list[int]) -> int:
        return _leading_blocks(self._order, keys)

    def add(self, keys: list[int]) -> None:
        order = self._order
        for key in reversed(keys):
            if key in order:
                order.move_to_end(key)
            else:
                order[key] = None
        for _ in range(len(order) - self._capacity_blocks):
            order.popitem(last=False)


class Counted:
    """Blocks that stay until each copy is removed."""

    def __init__(self) -> None:
        self._copies: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._copies)

    def depth(self, keys: list[int]) -> int:
        return _leading_blocks(self._copies, keys)

    def add(self, keys: list[int]) -> None:
        self._copies.update(keys)

    def remove(self, keys: list[int]) -> None:
        copies = self._copies
        for key in keys:
            if (left := copies.pop(key) - 1) > 0:
                copies[key] = left
