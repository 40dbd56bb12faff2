"""A simulated pod's HTTP side: reads requests, hands them to an engine, and answers as vLLM."""

from loadgen.pod.api.chat import write_tokenizer
from loadgen.pod.api.control import control_routes
from loadgen.pod.api.digests import unaltered
from loadgen.pod.api.requests import ERROR_ARGUMENT
from loadgen.pod.api.routes import POD_HEADER, Routes
from loadgen.pod.api.state import PodState
