"""What is learned from traffic: prefill speed, each cache's intake, and the typical request.

Speed is learned from spells: periods in which a pod had a prefill outstanding.
"""

import math
from typing import Any

import numpy as np

# A shorter spell is mostly fixed cost, and says little about speed.
MIN_SPELL_TOKENS = 2048
# So is a long spell of short prefills: it times the pod's decode steps, and so its load.
_MIN_MEAN_TOKENS = 512

_FIRST_GUESS_S_PER_TOKEN = 1e-4
# No engine is faster. Below this, as on a mock pod, timings differ only by noise, which can make
# one pod look a hundred times as fast as another and outweigh any cache hit.
_FASTEST_S_PER_TOKEN = 1e-6
_FLEET_DECAY = 0.99
_POD_DECAY = 0.98
_POD_PRIOR_TOKENS = 8192
_MEMORY_TOKENS_PER_POD = 400_000
_LEAST_PICK_TOKENS = 2000
_IDLE_MEMORY_PICKS_PER_POD = 10
_TYPICAL_DECAY = 0.02

# A request that we cannot read still has to weigh something.
UNREADABLE_TOKENS = 512


class FleetSpeed:
    """Seconds per prefill token, over all pods."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._tokens = 0.0
        self.s_per_token = _FIRST_GUESS_S_PER_TOKEN

    def learn(self, seconds: float, tokens: float) -> None:
        self._seconds = self._seconds * _FLEET_DECAY + seconds
        self._tokens = self._tokens * _FLEET_DECAY + tokens
        self.s_per_token = self._seconds / self._tokens

    def guess(self, seconds: float, tokens: float) -> None:
        """Takes rough evidence, which counts only while there is no better."""
        if not self._tokens:
            self.s_per_token = seconds / tokens


class MovingAverages:
    """The pool's averages. Each pod's decay at every pick, so they are in arrays, by slot."""

    def __init__(self, fleet: FleetSpeed | None = None) -> None:
        self.fleet = fleet or FleetSpeed()
        self.typical_prompt_tokens = UNREADABLE_TOKENS
        self.typical_weighted_tokens: float = UNREADABLE_TOKENS
        self._use(np.zeros((4, 0)))

    def reset(self, slot: int) -> None:
        if (missing := slot + 1 - len(self.busy)) > 0:
            self._use(np.pad(self._rows, ((0, 0), (0, missing))))
        self._rows[:, slot] = 0

    def s_per_token(self, slots: Any) -> Any:
        """The speed of one slot, or of an array of them: its own evidence and the fleet's."""
        if type(slots) is int:  # Python's floats are quicker than numpy's.
            seconds, tokens = self.prefill_s.item(slots), self.prefill_tokens.item(slots)
        else:
            seconds, tokens = self.prefill_s[slots], self.prefill_tokens[slots]
        return (seconds + _POD_PRIOR_TOKENS * self.fleet.s_per_token) / (tokens + _POD_PRIOR_TOKENS)

    def learn_speed(self, slot: int, seconds: float, tokens: float, requests: int) -> None:
        if tokens < MIN_SPELL_TOKENS or not 0 < seconds < math.inf:
            return
        seconds = max(seconds, tokens * _FASTEST_S_PER_TOKEN)
        if tokens < requests * _MIN_MEAN_TOKENS:
            self.fleet.guess(seconds, tokens)
            return
        self.prefill_s[slot] = self.prefill_s[slot] * _POD_DECAY + seconds
        self.prefill_tokens[slot] = self.prefill_tokens[slot] * _POD_DECAY + tokens
        self.fleet.learn(seconds, tokens)

    def note_request(self, prompt_tokens: int, weighted_tokens: float) -> None:
        change = prompt_tokens - self.typical_prompt_tokens
        self.typical_prompt_tokens += round(change * _TYPICAL_DECAY)
        weighted_change = weighted_tokens - self.typical_weighted_tokens
        self.typical_weighted_tokens += weighted_change * _TYPICAL_DECAY

    def note_intake(self, slot: int, new_tokens: int, pods: int, pool_tokens: int) -> None:
        """Counts the tokens that a pick adds to one pod's cache, and ages every pod's averages."""
        # Intake decays over the time that the pool takes to fill its caches once.
        self.intake_tokens *= math.exp(-new_tokens / pool_tokens)
        self.intake_tokens[slot] += new_tokens
        # Speed decays too, or a pod that was slow once would never be tried again.
        busy = math.exp(-max(new_tokens, _LEAST_PICK_TOKENS) / (pods * _MEMORY_TOKENS_PER_POD))
        idle = math.exp(-1 / (pods * _IDLE_MEMORY_PICKS_PER_POD))
        self._evidence *= np.where(self.busy, busy, idle)

    def _use(self, rows: np.ndarray) -> None:
        self._rows, self._evidence = rows, rows[:2]
        self.prefill_s, self.prefill_tokens, self.intake_tokens, self.busy = rows
