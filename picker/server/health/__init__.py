from picker.server.health.ejection import Ejector
from picker.server.health.lag import LoopLag
from picker.server.health.pod_calls import Origin, PodCalls, is_server_fault
