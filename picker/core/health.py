"""Whether a pod is fit for traffic, as far as its answers and our probes show."""

from typing import Literal, TypeAlias

Cause: TypeAlias = Literal["errors", "unreachable", "hangs"]

# After so many failed requests, one failed probe ejects a pod. Otherwise it takes two.
_ERRORS_IN_A_ROW = 3
# The wait between an ejected pod's probes doubles from the first to the longest.
_FIRST_REST_S = 0.25
_LONGEST_REST_S = 10.0


class Health:
    """One pod's record. The server's `Ejector` keeps it, and acts on it."""

    def __init__(self) -> None:
        self.cause: Cause | None = None  # Why it is ejected, if it is.
        self.progress_s = 0.0  # The last sign that its engine is working.
        self.rest_s = _FIRST_REST_S  # The wait before its next probe.
        self.errors = 0  # Since its last good answer.
        self.failed_probe = False  # Whether the latest probe since then failed.
        self._excused_until_s = 0.0

    @property
    def is_ejected(self) -> bool:
        return self.cause is not None

    @property
    def keeps_failing(self) -> bool:
        return self.errors >= _ERRORS_IN_A_ROW

    def silence_s(self, now_s: float) -> float:
        return now_s - max(self.progress_s, self._excused_until_s)

    def excuse_silence(self, until_s: float) -> None:
        """Unlike progress, this never passes for an answer to a probe."""
        self._excused_until_s = max(self._excused_until_s, until_s)

    def answered(self) -> None:
        self.errors, self.failed_probe = 0, False
        if not self.is_ejected:
            self.rest_s = _FIRST_REST_S

    def rested(self) -> None:
        self.rest_s = min(2 * self.rest_s, _LONGEST_REST_S)

    def restore(self, now_s: float) -> None:
        """Its errors still stand, so the next failed probe ejects it again, and for longer."""
        self.cause = None
        self.excuse_silence(now_s)
