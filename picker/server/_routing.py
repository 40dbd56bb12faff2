"""What all requests share."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from picker._faults import FaultLog
from picker.core._router import Router
from picker.core._traffic_rules import TrafficRules
from picker.prompts._reader import PromptReader
from picker.server._backlog import Backlog
from picker.server._config import LiveConfig
from picker.server._edits import BodyEditor
from picker.server._eligibility import Eligibility
from picker.server._gate import Gate
from picker.server._metrics import Metrics
from picker.server._recorder import Recorder
from picker.server._sick_pods import SickPods

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    config: LiveConfig
    router: Router
    eligibility: Eligibility
    sick_pods: SickPods
    gate: Gate
    editor: BodyEditor
    rules: Callable[[], TrafficRules]
    reader: PromptReader
    recorder: Recorder
    metrics: Metrics
    backlog: Backlog = field(default_factory=Backlog)
    _faults: FaultLog = field(default_factory=lambda: FaultLog(_log))

    def surviving(self, step: str) -> "_Surviving":
        """A fault of ours costs a cache hit or a log line, never the request."""
        return _Surviving(self.metrics, self._faults, step)


@dataclass(slots=True)
class _Surviving:
    """A class, as a request enters six of these and `contextmanager` costs thrice as much."""

    metrics: Metrics
    faults: FaultLog
    step: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.metrics.faults.inc()
        self.faults.note(error, self.step)
        return True
