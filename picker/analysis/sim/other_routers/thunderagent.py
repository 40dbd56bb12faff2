"""Dynamo 1.6's ThunderAgent plugin (arXiv 2602.13692), which admits whole sessions to pods.

A session is charged to its pod at the size of its context, between turns too, and shared prefixes
count in full. Its turns go one at a time, always to that pod. On a fixed interval:

1. Paused sessions resume where they fit, whichever pod holds their blocks.
2. A pod that is too full pauses its idle sessions, smallest first. If that is not enough, all its
   other sessions pause as their turns end.

A paused session's next turn is held, as is a new session while any is paused. One that has been
held for the longest wait is sent regardless.

This follows Dynamo's documentation and source. It differs from the plugin in counting an answer's
tokens when it ends, and in placing a request of no session by cost where the plugin goes by load.
"""

from collections import deque
from dataclasses import dataclass, field
from math import inf
from random import Random
from typing import NamedTuple

from picker.analysis.sim.balancer import Arrival
from picker.analysis.sim.other_routers.dynamo import Dynamo

# The plugin's defaults. Its weight for idle sessions is left out: 1, the default, did best.
_RESUME_TIMEOUT_S = 1800.0
_SESSION_RETENTION_S = 1800.0
_BUFFER_TOKENS = 100  # charged for each session
_IDLE_HALF_LIFE_S = 1.0  # of an idle session's charge, in choosing a pod for a forced resume


class _Tuning(NamedTuple):
    """The plugin's other parameters. The first three are shares of a pod's cache."""

    pause_threshold: float = 0.95
    pause_target: float = 0.80
    resume_hysteresis: float = 0.10
    scheduler_interval_s: float = 5.0


@dataclass(slots=True, eq=False)
class _Session:
    tokens: int = 0  # the prompt of the turn begun, or the last turn's prompt and answer
    pod: int | None = None  # None while it is paused
    turns: deque[Arrival] = field(default_factory=deque)  # the first is held or in flight
    turns_begun: int = 0
    idle_since_s: float = 0.0
    pauses_after_turn: bool = False


class ThunderAgent(Dynamo):
    """The plugin at its defaults. A request of no session goes by Dynamo's default cost."""

    def __init__(
        self, rng: Random, block_size: int, cache_tokens: int, longest_wait_s: float | None = None
    ) -> None:
        super().__init__(rng, block_size, cache_tokens)
        self._longest_wait_s = _RESUME_TIMEOUT_S if longest_wait_s is None else longest_wait_s
        self._tuning = self._tuning_for(self._longest_wait_s)
        self._sessions: dict[int, _Session] = {}
        self._session_of: dict[int, _Session] = {}  # by the number of a request in flight
        self._deadlines_s: dict[_Session, float] = {}  # of those with a turn held, earliest first
        self._released: list[tuple[int, int]] = []
        self._tick_s = inf

    def route(self, arrival: Arrival, now_s: float) -> int | None:
        if (name := arrival.request.conversation) is None:
            return super().route(arrival, now_s)
        if self._tick_s == inf:
            self._tick_s = now_s + self._tuning.scheduler_interval_s
        if (session := self._sessions.get(name)) is None:
            session = self._sessions[name] = _Session(pod=self._pod_for_new_session(arrival))
        session.turns.append(arrival)
        if len(session.turns) == 1:
            self._begin_turn(session, now_s)
        self._plan_wake(now_s)
        return None

    def release(self, now_s: float) -> list[tuple[int, int]]:
        if ticks := self._tick_s <= now_s:
            self._forget_idle_sessions(now_s)
            self._resume_those_that_fit(now_s)
        # The plugin checks deadlines only on its interval. Here the longest wait is exact.
        for session in [each for each, due_s in self._deadlines_s.items() if due_s <= now_s]:
            used = self._used_tokens(decayed_at_s=now_s)
            self._resume(session, used.index(min(used)), now_s)
        if ticks:
            self._pause_on_full_pods()
            self._tick_s = now_s + self._tuning.scheduler_interval_s if self._sessions else inf
        released, self._released = self._released, []
        self._plan_wake(now_s)
        return released

    def finish(self, number: int, cached_tokens: int | None, now_s: float) -> None:
        super().finish(number, cached_tokens, now_s)
        if (session := self._session_of.pop(number, None)) is None:
            return
        request = session.turns.popleft().request
        # A refused turn leaves nothing in the cache.
        session.tokens = 0 if cached_tokens is None else session.tokens + request.output_tokens
        session.idle_since_s = now_s
        if session.pauses_after_turn:
            session.pod, session.pauses_after_turn = None, False
        if session.turns:
            self._begin_turn(session, now_s)
            self._plan_wake(now_s)

    def conversation_ended(self, conversation: int, now_s: float) -> None:
        """As if the client sent `X-Dynamo-Session-Final` at once, and at no cost."""
        del self._sessions[conversation]

    def _tuning_for(self, longest_wait_s: float) -> _Tuning:
        return _Tuning()

    def _plan_wake(self, now_s: float) -> None:
        deadline_s = next(iter(self._deadlines_s.values()), inf)
        self.wake_s = now_s if self._released else min(self._tick_s, deadline_s)

    def _charge(self, session: _Session, decayed_at_s: float | None = None) -> float:
        weight = 1.0
        if decayed_at_s is not None and not session.turns:
            weight = 0.5 ** ((decayed_at_s - session.idle_since_s) / _IDLE_HALF_LIFE_S)
        return weight * session.tokens + _BUFFER_TOKENS

    def _used_tokens(self, decayed_at_s: float | None = None) -> list[float]:
        used = [0.0] * len(self._pods)
        for session in self._sessions.values():
            if session.pod is not None:
                used[session.pod] += self._charge(session, decayed_at_s)
        return used

    def _pod_for_new_session(self, arrival: Arrival) -> int | None:
        if any(session.pod is None for session in self._sessions.values()):
            return None
        used = self._used_tokens()
        fits = min(used) + arrival.prompt_tokens + _BUFFER_TOKENS <= self._cache_tokens
        return used.index(min(used)) if fits else None

    def _begin_turn(self, session: _Session, now_s: float) -> None:
        session.tokens = session.turns[0].prompt_tokens
        session.turns_begun += 1
        if session.pod is None:
            self._deadlines_s[session] = now_s + self._longest_wait_s
        else:
            self._send_turn(session, session.pod, now_s)

    def _send_turn(self, session: _Session, pod: int, now_s: float) -> None:
        arrival, view = session.turns[0], self._pods[pod]
        self._reserve(arrival, view, self._matched_tokens(arrival, view), now_s)
        self._session_of[arrival.number] = session
        self._released.append((arrival.number, pod))

    def _resume(self, session: _Session, pod: int, now_s: float) -> None:
        session.pod = pod
        if self._deadlines_s.pop(session, None) is not None:
            self._send_turn(session, pod, now_s)

    def _forget_idle_sessions(self, now_s: float) -> None:
        self._sessions = {
            name: session
            for name, session in self._sessions.items()
            if session.turns or now_s - session.idle_since_s < _SESSION_RETENTION_S
        }

    def _resume_those_that_fit(self, now_s: float) -> None:
        """Chooses by the whole fleet's room, and then puts the largest where most room is."""
        paused = [session for session in self._sessions.values() if session.pod is None]
        if not paused:
            return
        tuning = self._tuning
        ceiling = (tuning.pause_threshold - tuning.resume_hysteresis) * self._cache_tokens
        room = [ceiling - used for used in self._used_tokens()]
        fleet_room = sum([tokens for tokens in room if tokens > _BUFFER_TOKENS])
        chosen = []
        for session in sorted(paused, key=_resume_order):
            if (needed := session.tokens + _BUFFER_TOKENS) <= fleet_room:
                fleet_room -= needed
                chosen.append((needed, session))
        for needed, session in sorted(chosen, key=lambda pair: -pair[0]):
            if needed <= room[pod := room.index(max(room))]:
                room[pod] -= needed
                self._resume(session, pod, now_s)

    def _pause_on_full_pods(self) -> None:
        for pod, used in enumerate(self._used_tokens()):
            if used <= self._tuning.pause_threshold * self._cache_tokens:
                continue
            here = [session for session in self._sessions.values() if session.pod == pod]
            for session in sorted(here, key=lambda each: (bool(each.turns), each.tokens)):
                if used <= self._tuning.pause_target * self._cache_tokens:
                    break
                if session.turns:
                    session.pauses_after_turn = True  # which frees nothing yet
                else:
                    used -= self._charge(session)
                    session.pod = None


class TunedThunderAgent(ThunderAgent):
    """The plugin at the best settings that we found on WEKA's sessions, for each longest wait."""

    def _tuning_for(self, longest_wait_s: float) -> _Tuning:
        # The sooner sessions are forced in, the more room it pays to keep free for them.
        for up_to_s, hysteresis in ((200, 0.7), (450, 0.6), (1200, 0.4)):
            if longest_wait_s <= up_to_s:
                return _Tuning(1.0, 1.0, hysteresis, 0.2)
        return _Tuning(1.0, 1.0, 0.2, 1.0)


def _resume_order(session: _Session) -> tuple[int, int]:
    """Sessions with a later turn held, then those on their first, then idle ones; small first."""
    if session.turns_begun <= 1:
        return 1, session.tokens
    return 0 if session.turns else 2, session.tokens
