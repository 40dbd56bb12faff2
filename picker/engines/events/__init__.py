from picker.engines.events.pod_events import PodEvents, engine_of
from picker.engines.events.position import Position, read_position
from picker.engines.events.silence import Silence
from picker.engines.events.slices import in_slices
from picker.engines.events.sockets import Sockets
