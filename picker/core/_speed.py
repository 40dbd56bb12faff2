"""Seconds per prefill token, learned for each pod and for the fleet."""

# A shorter spell is mostly fixed cost, and says little about speed.
MIN_SPELL_TOKENS = 2048

_FIRST_GUESS_S_PER_TOKEN = 1e-4
_FLEET_DECAY = 0.99
_POD_DECAY = 0.95
_POD_PRIOR_TOKENS = 8192


class FleetSpeed:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._tokens = 0.0
        self.s_per_token = _FIRST_GUESS_S_PER_TOKEN

    def learn(self, seconds: float, tokens: float) -> None:
        self._seconds = self._seconds * _FLEET_DECAY + seconds
        self._tokens = self._tokens * _FLEET_DECAY + tokens
        self.s_per_token = self._seconds / self._tokens


class PodSpeed:
    def __init__(self, fleet: FleetSpeed) -> None:
        self._fleet = fleet
        self._seconds = 0.0
        self._tokens = 0.0

    @property
    def s_per_token(self) -> float:
        prior_s = _POD_PRIOR_TOKENS * self._fleet.s_per_token
        return (self._seconds + prior_s) / (self._tokens + _POD_PRIOR_TOKENS)

    def learn(self, seconds: float, tokens: float) -> None:
        if tokens < MIN_SPELL_TOKENS or seconds <= 0:
            return
        self._seconds = self._seconds * _POD_DECAY + seconds
        self._tokens = self._tokens * _POD_DECAY + tokens
        self._fleet.learn(seconds, tokens)
