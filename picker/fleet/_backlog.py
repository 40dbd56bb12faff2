"""Batches that came free all at once, applied in turns so that requests are not kept waiting."""

from collections import deque
from collections.abc import Callable

from picker.fleet._sequence import MAX_HELD_BATCHES, MAX_HELD_BYTES
from picker.fleet._sockets import Sockets


class Backlog:
    """A batch is its payload, or None for a place where some were lost."""

    def __init__(self, sockets: Sockets, apply: Callable[[bytes | None], None]) -> None:
        self._sockets = sockets
        self._apply = apply
        self._batches: deque[bytes | None] = deque()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._batches)

    def add(self, batch: bytes | None, *, more_follow: bool) -> None:
        if not (more_follow or self._batches):
            self._apply(batch)
            return
        self._batches.append(batch)
        self._bytes += len(batch or b"")
        # Applying here holds up the socket, and so a flood waits in the pod.
        while len(self._batches) > 2 * MAX_HELD_BATCHES or self._bytes > 2 * MAX_HELD_BYTES:
            self._step()
        self._sockets.work_in_turns(self._step)

    def flush(self) -> None:
        while self._step():
            pass

    def clear(self) -> None:
        self._batches.clear()
        self._bytes = 0

    def _step(self) -> bool:
        if self._batches:
            batch = self._batches.popleft()
            self._bytes -= len(batch or b"")
            self._apply(batch)
        return bool(self._batches)
