"""Whether a pod is fit for traffic, as far as its answers show."""

from typing import Literal, TypeAlias

Cause: TypeAlias = Literal["errors", "unreachable", "hangs"]

# A bad request can draw a server error from a sound pod, so one proves nothing.
_ERRORS_IN_A_ROW = 3
_FIRST_REST_S = 0.25
_LONGEST_REST_S = 10.0


class Health:
    def __init__(self) -> None:
        self.cause: Cause | None = None
        self.progress_s = 0.0  # The last sign that its engine is working.
        self.rest_s = _FIRST_REST_S  # The wait before its next probe.
        self._errors = 0
        self._excused_until_s = 0.0

    @property
    def set_aside(self) -> bool:
        return self.cause is not None

    def silence_s(self, now_s: float) -> float:
        return now_s - max(self.progress_s, self._excused_until_s)

    def excuse_silence(self, until_s: float) -> None:
        """Unlike progress, this never passes for an answer to a probe."""
        self._excused_until_s = max(self._excused_until_s, until_s)

    def answered(self) -> None:
        self._errors = 0
        if not self.set_aside:
            self.rest_s = _FIRST_REST_S

    def erred(self) -> bool:
        """Whether that was one error too many."""
        self._errors += 1
        return self._errors >= _ERRORS_IN_A_ROW

    def rested(self) -> None:
        self.rest_s = min(2 * self.rest_s, _LONGEST_REST_S)

    def restore(self, now_s: float) -> None:
        """Its errors still stand, so the next one sets it aside again, and for longer."""
        self.cause = None
        self.excuse_silence(now_s)
