"""Which pods are fit for traffic, by probes of our own, and whether the picker itself keeps up."""

from picker.server.health.ejection import Ejector
from picker.server.health.lag import LoopLag
from picker.server.health.pod_calls import Origin, PodCalls
