"""The live service: wiring, metrics, admin routes and the Envoy child process."""

from picker.server.config import ConfigFile, LiveConfig
from picker.server.membership import Membership, written_pool
from picker.server.metrics import LiveSavings, Metrics
from picker.server.pod_session import pod_session
from picker.server.requests import Recorder, RequestResult
from picker.server.service import serve
from picker.server.settings import Settings
