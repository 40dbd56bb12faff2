"""Stops calls to something that keeps failing, and lets one through now and then to find out."""

from typing import Final

_FIRST_REST_S: Final = 1.0
_LAST_REST_S: Final = 8.0


class Breaker:
    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._failures = 0
        self._rest_s = _FIRST_REST_S
        self._trial_at_s = 0.0

    @property
    def is_open(self) -> bool:
        return self._failures >= self._max_failures

    def allows(self, now_s: float) -> bool:
        return not self.is_open or now_s >= self._trial_at_s

    def begin(self, now_s: float) -> None:
        # The next trial is booked now, so one that is cancelled cannot leave the breaker stuck.
        if self.is_open:
            self._rest_s = min(2 * self._rest_s, _LAST_REST_S)
            self._trial_at_s = now_s + self._rest_s

    def succeed(self) -> None:
        self._failures = 0
        self._rest_s = _FIRST_REST_S

    def fail(self, now_s: float) -> None:
        self._failures += 1
        self._trial_at_s = now_s + self._rest_s
