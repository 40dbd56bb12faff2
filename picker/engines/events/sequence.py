"""Puts one publisher's numbered batches in order, each once. No I/O."""

from array import array
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

MAX_HELD_BATCHES = 4096
MAX_HELD_BYTES = 32 << 20
_REMEMBERED = 16384  # More than vLLM's replay buffer, which is the most that can overlap.


class Sequencer:
    """Tells an overlap from a restart by content: both repeat a number, but a payload holds its
    time, so only an overlap repeats the bytes.
    """

    def __init__(self, apply: Callable[[bytes], None], lose: Callable[[int], None]) -> None:
        self._apply = apply
        self._lose = lose
        self.rewind()

    def rewind(self) -> None:
        self.next = 0
        self._digests = array("Q")  # A ring, which grows as it first fills.
        self._held: dict[int, bytes] = {}
        self._held_bytes = 0
        self._last_live: int | None = None

    @property
    def has_gap(self) -> bool:
        return bool(self._held)

    def contradicts(self, number: int, payload: bytes) -> bool:
        """Whether we are past this number without having applied this batch."""
        if number >= self.next:
            return False
        return self._digest(number) != xxh3_64_intdigest(payload, number)

    def recent_digests(self, count: int) -> list[int]:
        return [self._digest(number) for number in range(max(0, self.next - count), self.next)]

    def resume(self, next_number: int, recent_digests: list[int]) -> None:
        """Takes up where another reader of the same publisher has got to."""
        self.rewind()
        self.next = next_number
        for number, digest in enumerate(recent_digests, next_number - len(recent_digests)):
            self._remember(number, digest)

    def may_be_overtaken(self, number: int) -> bool:
        """Whether a live batch can just be late, from further back than we have digests for."""
        if number >= self.next or (self._last_live is not None and number <= self._last_live):
            return False
        return number < self.next - _REMEMBERED or not self._digest(number)

    def is_from_new_process(self, number: int, payload: bytes) -> bool:
        """For a live batch, whose number only rises within one process."""
        if self._last_live is not None and self.next <= number <= self._last_live:
            return self._held.get(number) != payload
        return self.contradicts(number, payload)

    def add_live(self, number: int, payload: bytes) -> None:
        self._last_live = number
        self.add(number, payload)

    def add(self, number: int, payload: bytes) -> None:
        if number == self.next and not self._held:
            self._advance(payload)
        elif number >= self.next and number not in self._held:
            self._held[number] = payload
            self._held_bytes += len(payload)
            self._release()
            if len(self._held) > MAX_HELD_BATCHES or self._held_bytes > MAX_HELD_BYTES:
                self.skip_gaps()

    def skip_gaps(self, up_to: int | None = None) -> None:
        """Gives up on missing batches, and applies the ones that waited for them."""
        for number in sorted(self._held):
            if number > self.next and (up_to is None or number <= up_to):
                # Joining late loses nothing that could make an earlier batch untrue.
                if self.next:
                    self._lose(number - self.next)
                self.next = number
                self._release()

    def _release(self) -> None:
        while (payload := self._held.pop(self.next, None)) is not None:
            self._held_bytes -= len(payload)
            self._advance(payload)

    def _advance(self, payload: bytes) -> None:
        self._remember(self.next, xxh3_64_intdigest(payload, self.next))
        self.next += 1
        self._apply(payload)

    def _digest(self, number: int) -> int:
        slot = number % _REMEMBERED
        return self._digests[slot] if slot < len(self._digests) else 0

    def _remember(self, number: int, digest: int) -> None:
        slot = number % _REMEMBERED
        if slot >= len(self._digests):
            self._digests.frombytes(bytes(8 * (slot + 1 - len(self._digests))))
        self._digests[slot] = digest
