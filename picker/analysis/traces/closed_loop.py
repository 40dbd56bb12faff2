"""Clients that wait for each answer before they ask again, as coding agents do.

A client has one request open at a time, so sub-agents that ran side by side take turns.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from random import Random

from picker.analysis.traces.traffic import ClosedLoop, Request, Segment, Workload

MAX_THINK_S = 10.0
MAX_CLIENTS = 10_000
SAMPLE_S = 1200.0  # of a generated workload, for the clients to draw conversations from


def in_closed_loop(workload: Workload, loop: ClosedLoop) -> Workload:
    """The workload's conversations, played by the loop's clients. Late pods join as far into it."""
    pods = tuple(
        pod._replace(joins_s=pod.joins_s and pod.joins_s * loop.duration_s / workload.duration_s)
        for pod in workload.pods
    )
    return replace(workload, pods=pods, closed_loop=loop)


class Clients:
    """The turns of a closed loop. Each client plays one conversation after another.

    It draws them at random, and draws the same ones however fast it is answered. Each play of a
    conversation gets new content, so that it finds nothing of its own in the caches. Content that
    several conversations of the trace share stays shared.
    """

    def __init__(self, workload: Workload, loop: ClosedLoop) -> None:
        conversations: dict[int, list[Request]] = {}
        for number, request in enumerate(workload.requests):
            name = -1 - number if request.conversation is None else request.conversation
            conversations.setdefault(name, []).append(request)
        self._conversations = list(conversations.values())
        self._shared_tokens = _shared_tokens(self._conversations)
        self._loop = loop
        self._turns = [self._play(client) for client in range(loop.clients)]

    def next_turn(self, client: int, now_s: float) -> Request | None:
        """What a client asks next, once it has its last answer at `now_s`. None ends its run."""
        request = next(self._turns[client])
        arrival_s = now_s + min(request.think_s, MAX_THINK_S)
        return request._replace(arrival_s=arrival_s) if arrival_s < self._loop.duration_s else None

    def _play(self, client: int) -> Iterator[Request]:
        rng = Random(f"{self._loop.seed} {client}")
        # So that the clients do not all start in the same instant.
        pause_s = rng.uniform(0, min(MAX_THINK_S, self._loop.duration_s / 10))
        for play in count(client, self._loop.clients):
            for turn, request in enumerate(rng.choice(self._conversations)):
                reply_id = request.reply_id
                if reply_id is not None and reply_id not in self._shared_tokens:
                    reply_id = _renamed(reply_id, play)
                yield request._replace(
                    segments=tuple(self._renewed(request.segments, play)),
                    reply_id=reply_id,
                    conversation=play,
                    think_s=request.think_s if turn else pause_s,
                )
            pause_s = 0.0

    def _renewed(self, segments: tuple[Segment, ...], play: int) -> Iterator[Segment]:
        for content, tokens in segments:
            if shared := min(tokens, self._shared_tokens.get(content, 0)):
                yield Segment(content, shared)
            if tokens > shared:
                yield Segment(_renamed(content, play), tokens - shared)


def _shared_tokens(conversations: list[list[Request]]) -> dict[int, int]:
    """For content in more than one conversation: how much of its start at least two hold."""
    longest: dict[int, int] = {}
    shared: dict[int, int] = {}
    for turns in conversations:
        # Sorted, so that the longest use of each content is the one that stays.
        for content, tokens in dict(sorted(s for turn in turns for s in turn.segments)).items():
            shorter, longest[content] = sorted((tokens, longest.get(content, 0)))
            if shorter > shared.get(content, 0):
                shared[content] = shorter
    return shared


def _renamed(content: int, play: int) -> int:
    return hash((content, play)) & (1 << 62) - 1
