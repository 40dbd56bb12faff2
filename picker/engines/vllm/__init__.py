from picker.engines.vllm.event_sources import MAX_RANKS, Claims, Source, parse_sources, plan_sources
from picker.engines.vllm.kv_events import EventReader, read_batch
from picker.engines.vllm.metrics import Adapters, MetricsPage, PageTooLargeError, fingerprint
