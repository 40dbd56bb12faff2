from picker.server.requests.admission_queue import AdmissionQueue
from picker.server.requests.edits import BodyEditor
from picker.server.requests.eligibility import Eligibility
from picker.server.requests.pod_search import PodSearch
from picker.server.requests.recorder import Recorder
from picker.server.requests.request import RoutedRequest
from picker.server.requests.result import RequestResult
from picker.server.requests.routing import Routing
from picker.server.requests.shadow import EVENT_GRACE_S, ShadowRequest
