"""Large batches, and many that came free at once, applied in turns so that no request waits."""

from collections import deque
from collections.abc import Callable

from picker.core import Observation
from picker.engines.events.sequence import MAX_HELD_BATCHES, MAX_HELD_BYTES
from picker.engines.events.slices import in_slices
from picker.engines.events.sockets import Sockets


class Backlog:
    """A batch is its payload, or None for a place where some were lost."""

    def __init__(
        self,
        sockets: Sockets,
        read: Callable[[bytes | None], list[Observation]],
        observe: Callable[[Observation], None],
    ) -> None:
        self._sockets = sockets
        self._read = read
        self._observe = observe
        self._slices: deque[list[Observation]] = deque()  # The rest of the batch in hand.
        self._batches: deque[bytes | None] = deque()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._slices or self._batches)

    def add(self, batch: bytes | None, *, more_follow: bool) -> None:
        is_next = not (more_follow or self)
        self._batches.append(batch)
        self._bytes += len(batch or b"")
        if is_next and not self._step():
            return
        # Applying here holds up the socket, and so a flood waits in the pod.
        while len(self._batches) > 2 * MAX_HELD_BATCHES or self._bytes > 2 * MAX_HELD_BYTES:
            self._step()
        self._sockets.work_in_turns(self._step)

    def flush(self) -> None:
        while self._step():
            pass

    def clear(self) -> None:
        self._slices.clear()
        self._batches.clear()
        self._bytes = 0

    def _step(self) -> bool:
        if self._batches and not self._slices:
            batch = self._batches.popleft()
            self._bytes -= len(batch or b"")
            self._slices += in_slices(self._read(batch))
        for observation in self._slices.popleft() if self._slices else ():
            self._observe(observation)
        return bool(self)
