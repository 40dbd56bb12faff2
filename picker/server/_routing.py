"""What all requests share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from picker.core import Router, TrafficRules
from picker.prompts._reader import PromptReader
from picker.server._backlog import Backlog
from picker.server._config import LiveConfig
from picker.server._edits import BodyEditor
from picker.server._ejection import Ejector
from picker.server._eligibility import Eligibility
from picker.server._gate import Gate
from picker.server._lag import LoopLag
from picker.server._metrics import Metrics
from picker.server._pod_search import PodSearch
from picker.server._recorder import Recorder


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    config: LiveConfig
    router: Router
    eligibility: Eligibility
    ejector: Ejector
    search: PodSearch
    lag: LoopLag
    gate: Gate
    editor: BodyEditor
    rules: Callable[[], TrafficRules]
    reader: PromptReader
    recorder: Recorder
    metrics: Metrics
    backlog: Backlog = field(default_factory=Backlog)
