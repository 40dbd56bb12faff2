"""vLLM's names and formats: its metrics, its KV events and their ports, and its flags."""

from picker.engines.vllm.engine import VLLM
from picker.engines.vllm.event_sources import own_port
from picker.engines.vllm.kv_events import EventReader
