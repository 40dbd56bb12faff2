"""One rank of a simulated pod: its scheduler and caches, their KV events and their metrics."""

from loadgen.pod.engine.adapters import MAX_ADAPTERS, Adapters
from loadgen.pod.engine.generation import Generation, Sampling
from loadgen.pod.engine.media import Prompt, expand, is_mark, mark
from loadgen.pod.engine.metrics import MetricsPage
from loadgen.pod.engine.publisher import Publisher, open_publishers
from loadgen.pod.engine.runner import Runner
