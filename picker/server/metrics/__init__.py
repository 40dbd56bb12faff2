"""The picker's Prometheus metrics."""

from picker.server.metrics.counters import Metrics, StateCollector
from picker.server.metrics.llm_d import LlmdCollector
