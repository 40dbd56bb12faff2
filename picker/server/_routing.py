"""What all requests share."""

import contextlib
import logging
from collections.abc import Callable, Iterator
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

    @contextlib.contextmanager
    def surviving(self, step: str) -> Iterator[None]:
        """A fault of ours costs a cache hit or a log line, never the request."""
        try:
            yield
        except Exception as error:
            self.metrics.faults.inc()
            self._faults.note(error, step)
