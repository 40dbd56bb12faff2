"""What all requests share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from picker.core import Router, TrafficRules
from picker.prompts import PromptReader
from picker.server.config import LiveConfig
from picker.server.health import Ejector, LoopLag
from picker.server.metrics import Metrics
from picker.server.requests.admission_queue import AdmissionQueue
from picker.server.requests.backlog import Backlog
from picker.server.requests.edits import BodyEditor
from picker.server.requests.eligibility import Eligibility
from picker.server.requests.pod_search import PodSearch
from picker.server.requests.recorder import Recorder


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    config: LiveConfig
    router: Router
    eligibility: Eligibility
    ejector: Ejector
    search: PodSearch
    lag: LoopLag
    gate: AdmissionQueue
    editor: BodyEditor
    rules: Callable[[], TrafficRules]
    reader: PromptReader
    recorder: Recorder
    metrics: Metrics
    backlog: Backlog = field(default_factory=Backlog)
