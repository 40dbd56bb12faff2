"""KV events over ZeroMQ, for any engine: subscribing, ordering, and replay of what was missed.

sockets.py decides when connections are read, and stream.py is the path of an event from there.
pod_events.py keeps one stream for each of a pod's ranks.
"""

from picker.engines.events.pod_events import PodEvents
from picker.engines.events.silence import SilenceDetector
from picker.engines.events.slices import in_slices
from picker.engines.events.sockets import Sockets
from picker.engines.events.stream import Observe, StreamPosition, deliver
from picker.engines.events.subscription import accept_publishers
