"""A simulated vLLM server: the pod model behind real HTTP routes and real ZeroMQ events.

server.py is the way in. It puts `api`, which speaks HTTP, in front of an `engine` for each rank.
"""

from loadgen.pod.api import ERROR_ARGUMENT, POD_HEADER, unaltered, write_tokenizer
from loadgen.pod.cli import pod
from loadgen.pod.server import SimulatedPod
from loadgen.pod.settings import DEFAULT_MODEL, PodSettings
