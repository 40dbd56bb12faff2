"""Clients that wait for each answer before they ask again, as coding agents do."""

from collections.abc import Iterator
from itertools import count
from random import Random

from picker.analysis.traces.traffic import ClosedLoop, Request, Segment, Workload

MAX_THINK_S = 10.0


class Clients:
    """The turns of a closed loop. Each client plays one conversation after another.

    A conversation that is played again gets new content, so that it finds nothing of its own in
    the caches. Content that several conversations of the trace share stays shared.
    """

    def __init__(self, workload: Workload, loop: ClosedLoop) -> None:
        conversations: dict[int, list[Request]] = {}
        owners: dict[int, int | None] = {}  # A segment's only conversation, or None if shared.
        for number, request in enumerate(workload.requests):
            name = -1 - number if request.conversation is None else request.conversation
            conversations.setdefault(name, []).append(request)
            for segment in request.segments:
                if owners.setdefault(segment.id, name) != name:
                    owners[segment.id] = None
        self._shared = {content for content, owner in owners.items() if owner is None}
        self._conversations = list(conversations.values())
        self._duration_s = loop.duration_s
        self._plays = count()
        self._turns = [self._play(Random(f"{loop.seed} {n}")) for n in range(loop.clients)]

    def next_turn(self, client: int, now_s: float) -> Request | None:
        """What a client asks next, once it has its last answer at `now_s`. None ends its run."""
        request = next(self._turns[client])
        arrival_s = now_s + min(request.think_s, MAX_THINK_S)
        return request._replace(arrival_s=arrival_s) if arrival_s < self._duration_s else None

    def _play(self, rng: Random) -> Iterator[Request]:
        # So that the clients do not all start in the same instant.
        pause_s = rng.uniform(0, MAX_THINK_S)
        while True:
            play = next(self._plays)
            for turn, request in enumerate(rng.choice(self._conversations)):
                reply_id = request.reply_id
                yield request._replace(
                    segments=tuple(
                        Segment(self._renamed(content, play), tokens)
                        for content, tokens in request.segments
                    ),
                    reply_id=None if reply_id is None else self._renamed(reply_id, play),
                    conversation=play,
                    think_s=request.think_s if turn else pause_s,
                )
            pause_s = 0.0

    def _renamed(self, content: int, play: int) -> int:
        return content if content in self._shared else hash((content, play)) & (1 << 62) - 1
