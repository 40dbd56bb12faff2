"""The live service behind `picker serve`.

`service.py` builds and starts every part, and `settings.py` lists every setting. `requests` is one
request's life, `health` judges the pods and our own lag, and `metrics` fills the metrics page.
Under --listen, `workers` runs the service as several processes behind our Envoy.
"""

from picker.server.config import ConfigFile, LiveConfig
from picker.server.membership import Membership, written_pool
from picker.server.metrics import Metrics
from picker.server.pod_client import pod_session
from picker.server.requests import Recorder, RequestResult
from picker.server.savings import LiveSavings
from picker.server.service import serve, start_logging
from picker.server.settings import Settings
from picker.server.workers import serve_with_workers
