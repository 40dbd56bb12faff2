"""A simulated vLLM server: the pod model behind real HTTP routes and real ZeroMQ events.

server.py is the way in. It puts `api`, which speaks HTTP, in front of an `engine` for each rank.

It differs from vLLM in these ways:

- A request waits until its whole output fits in the cache, so nothing is pre-empted.
- It has no tool-call output and no `n` above 1.
- A request that is prefilled on another pod moves no data: the decode pod only waits.
- It answers /kv_event_sources under every `--release`.
"""

from loadgen.pod.api import ERROR_ARGUMENT, POD_HEADER, unaltered, write_tokenizer
from loadgen.pod.cli import pod
from loadgen.pod.server import SimulatedPod
from loadgen.pod.settings import DEFAULT_MODEL, PodSettings
