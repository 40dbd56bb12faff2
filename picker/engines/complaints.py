"""What is wrong with one pod. Each problem is logged once, until it has gone or changed."""

import logging

_log = logging.getLogger(__name__)


class Complaints:
    def __init__(self, pod: str) -> None:
        self._pod = pod
        self._problems: dict[str, str] = {}

    def __contains__(self, subject: str) -> bool:
        return subject in self._problems

    def set(self, subject: str, problem: str | None) -> None:
        if problem is None:
            self._problems.pop(subject, None)
        elif self._problems.get(subject) != problem:
            self._problems[subject] = problem
            _log.warning("pod %s: %s", self._pod, problem)
