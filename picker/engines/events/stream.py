"""The events of one data-parallel rank: live batches, with replay to fill what they miss."""

import time
from collections import Counter, deque
from collections.abc import Callable

from picker.core import EventsLost, Observation
from picker.engines.timer import Alarm
from picker.engines.events.backlog import Backlog
from picker.engines.events.position import RECENT_BATCHES, StreamPosition
from picker.engines.events.replay import Ending, replay
from picker.engines.events.sequence import MAX_HELD_BATCHES, MAX_HELD_BYTES, Sequencer
from picker.engines.events.sockets import Sockets
from picker.engines.status import Tally
from picker.engines.vllm import EventReader, read_batch

# Nothing follows a lost final batch to reveal it, so a stream that falls quiet is asked. Asking
# costs a connection, so the wait doubles for as long as nothing turns out to be missing.
QUIET_S = 1.0
IDLE_POLL_S = 30.0
_FRUITLESS_REPLAYS = 2


class EventStream:
    def __init__(
        self,
        pod: str,
        sockets: Sockets,
        observe: Callable[[Observation], None],
        on_restart: Callable[[], None],
        *,
        held: bool,
    ) -> None:
        """`on_restart` must rewind this stream. A `held` one applies nothing until resumed."""
        self.first_batch_time: float | None = None  # On the pod's clock, since the last rewind.
        self.pod = pod
        self._sockets = sockets
        self.tally: Tally = Counter()
        self._on_restart = on_restart
        self._reader = EventReader(pod)
        self._order = Sequencer(self._take, self._lose)
        self._backlog = Backlog(sockets, self._read, observe)
        self._is_resuming = False
        self._rewinds = 0
        self._replay_endpoint: str | None = None
        self._gaps_can_wait = True  # Until replay proves absent or dead.
        self._wanted = self._catching_up = False
        self._alarm = Alarm()
        self._quiet_s = QUIET_S
        self._heard_at: float | None = None  # Of the last live batch since the last replay.
        self._held: deque[tuple[int, bytes]] | None = deque() if held else None
        self._held_bytes = 0

    @property
    def can_replay(self) -> bool:
        return self._replay_endpoint is not None and self._gaps_can_wait

    @property
    def caught_up(self) -> bool:
        return self._held is not None or not (self._wanted or self._catching_up or self._backlog)

    def use_replay(self, endpoint: str | None) -> None:
        if endpoint is None:
            self._stop_waiting()
        elif endpoint != self._replay_endpoint:
            self._gaps_can_wait = True
        self._replay_endpoint = endpoint
        self._alarm.ring_by(0)

    def catch_up(self) -> None:
        if self._replay_endpoint is not None:
            self._wanted = True
            self._alarm.ring_by(0)

    def position(self) -> StreamPosition:
        self._backlog.flush()
        return StreamPosition(self._order.next, self._order.recent_digests(RECENT_BATCHES))

    def resume(self, position: StreamPosition | None) -> None:
        held, self._held = self._held, None
        if held is None:
            return
        first_known = 0
        if position is not None:
            self._order.resume(position.next, position.digests)
            first_known = position.next - len(position.digests)
        self._is_resuming = True
        for number, payload in held:
            if number >= first_known:
                self.receive(number, payload)
        self._is_resuming = False
        self.catch_up()

    def retire(self) -> None:
        """Its sockets stay open until its tasks have unwound, and may yet deliver."""
        self._held = deque(maxlen=0)
        self._backlog.clear()
        self._rewinds += 1

    def rewind(self) -> None:
        self._order.rewind()
        self._backlog.clear()
        self._reader = EventReader(self.pod)
        self._rewinds += 1
        self.first_batch_time = None
        self.catch_up()

    def receive(self, number: int, payload: bytes) -> None:
        if self._held is not None:
            self._hold(self._held, number, payload)
            return
        was_quiet, self._heard_at = self._heard_at is None, time.monotonic()
        if was_quiet and self._replay_endpoint is not None:
            self._alarm.ring_by(self._heard_at + self._quiet_s)
        order = self._order
        if order.may_be_overtaken(number) and self.can_replay:
            self.catch_up()  # A replay tells a late batch from a new process's.
        elif order.is_from_new_process(number, payload):
            self._on_restart()
        had_gap = order.has_gap
        order.add_live(number, payload)
        if order.has_gap and not had_gap:
            if order.next:
                self.tally["gaps"] += 1
                self._quiet_s = QUIET_S
            if self._gaps_can_wait:
                self.catch_up()
            else:
                order.skip_gaps()

    async def run(self) -> None:
        checked_at = time.monotonic()
        # A replay that a fault cut short is asked for again.
        self._wanted, self._catching_up = self._wanted or self._catching_up, False
        while True:
            if self._replay_endpoint is None or self._held is not None:
                self._wanted = False
                await self._alarm.wait()
                continue
            heard_at = self._heard_at
            due = checked_at + IDLE_POLL_S if heard_at is None else heard_at + self._quiet_s
            if not self._wanted and time.monotonic() < due:
                await self._alarm.wait(due)
                continue
            is_routine, replays = not self._wanted, self.tally["replays"]
            self._wanted, self._catching_up, self._heard_at = False, True, None
            await self._recover()
            self._catching_up, checked_at = False, time.monotonic()
            if is_routine:
                found = self.tally["replays"] > replays
                self._quiet_s = QUIET_S if found else min(2 * self._quiet_s, IDLE_POLL_S)

    def _hold(self, held: deque[tuple[int, bytes]], number: int, payload: bytes) -> None:
        """What is dropped here shows as a gap later."""
        held.append((number, payload))
        self._held_bytes += len(payload)
        while held and (len(held) > MAX_HELD_BATCHES or self._held_bytes > MAX_HELD_BYTES):
            self._held_bytes -= len(held.popleft()[1])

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
                self.tally["replays"] += 1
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

    def _take(self, payload: bytes) -> None:
        self._backlog.add(payload, more_follow=self._order.has_gap or self._is_resuming)

    def _read(self, payload: bytes | None) -> list[Observation]:
        if payload is None:
            return [EventsLost(self.pod)]
        batch = read_batch(payload)
        if self.first_batch_time is None and batch is not None:
            self.first_batch_time = batch.time
        self.tally["event_batches"] += 1
        observations = self._reader.read(batch)
        if observations and isinstance(observations[-1], EventsLost):
            self.tally["bad_frames"] += 1
        return observations

    def _lose(self, batches: int) -> None:
        self.tally["lost_batches"] += batches
        self._backlog.add(None, more_follow=False)
