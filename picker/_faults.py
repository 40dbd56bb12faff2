"""Logs each kind of fault of ours once, and without its message, which could quote a prompt."""

import logging
import traceback


class FaultLog:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged: set[tuple[str, type]] = set()

    def note(self, error: Exception, step: str) -> None:
        """`step` is one of a fixed few, such as "picking a pod"."""
        if (step, type(error)) not in self._logged:
            self._logged.add((step, type(error)))
            where = "".join(traceback.format_tb(error.__traceback__))
            self._log.error("%s while %s\n%s", type(error).__name__, step, where)
