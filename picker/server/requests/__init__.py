"""One request's life, from its pick to its record.

Start at `request.py`. `result.py` is the state that it fills in, `shadow.py` is its variant for
--shadow, and the rest are its steps.
"""

from picker.server.requests.admission_queue import AdmissionQueue
from picker.server.requests.catalog import ModelCatalog
from picker.server.requests.checks import RequestChecker
from picker.server.requests.edits import BodyEditor
from picker.server.requests.eligibility import Eligibility
from picker.server.requests.pod_search import PodSearch
from picker.server.requests.recorder import Recorder
from picker.server.requests.request import RoutedRequest
from picker.server.requests.result import RequestResult
from picker.server.requests.sessions import Sessions
from picker.server.requests.shadow import EVENT_GRACE_S, ShadowRequest
from picker.server.requests.unwatched import UnwatchedRequests
