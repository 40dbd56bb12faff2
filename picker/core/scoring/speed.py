"""Seconds per prefill token, learned for each pod and for the fleet."""

import math

from picker.core.scoring.fading import Fading

# A shorter spell is mostly fixed cost, and says little about speed.
MIN_SPELL_TOKENS = 2048
# So is a long spell of short prefills: it times the pod's decode steps, and so its load.
_MIN_MEAN_TOKENS = 512

_FIRST_GUESS_S_PER_TOKEN = 1e-4
_FLEET_DECAY = 0.99
_POD_DECAY = 0.98
_POD_PRIOR_TOKENS = 8192
_MEMORY_TOKENS_PER_POD = 400_000
_LEAST_PICK_TOKENS = 2000
_IDLE_MEMORY_PICKS_PER_POD = 10


class FleetSpeed:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._tokens = 0.0
        self.s_per_token = _FIRST_GUESS_S_PER_TOKEN

    def learn(self, seconds: float, tokens: float) -> None:
        self._seconds = self._seconds * _FLEET_DECAY + seconds
        self._tokens = self._tokens * _FLEET_DECAY + tokens
        self.s_per_token = self._seconds / self._tokens

    def guess(self, seconds: float, tokens: float) -> None:
        """Rough evidence, which counts only while there is no better."""
        if not self._tokens:
            self.s_per_token = seconds / tokens


def blended(seconds: float, tokens: float, fleet: FleetSpeed) -> float:
    """A pod's own evidence, weighed against the fleet's."""
    return (seconds + _POD_PRIOR_TOKENS * fleet.s_per_token) / (tokens + _POD_PRIOR_TOKENS)


class PodSpeed:
    def __init__(self, fleet: FleetSpeed, fading: Fading, slot: int) -> None:
        self._fleet = fleet
        self._fading = fading
        self._slot = slot
        fading.reset(slot)

    @property
    def s_per_token(self) -> float:
        fading, slot = self._fading, self._slot
        return blended(fading.prefill_s.item(slot), fading.prefill_tokens.item(slot), self._fleet)

    def learn(self, seconds: float, tokens: float, requests: int) -> None:
        if tokens < MIN_SPELL_TOKENS or not 0 < seconds < math.inf:
            return
        if tokens < requests * _MIN_MEAN_TOKENS:
            self._fleet.guess(seconds, tokens)
            return
        fading, slot = self._fading, self._slot
        fading.prefill_s[slot] = fading.prefill_s[slot] * _POD_DECAY + seconds
        fading.prefill_tokens[slot] = fading.prefill_tokens[slot] * _POD_DECAY + tokens
        self._fleet.learn(seconds, tokens)

    def retire(self) -> None:
        """Its slot goes to another pod, while its own requests may have yet to end."""
        self._fading, self._slot = Fading(), 0
        self._fading.reset(0)

    def set_busy(self, busy: bool) -> None:
        self._fading.busy[self._slot] = busy


def kept_shares(new_tokens: int, pods: int) -> tuple[float, float]:
    """How much of a busy pod's evidence, and of an idle one's, outlasts a pick.

    Without this, a pod that was slow once would never be tried again.
    """
    busy = math.exp(-max(new_tokens, _LEAST_PICK_TOKENS) / (pods * _MEMORY_TOKENS_PER_POD))
    return busy, math.exp(-1 / (pods * _IDLE_MEMORY_PICKS_PER_POD))
