"""The three kinds of entry that a pod has in the index. Each keeps one of the pod's bits true."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice

from picker.core._index import BlockIndex
from picker.core._observations import Handle


class CountedBlocks:
    """Blocks that stay until each copy is taken away."""

    def __init__(self, index: BlockIndex, bit: int) -> None:
        self._index = index
        self._bit = bit
        # Nearly every block has one copy, which its bit alone records.
        self._spares: dict[int, int] = {}
        self.copies = 0

    def add(self, keys: Sequence[int]) -> None:
        for key in self._index.mark(keys, self._bit):
            self._spares[key] = self._spares.get(key, 0) + 1
        self.copies += len(keys)

    def remove(self, keys: Iterable[int]) -> None:
        if self._spares:
            keys = [key for key in keys if not self._take_spare(key)]
        self.copies -= self._index.unmark(keys, self._bit)

    def forget_spares(self, keys: Iterable[int]) -> None:
        if self._spares:
            self.copies -= sum(self._spares.pop(key, 0) for key in keys)

    def _take_spare(self, key: int) -> bool:
        spares = self._spares.pop(key, 0)
        if spares > 1:
            self._spares[key] = spares - 1
        self.copies -= spares > 0
        return spares > 0


class ClaimedBlocks(CountedBlocks):
    """Prompts that await prefill. Most meet no other like them, and are never written in."""

    def claim(self, keys: Sequence[int]) -> Callable[[], None]:
        """Returns what releases them."""
        if not keys:
            return lambda: None
        # Keys are chained, so a prompt that shares any of these shares the first.
        marking = partial(self.add, keys)
        self._index.defer(keys[0], marking)

        def release() -> None:
            if not self._index.cancel(keys[0], marking):
                self.remove(keys)

        return release


class AnnouncedBlocks(CountedBlocks):
    """What the pod's events say, with the engine's handles that later events refer to."""

    def __init__(self, index: BlockIndex, bit: int) -> None:
        super().__init__(index, bit)
        self.key_of: dict[Handle, int] = {}

    def store(self, handles: Sequence[Handle], keys: Sequence[int]) -> None:
        key_of = self.key_of
        # A handle that comes back for other content would strand its old key in the index.
        if not key_of.keys().isdisjoint(handles):
            pairs = zip(handles, keys, strict=True)
            self._drop([key_of[handle] for handle, key in pairs if key_of.get(handle, key) != key])
        key_of.update(zip(handles, keys, strict=True))
        self.add(keys)

    def evict(self, handles: Iterable[Handle]) -> list[int]:
        """Returns the keys whose last copy went."""
        gone = []
        key_of, spares = self.key_of, self._spares
        for handle in handles:
            key = key_of.pop(handle, None)
            if key in spares:
                self._take_spare(key)
                key_of[handle] = key
            elif key is not None:
                gone.append(key)
        self._drop(gone)
        return gone

    def disown(self) -> list[int]:
        """Withdraws every block, oldest first, but keeps the handles."""
        keys = list(self.key_of.values())
        doubted = set(self._index.lacking(keys, self._bit))
        self._drop(keys)
        return [key for key in keys if key not in doubted]

    def trim(self, limit: int) -> int:
        """Drops the oldest handles once there are too many, and returns how many."""
        if len(self.key_of) <= limit:
            return 0
        # A dict finds its oldest entry slowly after many deletions, so make room in batches.
        oldest = list(islice(self.key_of, len(self.key_of) - limit + min(limit // 16, 4096)))
        self._drop([self.key_of.pop(handle) for handle in oldest])
        return len(oldest)

    def _drop(self, keys: Sequence[int]) -> None:
        self.forget_spares(keys)
        self.copies -= self._index.unmark(keys, self._bit)


class RememberedBlocks:
    """Routing history, least recently used out first, like the cache that it stands for."""

    def __init__(self, index: BlockIndex, bit: int) -> None:
        self._index = index
        self._bit = bit
        self._order: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._order)

    def touch(self, keys: Iterable[int]) -> None:
        """The last key given is the last to go."""
        order = self._order
        added = []
        for key in keys:
            if key in order:
                order.move_to_end(key)
            else:
                order[key] = None
                added.append(key)
        self._index.mark(added, self._bit)

    def forget(self, keys: Iterable[int]) -> None:
        if self._order:
            known = [key for key in keys if key in self._order]
            for key in known:
                self._order.pop(key, None)
            self._index.unmark(known, self._bit)

    def trim(self, limit: int) -> None:
        excess = len(self._order) - limit
        if excess > 0:
            oldest = [self._order.popitem(last=False)[0] for _ in range(excess)]
            self._index.unmark(oldest, self._bit)
