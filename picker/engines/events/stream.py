"""The path of a KV event, from a socket's message to the router, for one data-parallel rank.

    receive -> Sequencer -> _enqueue -> _apply_slice -> deliver -> Router.observe
                  ^                         |
               replay             EventReader.read decodes

Batches are numbered. One that comes early waits in the `Sequencer`, while `run` asks the pod's
replay socket for those that were missed. Batches that are in order are applied in slices, between
which requests are served. A slice is several small batches, or a part of a large one.
"""

import time
from array import array
from collections import Counter, deque
from collections.abc import Callable
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from picker.core import EventsLost, Fact
from picker.engines.engine import Engine, Frames
from picker.engines.events.replay import Address, Ending, replay
from picker.engines.events.slices import SLICE_EVENTS, in_slices, merge_removals
from picker.engines.events.sockets import Sockets
from picker.engines.status import Counts
from picker.engines.timer import Timer
from picker.faults import note_fault

# Of batches that wait on a gap. Past either, the gap is given up and its batches count as lost.
MAX_HELD_BATCHES = 4096
MAX_HELD_BYTES = 32 << 20
RECENT_BATCHES = 256  # Whose digests another replica is given.
_REMEMBERED = 16384  # More than a pod's replay buffer, which is the most that can overlap.
_SLICE_BYTES = 32 << 10  # Batches are decoded together up to about this size.
# Nothing follows a lost final batch to reveal it, so a stream that falls quiet is asked. Asking
# costs a connection, so the wait doubles for as long as nothing turns out to be missing.
QUIET_S = 1.0
IDLE_POLL_S = 30.0
_FRUITLESS_REPLAYS = 2

Observe: TypeAlias = Callable[[Fact], None]


class StreamPosition(Struct, frozen=True):
    """How far a stream has been applied: the next batch's number, and digests of those before."""

    next: Annotated[int, Meta(ge=0, lt=1 << 62)]
    digests: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=RECENT_BATCHES)]


class EventStream:
    """One rank's KV events: live batches, with replay to fill in what they miss."""

    def __init__(
        self,
        pod: str,
        engine: Engine,
        base_model: Callable[[], str],
        sockets: Sockets,
        observe: Observe,
        *,
        on_batch: Callable[[], None],
        on_bad_frame: Callable[[], None],
        on_restart: Callable[[], None],
        held: bool,
    ) -> None:
        """`on_restart` must rewind this stream. A `held` one applies nothing until resumed."""
        self.pod = pod
        self.engine = engine
        self.counts: Counts = Counter()
        self.messages = 0  # Live ones, readable or not.
        self._sockets = sockets
        self._observe = observe
        self._on_batch = on_batch
        self._on_bad_frame = on_bad_frame
        self._on_restart = on_restart
        self._base_model = base_model
        self._reader = engine.event_reader(pod, base_model)
        self._order = Sequencer(self._enqueue, self._lose)
        self._queue: deque[bytes | None] = deque()  # In order. None stands for lost batches.
        self._queued_bytes = 0
        self._slices: deque[list[Fact]] = deque()  # The rest of the batches in hand.
        self._is_closed = False
        self._rewinds = 0
        self._replay_endpoint: Address | None = None
        self._gaps_can_wait = True  # Until replay proves absent or dead.
        self._replay_due = self._replaying = False
        self._timer = Timer()
        self._quiet_s = QUIET_S
        self._heard_at: float | None = None  # Of the last live batch since the last replay.
        self._held: deque[tuple[int, bytes]] | None = deque() if held else None
        self._held_bytes = 0

    def receive(self, frames: Frames) -> None:
        """Takes one live message from a socket."""
        if self._is_closed:
            return
        self.messages += 1
        if (batch := self._reader.unframe(frames)) is None:
            self._on_bad_frame()
        else:
            self._add_live(*batch)
            self._on_batch()

    def _add_live(self, number: int, payload: bytes) -> None:
        """Puts a batch in order, and notices a restart or a gap."""
        if self._held is not None:
            self._hold(self._held, number, payload)
            return
        was_quiet, self._heard_at = self._heard_at is None, time.monotonic()
        if was_quiet and self._replay_endpoint is not None:
            self._timer.fire_by(self._heard_at + self._quiet_s)
        order = self._order
        if number == order.next and not order.has_gap:
            order.add_live(number, payload)
            return
        if order.may_be_overtaken(number) and self.can_replay:
            self.catch_up()  # A replay tells a late batch from a new process's.
        elif order.is_from_new_process(number, payload):
            self._on_restart()
        had_gap = order.has_gap
        order.add_live(number, payload)
        if order.has_gap and not had_gap:
            if order.next:
                self.counts["gaps"] += 1
                self._quiet_s = QUIET_S
            if self._gaps_can_wait:
                self.catch_up()
            else:
                order.skip_gaps()

    def _enqueue(self, payload: bytes | None) -> None:
        """Takes the next batch in order."""
        if not self._queue:
            self._sockets.work_in_turns(self._apply_slice)
        self._queue.append(payload)
        self._queued_bytes += len(payload or b"")
        # Applying here holds up the socket, and so a flood waits in the pod.
        while len(self._queue) > 2 * MAX_HELD_BATCHES or self._queued_bytes > 2 * MAX_HELD_BYTES:
            self._apply_slice()

    def _apply_slice(self) -> bool:
        """Hands the next few events to the router. True if more are queued."""
        if not self._slices:
            facts: list[Fact] = []
            left_bytes = self._queued_bytes - _SLICE_BYTES
            while self._queue and len(facts) < SLICE_EVENTS and self._queued_bytes > left_bytes:
                payload = self._queue.popleft()
                self._queued_bytes -= len(payload or b"")
                facts += self._decode(payload)
            self._slices += in_slices(merge_removals(facts))
        deliver(self._observe, *self._slices.popleft())
        return bool(self._queue or self._slices)

    def _decode(self, payload: bytes | None) -> list[Fact]:
        if payload is None:
            return [EventsLost(self.pod)]
        self.counts["event_batches"] += 1
        observations = self._reader.read(payload)
        if observations and isinstance(observations[-1], EventsLost):
            self.counts["bad_frames"] += 1
        return observations

    def _lose(self, batches: int) -> None:
        self.counts["lost_batches"] += batches
        self._enqueue(None)

    @property
    def first_batch_time(self) -> float | None:
        """The time of the first batch since the last rewind, on the pod's clock."""
        return self._reader.first_batch_time

    @property
    def can_replay(self) -> bool:
        return self._replay_endpoint is not None and self._gaps_can_wait

    @property
    def caught_up(self) -> bool:
        is_behind = self._replay_due or self._replaying or self._queue or self._slices
        return self._held is not None or not is_behind

    def use_replay(self, endpoint: Address | None) -> None:
        if endpoint is None:
            self._stop_waiting()
        elif endpoint != self._replay_endpoint:
            self._gaps_can_wait = True
        self._replay_endpoint = endpoint
        self._timer.fire_by(0)

    def catch_up(self) -> None:
        """Has `run` ask for a replay now."""
        if self._replay_endpoint is not None:
            self._replay_due = True
            self._timer.fire_by(0)

    def position(self) -> StreamPosition:
        while self._apply_slice():
            pass
        return StreamPosition(self._order.next, self._order.recent_digests(RECENT_BATCHES))

    def resume(self, position: StreamPosition | None) -> None:
        """Ends the hold, going on from another replica's position or else from the start."""
        held, self._held = self._held, None
        if held is None:
            return
        first_known = 0
        if position is not None:
            self._order.resume(position.next, position.digests)
            first_known = position.next - len(position.digests)
        for number, payload in held:
            if number >= first_known:
                self._add_live(number, payload)
        self.catch_up()

    def close(self) -> None:
        """Applies nothing more, though its sockets stay open until its tasks have unwound."""
        self._is_closed = True
        self.rewind()

    def rewind(self) -> None:
        """Forgets every batch, and starts again from number 0."""
        self._order.rewind()
        self._queue.clear()
        self._slices.clear()
        self._queued_bytes = 0
        self._reader = self.engine.event_reader(self.pod, self._base_model)
        self._rewinds += 1
        self.catch_up()

    async def run(self) -> None:
        """Asks for a replay whenever one is wanted, or the stream has been quiet for a while."""
        checked_at = time.monotonic()
        # A replay that a fault cut short is asked for again.
        self._replay_due, self._replaying = self._replay_due or self._replaying, False
        while True:
            if self._replay_endpoint is None or self._held is not None:
                self._replay_due = False
                await self._timer.wait()
                continue
            heard_at = self._heard_at
            due = checked_at + IDLE_POLL_S if heard_at is None else heard_at + self._quiet_s
            if not self._replay_due and time.monotonic() < due:
                await self._timer.wait(due)
                continue
            is_routine, replays = not self._replay_due, self.counts["replays"]
            self._replay_due, self._replaying, self._heard_at = False, True, None
            await self._recover()
            self._replaying, checked_at = False, time.monotonic()
            if is_routine:
                found = self.counts["replays"] > replays
                self._quiet_s = QUIET_S if found else min(2 * self._quiet_s, IDLE_POLL_S)

    def _hold(self, held: deque[tuple[int, bytes]], number: int, payload: bytes) -> None:
        """Keeps a batch until `resume`. What is dropped here shows as a gap later."""
        held.append((number, payload))
        self._held_bytes += len(payload)
        while held and (len(held) > MAX_HELD_BATCHES or self._held_bytes > MAX_HELD_BYTES):
            self._held_bytes -= len(held.popleft()[1])

    async def _recover(self) -> None:
        fruitless = 0
        while self._replay_endpoint is not None:
            ending, gained = await self._replay_once(self._replay_endpoint)
            if ending == "complete" and not self._order.has_gap:
                self._gaps_can_wait = True
                return
            fruitless = 0 if gained else fruitless + 1
            if fruitless >= _FRUITLESS_REPLAYS:
                if ending == "unanswered":
                    self._stop_waiting()
                else:
                    self._order.skip_gaps()
                return

    async def _replay_once(self, endpoint: Address) -> tuple[Ending, bool]:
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
                self.counts["replays"] += 1
            order.add(number, payload)
            if previous is None:
                order.skip_gaps(up_to=number)  # Anything earlier has left the pod's buffer.
            previous = number
            return True

        ending = await replay(self._sockets, endpoint, self._reader, max(0, known - 1), on_batch)
        if ending == "complete" and known and previous is None and rewinds == self._rewinds:
            self._on_restart()
        return ending, gained

    def _stop_waiting(self) -> None:
        self._gaps_can_wait = False
        self._order.skip_gaps()


def deliver(observe: Observe, *observations: Fact) -> None:
    """Hands observations to the router. A fault in one is logged, and costs only that one."""
    for observation in observations:
        try:
            observe(observation)
        except Exception as error:
            note_fault(error, f"taking in {type(observation).__name__}")


class Sequencer:
    """A reorder buffer, which hands on one publisher's numbered batches in order, each once.

    It tells an overlap from a restart by content: both repeat a number, but a payload holds its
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
