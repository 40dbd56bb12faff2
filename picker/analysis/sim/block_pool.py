"""vLLM's prefix cache: reference-counted blocks, found by chained integer keys."""

from collections import OrderedDict
from collections.abc import Iterable


class Block:
    """A full block. One still being filled has no identity and is only counted."""

    __slots__ = ("key", "users")

    def __init__(self, key: int) -> None:
        self.key = key
        self.users = 1


class BlockPool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._blank = capacity  # free and holding nothing, so reused before any cached block
        self._idle: OrderedDict[Block, None] = OrderedDict()  # cached and unused, next victim first
        self._oldest_copy: dict[int, Block] = {}  # the copy that lookups find
        self._later_copies: dict[int, list[Block]] = {}

    @property
    def free(self) -> int:
        return self._blank + len(self._idle)

    def copies(self) -> dict[int, int]:
        return {key: 1 + len(self._later_copies.get(key, ())) for key in self._oldest_copy}

    def match(self, keys: Iterable[int]) -> list[Block]:
        """The blocks of the longest cached prefix. Looking does not refresh them."""
        find = self._oldest_copy.get
        blocks = []
        for key in keys:
            block = find(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def touch(self, blocks: list[Block]) -> None:
        idle = self._idle
        for block in blocks:
            if not block.users:
                del idle[block]
            block.users += 1

    def allocate(self, count: int) -> list[int]:
        """Take `count` free blocks, and return the keys evicted to make room."""
        shortfall = count - self._blank
        if shortfall <= 0:
            self._blank -= count
            return []
        self._blank = 0
        oldest, later, pop = self._oldest_copy, self._later_copies, self._idle.popitem
        evicted = []
        for _ in range(shortfall):
            block = pop(False)[0]
            if block.key in later:
                self._drop_one_copy(block)
            else:
                del oldest[block.key]
            evicted.append(block.key)
        return evicted

    def store(self, keys: Iterable[int]) -> list[Block]:
        """Name allocated blocks that are now full. A key already cached gains a second copy."""
        blocks = [Block(key) for key in keys]
        register = self._oldest_copy.setdefault
        for block in blocks:
            if register(block.key, block) is not block:
                self._later_copies.setdefault(block.key, []).append(block)
        return blocks

    def release(self, blocks: list[Block], unnamed: int) -> None:
        self._blank += unnamed
        idle = self._idle
        # Tails go first: a block is of no use without the ones before it.
        for block in reversed(blocks):
            block.users -= 1
            if not block.users:
                idle[block] = None

    def reset(self) -> bool:
        """Forget everything. Like vLLM, refuse while any block is in use."""
        if self.free < self.capacity:
            return False
        self._blank = self.capacity
        self._idle.clear()
        self._oldest_copy.clear()
        self._later_copies.clear()
        return True

    def _drop_one_copy(self, block: Block) -> None:
        others = self._later_copies[block.key]
        if self._oldest_copy[block.key] is block:
            self._oldest_copy[block.key] = others.pop(0)
        else:
            others.remove(block)
        if not others:
            del self._later_copies[block.key]
