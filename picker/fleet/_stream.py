"""The events of one data-parallel rank: live batches, with replay to fill what they miss."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from picker.core._observations import EventsLost, Observation
from picker.fleet._replay import Ending, replay
from picker.fleet._sequence import Sequencer
from picker.fleet._sockets import Sockets
from picker.fleet._status import Tally
from picker.fleet._wire import EventReader, read_batch

# Nothing follows a lost final batch to reveal it, so a stream that falls quiet is asked.
QUIET_S = 1.0
IDLE_POLL_S = 15.0
_FRUITLESS_REPLAYS = 2


class EventStream:
    def __init__(
        self,
        pod: str,
        sockets: Sockets,
        tally: Tally,
        observe: Callable[[Observation], None],
        on_restart: Callable[[], None],
    ) -> None:
        """`on_restart` must rewind this stream."""
        self.first_batch_time: float | None = None  # On the pod's clock, since the last rewind.
        self._pod = pod
        self._sockets = sockets
        self._tally = tally
        self._observe = observe
        self._on_restart = on_restart
        self._reader = EventReader(pod)
        self._order = Sequencer(self._apply, self._lose)
        self._rewinds = 0
        self._replay_endpoint: str | None = None
        self._gaps_can_wait = True  # Until replay proves absent or dead.
        self._wanted = asyncio.Event()
        self._catching_up = False

    @property
    def can_replay(self) -> bool:
        return self._replay_endpoint is not None and self._gaps_can_wait

    @property
    def caught_up(self) -> bool:
        return not (self._wanted.is_set() or self._catching_up)

    def use_replay(self, endpoint: str | None) -> None:
        if endpoint is None:
            self._stop_waiting()
        elif endpoint != self._replay_endpoint:
            self._gaps_can_wait = True
        self._replay_endpoint = endpoint

    def catch_up(self) -> None:
        if self._replay_endpoint is not None:
            self._wanted.set()

    def rewind(self) -> None:
        self._order.rewind()
        self._reader = EventReader(self._pod)
        self._rewinds += 1
        self.first_batch_time = None
        self.catch_up()

    def receive(self, number: int, payload: bytes) -> None:
        order = self._order
        if order.is_from_new_process(number, payload):
            self._on_restart()
        had_gap = order.has_gap
        order.add_live(number, payload)
        if order.has_gap and not had_gap:
            if order.next:
                self._tally["gaps"] += 1
            if self._gaps_can_wait:
                self.catch_up()
            else:
                order.skip_gaps()

    async def run(self) -> None:
        seen = checked = self._order.next
        checked_at = time.monotonic()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(QUIET_S):
                    await self._wanted.wait()
            is_quiet, seen = seen == self._order.next, self._order.next
            is_due = seen != checked or time.monotonic() - checked_at > IDLE_POLL_S
            if self._wanted.is_set() or (is_quiet and is_due):
                self._wanted.clear()
                self._catching_up = True
                await self._recover()
                self._catching_up = False
                seen = checked = self._order.next
                checked_at = time.monotonic()

    async def _recover(self) -> None:
        fruitless = 0
        while self._replay_endpoint is not None:
            ending, gained = await self._replay_once(self._replay_endpoint)
            if ending is Ending.COMPLETE and not self._order.has_gap:
                self._gaps_can_wait = True
                return
            fruitless = 0 if gained else fruitless + 1
            if fruitless >= _FRUITLESS_REPLAYS:
                if ending is Ending.UNANSWERED:
                    self._stop_waiting()
                else:
                    self._order.skip_gaps()
                return

    async def _replay_once(self, endpoint: str) -> tuple[Ending, bool]:
        """Asks from the last batch applied: a pod that cannot repeat it has restarted."""
        order, rewinds = self._order, self._rewinds
        known = order.next
        previous: int | None = None
        gained = False

        def on_batch(number: int, payload: bytes) -> bool:
            nonlocal previous, gained
            if rewinds != self._rewinds or (previous is not None and number != previous + 1):
                return False  # A slow reader gets holes. The next request starts at this one.
            if number == known - 1 and order.contradicts(number, payload):
                self._on_restart()
                return False
            if number >= order.next and not gained:
                gained = True
                self._tally["replays"] += 1
            order.add(number, payload)
            if previous is None:
                order.skip_gaps(up_to=number)  # Anything earlier has left the pod's buffer.
            previous = number
            return True

        ending = await replay(self._sockets, endpoint, max(0, known - 1), on_batch)
        if ending is Ending.COMPLETE and known and previous is None and rewinds == self._rewinds:
            self._on_restart()
        return ending, gained

    def _stop_waiting(self) -> None:
        self._gaps_can_wait = False
        self._order.skip_gaps()

    def _apply(self, payload: bytes) -> None:
        batch = read_batch(payload)
        if self.first_batch_time is None and batch is not None:
            self.first_batch_time = batch.time
        self._tally["event_batches"] += 1
        for observation in self._reader.read(batch):
            if isinstance(observation, EventsLost):
                self._tally["bad_frames"] += 1
            self._observe(observation)

    def _lose(self, batches: int) -> None:
        self._tally["lost_batches"] += batches
        self._observe(EventsLost(self._pod))
