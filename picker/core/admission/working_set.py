"""The cache that one pod's active conversations need between them.

A conversation has a seat on the pod while a turn of it runs there, and for a short while after the
answer. Seats are counted in chunks of prompt, so a prefix that several share counts once:

    seat A   [system prompt][ turns of A ......... ]
    seat B   [system prompt][ turns of B ]
                                   ^ the marker of B: a prompt that has this chunk continues B
"""

import math
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from picker.core.index import Prompt

_CHUNK_TOKENS = 1024
# A seat is kept for 1.5 times the pause that nine turns in ten come within, and at most this long.
# A turn that comes later is still cached if there was room.
_MIN_KEPT_S, _MAX_KEPT_S = 0.05, 15.0
_PAUSE_MARGIN = 1.5
_LONGER, _SHORTER = 1.2, 0.98  # One step up undoes nine steps down.
_RETURN_DECAY = 0.98  # For each answer that is followed by a turn, or by none.
_PRIOR_RETURNS = 2


class Chunks(NamedTuple):
    """A prompt, as one key for each thousand tokens or so."""

    keys: Sequence[int]
    chunk_tokens: int
    prompt_tokens: int

    @classmethod
    def of(cls, prompt: Prompt, block_size: int) -> "Chunks":
        blocks = max(1, _CHUNK_TOKENS // block_size)
        keys = list(prompt.keys(block_size)[blocks - 1 :: blocks])
        return cls(keys, blocks * block_size, prompt.tokens)


@dataclass(slots=True, eq=False)
class Seat:
    chunks: Chunks
    # These are set once it is idle.
    marker: int | None = None
    own_tokens: int = 0  # Those that no other seat had.
    answered_s: float = math.inf


class Pauses:
    """Learns how likely a conversation is to come back after an answer, and how soon."""

    def __init__(self) -> None:
        self.kept_s = _MAX_KEPT_S
        self.return_share = 1.0  # Of the tokens in idle seats.
        self._awaited: OrderedDict[int, Seat] = OrderedDict()  # By marker, oldest first.
        self._returned_tokens = self._judged_tokens = 0.0

    def answered(self, marker: int, seat: Seat) -> None:
        self._give_up(seat.answered_s)
        self._awaited[marker] = seat
        self._awaited.move_to_end(marker)

    def asked(self, chunks: Chunks, now_s: float) -> None:
        self._give_up(now_s)
        for marker in self._awaited.keys() & chunks.keys:
            seat = self._awaited.pop(marker)
            needed_s = _PAUSE_MARGIN * (now_s - seat.answered_s)
            step = _LONGER if needed_s > self.kept_s else _SHORTER
            self.kept_s = min(max(step * self.kept_s, _MIN_KEPT_S), _MAX_KEPT_S)
            self._judge(seat, returned=True)

    def _give_up(self, now_s: float) -> None:
        awaited = self._awaited
        while awaited and next(iter(awaited.values())).answered_s < now_s - _MAX_KEPT_S:
            self._judge(awaited.popitem(last=False)[1], returned=False)

    def _judge(self, seat: Seat, *, returned: bool) -> None:
        if not self._judged_tokens:  # One conversation that ends is not yet a pattern.
            self._returned_tokens = self._judged_tokens = _PRIOR_RETURNS * seat.own_tokens
        self._returned_tokens = self._returned_tokens * _RETURN_DECAY + returned * seat.own_tokens
        self._judged_tokens = self._judged_tokens * _RETURN_DECAY + seat.own_tokens
        self.return_share = self._returned_tokens / self._judged_tokens


class WorkingSet:
    """One pod's seats."""

    def __init__(self, pauses: Pauses) -> None:
        self._pauses = pauses
        self._tokens = self._idle_tokens = 0
        self._users: Counter[int] = Counter()  # The seats that have each chunk.
        self._idle: OrderedDict[Seat, None] = OrderedDict()  # Those between turns, oldest first.
        self._marked: dict[int, Seat] = {}

    def tokens(self, now_s: float) -> int:
        """Idle seats count only as far as conversations tend to come back."""
        lapsed_s = now_s - self._pauses.kept_s
        while self._idle and (seat := next(iter(self._idle))).answered_s < lapsed_s:
            self.drop(seat)
        return self._tokens - round((1 - self._pauses.return_share) * self._idle_tokens)

    def added_tokens(self, chunks: Chunks) -> int:
        """The part of a prompt that no seat has."""
        return chunks.prompt_tokens - self._shared(chunks, 1) * chunks.chunk_tokens

    def take_seat(self, chunks: Chunks) -> Seat:
        self._tokens += self.added_tokens(chunks)
        self._users.update(chunks.keys)
        return Seat(chunks)

    def answered(self, seat: Seat, now_s: float) -> None:
        """Keeps a seat for the conversation's next turn."""
        self.tokens(now_s)
        keys, shared = seat.chunks.keys, self._shared(seat.chunks, 2)
        if shared == len(keys):  # No next turn could be told from the others'.
            self.drop(seat)
            return
        # The marker is the middle of the chunks that no other seat has. The last chunk would not
        # do, since clients often rewrite the end of a conversation.
        seat.marker, seat.answered_s = keys[(shared + len(keys) - 1) // 2], now_s
        seat.own_tokens = seat.chunks.prompt_tokens - shared * seat.chunks.chunk_tokens
        self._idle[seat] = None
        self._idle_tokens += seat.own_tokens
        self._marked[seat.marker] = seat
        self._pauses.answered(seat.marker, seat)

    def drop_continued(self, chunks: Chunks, now_s: float) -> None:
        """Drops the seat of the turn before this one, which this one takes over or gives up."""
        self._pauses.asked(chunks, now_s)
        for marker in self._marked.keys() & chunks.keys:
            self.drop(self._marked[marker])

    def drop(self, seat: Seat) -> None:
        self._idle.pop(seat, None)
        self._idle_tokens -= seat.own_tokens
        if seat.marker is not None and self._marked.get(seat.marker) is seat:
            del self._marked[seat.marker]
        users = self._users
        for key in seat.chunks.keys:
            if (left := users.pop(key) - 1) > 0:
                users[key] = left
        self._tokens -= self.added_tokens(seat.chunks)

    def _shared(self, chunks: Chunks, seats: int) -> int:
        """How many leading chunks at least so many seats have."""
        users = self._users
        return bisect_left(chunks.keys, True, key=lambda key: users.get(key, 0) < seats)
